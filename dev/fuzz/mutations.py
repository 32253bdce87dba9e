"""Makes a case from sound samples."""

import json
from contextlib import suppress
from random import Random

from tests.model.cases import Tape
from tests.support.samples import YAML, spoilt

LARGEST = 200_000
_TOKENS = [
    *(token.encode() for token in YAML),
    *(b"\r", b"\r\n", b"\n\n", b"\xff", b"\xff\xfe", b"\xed\xa0\x80", b"\x1b[2J", b"\x1e"),
    *(b"data:", b"event: error", b"retry: ", b'{"', b'"jsonrpc":', b"\\ud800", b"\\u0000", b"\\"),
    *(b"null", b"-0", b"1e400", b"NaN", b"${", b"%00", b"../", b"1h"),
]


def case(samples, dice: Random) -> bytes:
    """A sample is JSON data with the function that frames it, or else bytes."""
    content = _framed(dice.choice(samples), dice)
    for _ in range(dice.choice([0, 0, 1, 1, 2, 4])):
        start = dice.randrange(len(content) + 1)
        end = start + dice.choice([0, 0, 1, 1, 3, 12, 60])
        content = content[:start] + _in_place_of(content[start:end], content, dice) + content[end:]
    return content


def _framed(sample, dice):
    if isinstance(sample, bytes):
        return sample
    value, frame = sample
    if dice.random() < 0.7:
        with suppress(RecursionError):
            value = spoilt(value, Tape(dice.randbytes(24)))
    return frame(json.dumps(value).encode())


def _in_place_of(piece, content, dice):
    match dice.choice(["token"] * 8 + ["nothing", "noise", "copy"] * 3 + ["repeat"]):
        case "token":
            return dice.choice(_TOKENS)
        case "noise":
            return dice.randbytes(dice.randint(1, 3))
        case "copy":
            start = dice.randrange(len(content) + 1)
            return content[start : start + dice.choice([4, 30, 300])]
        case "repeat":  # This finds work that grows faster than its input.
            piece = piece or dice.choice(_TOKENS)
            room = max(LARGEST - len(content), 0) // dice.choice([1, 10, 100])
            return piece * (room // len(piece))
    return b""
