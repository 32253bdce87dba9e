"""The data converter that Countermand needs, built on whichever one a client already has."""

import base64
import os
import pkgutil
import sys
from dataclasses import replace

from pydantic_core import from_json
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.contrib.pydantic import PydanticPayloadConverter
from temporalio.converter import (
    CompositePayloadConverter,
    DataConverter,
    DefaultPayloadConverter,
    PayloadCodec,
)

from countermand.model import limits
from countermand.model.errors import Unavailable, UsageError, describe
from countermand.model.values import Part
from countermand.settings.config import Config
from countermand.settings.store import (
    Namespace,
    for_all_over,
    storage,
    stores_of,
    threshold,
    used_from,
)
from countermand.settings.store.content import Source

_ENCODINGS = tuple(PydanticPayloadConverter().converters.values())


class _Pydantic(CompositePayloadConverter):
    """The SDK makes a converter for nearly every payload. These share one cache of validators."""

    def __init__(self) -> None:
        super().__init__(*_ENCODINGS)


def extend(
    converter: DataConverter, config: Config, namespace: Source | None = None
) -> DataConverter:
    """Add pydantic and the store. A codec, a converter or a storage of the user's own stays."""
    if converter.payload_converter_class is DefaultPayloadConverter:
        converter = replace(converter, payload_converter_class=_Pydantic)
    given = converter.external_storage or storage(config.store)
    converter = replace(
        converter, external_storage=used_from(namespace, given) if namespace else given
    )
    if converter.payload_codec is None and config.codec is not None:
        converter = replace(converter, payload_codec=_configured_codec(config, config.codec))
    return converter


def extended(client: Client, config: Config) -> Client:
    namespace = Namespace(client.namespace, client.service_client)
    return with_converter(client, extend(client.data_converter, config, namespace))


def _configured_codec(config: Config, name: str) -> PayloadCodec:
    try:
        return load_codec(name)
    except UsageError as error:
        raise config.error(("codec",), str(error)) from None


def load_codec(name: str) -> PayloadCodec:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        found = pkgutil.resolve_name(name)
        codec = found if isinstance(found, PayloadCodec) else found()
    except Exception as error:
        raise UsageError(f"cannot load {name}: {describe(error)}") from None
    if not isinstance(codec, PayloadCodec):
        raise UsageError(f"{name} is not a PayloadCodec")
    return codec


def storing_over(size: int, converter: DataConverter) -> DataConverter:
    assert converter.external_storage is not None
    return replace(converter, external_storage=for_all_over(size, converter.external_storage))


def for_our_messages(client: Client) -> Client:
    """A signal does not say what kind of workflow it is for, so its sender must."""
    converter = client.data_converter
    assert converter.external_storage is not None
    converter = storing_over(threshold(converter.external_storage), converter)
    return with_converter(client, converter)


def store_failure(error: BaseException) -> Unavailable | None:
    """The store's own error, if this is one. The SDK wraps it."""
    return next((e for e in (error, error.__cause__) if isinstance(e, Unavailable)), None)


def bypassing_store(client: Client) -> Client:
    """For a message of ids, which must get through when the store cannot be written to."""
    return with_converter(client, storing_over(limits.FACTS_BYTES, client.data_converter))


def with_converter(client: Client, converter: DataConverter) -> Client:
    """The same connection and interceptors. What its plugins did stays; they do not run again."""
    config = client.config(active_config=True)
    config["data_converter"], config["plugins"] = converter, []
    return Client(**config)


async def store_part(converter: DataConverter, part: Part) -> Part:
    """Put a part in the store, through the codec, and give its reference."""
    [reference] = await storing_over(0, converter).encode([part.plain()])
    return Part(
        ref=base64.urlsafe_b64encode(reference.SerializeToString(deterministic=True)).decode(),
        size=part.byte_count(),
        filename=part.filename,
        media_type=part.media_type,
    )


async def discard(converter: DataConverter, part: Part) -> None:
    """Remove what a reference stands for. Nothing else may refer to the same content."""
    reference = from_json(_reference(part).data)
    for store in stores_of(converter):
        if store.name() == reference["driverName"]:
            try:
                await store.discard(reference["claimData"]["sha256"])
            except Exception as error:
                raise Unavailable(f"cannot delete from {store}: {describe(error)}") from None


def _reference(part: Part) -> Payload:
    return Payload.FromString(base64.urlsafe_b64decode(part.ref or ""))


async def fetch(converter: DataConverter, part: Part) -> Part:
    """The part that a reference stands for. Any other part is itself."""
    if part.ref is None:
        return part
    [value] = await converter.decode([_reference(part)])
    return Part.model_validate(value)
