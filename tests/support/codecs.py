"""Codecs that hide their payloads, as a fleet's own would."""

from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV
from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadCodec, WithSerializationContext

_NONCE = bytes(12)


class Bound(PayloadCodec, WithSerializationContext):
    """A payload decodes only for the workflow and the activity that it was encoded for."""

    def __init__(self, context=None):
        self._cipher = AESGCMSIV(bytes(32))
        names = ("workflow_id", "activity_type")
        self._purpose = repr([getattr(context, name, None) for name in names]).encode()

    def with_context(self, context):
        return Bound(context)

    async def encode(self, payloads):
        return [
            Payload(
                metadata={"encoding": b"binary/encrypted"},
                data=self._cipher.encrypt(_NONCE, each.SerializeToString(), self._purpose),
            )
            for each in payloads
        ]

    async def decode(self, payloads):
        return [
            Payload.FromString(self._cipher.decrypt(_NONCE, each.data, self._purpose))
            if each.metadata.get("encoding") == b"binary/encrypted"
            else each
            for each in payloads
        ]
