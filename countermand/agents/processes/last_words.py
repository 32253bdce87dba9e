"""The end of what a program wrote on stderr, to explain why it failed."""

import codecs

from countermand.agents.secrets.scrubber import Scrubber, TextStream

_KEPT = 16 * 1024


class LastWords:
    """Secrets are masked as it comes, for a cut could leave too little of one to know it by."""

    def __init__(self, scrub: Scrubber) -> None:
        self._scrub = scrub
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stream = TextStream(scrub)
        self._kept = ""

    def feed(self, data: bytes) -> None:
        self._kept = (self._kept + self._stream.feed(self._decoder.decode(data)))[-_KEPT:]

    def line(self, length: int) -> str:
        self._kept += self._stream.flush()
        return " ".join(self._scrub.diagnostic(self._kept).split())[-length:]
