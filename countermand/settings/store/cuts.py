"""Cuts bytes at places that their content chooses, so that what two values share is cut alike.

To change a number here costs some sharing with what is stored already, and nothing else.
"""

import re
import zlib
from dataclasses import dataclass
from itertools import accumulate

_SPAN = re.compile(rb".{1,96}[^}.Z\x82]{0,160}", re.DOTALL)
"""Cuts are between these, so Python takes no step for each byte. One ends at a byte that is common
in JSON, prose, base64 or other scripts, where two readings that began apart fall into step."""


@dataclass(frozen=True)
class Size:
    least: int
    most: int

    def cut(self, content: bytes) -> list[bytes]:
        """A cut depends only on what is before it, so a value that grows keeps its cuts."""
        spans, start, segments = _SPAN.findall(content), 0, []
        chance = 2**32 // self.least  # For each byte. So a segment is about twice the least.
        for span, end in zip(spans, accumulate(map(len, spans)), strict=True):
            if (size := end - start) >= self.least and (
                size >= self.most or zlib.crc32(span) < chance * len(span)
            ):
                segments.append(content[start:end])
                start = end
        return [*segments, content[start:]] if start < len(content) else segments


LONG = Size(24 * 1024, 64 * 1024)
SHORT = Size(2 * 1024, 8 * 1024)
