import base64
import random

from countermand import effect


@effect(read_only=True)
async def look_up(topic: str, size: int) -> str:
    """Random text, which compresses less than any prose."""
    return base64.b64encode(random.Random(topic).randbytes(size)).decode()[:size]
