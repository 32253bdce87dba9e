"""Our parts as the protocol's content blocks, and back."""

import json
from collections.abc import Container
from urllib.parse import quote

from countermand.agents.runtime.json_values import Json, fields, string
from countermand.model.errors import UsageError
from countermand.model.values import Part

OPTIONAL_BLOCKS = ("image", "audio", "embeddedContext")


def to_block(part: Part, accepted: Container[str] = OPTIONAL_BLOCKS) -> Json:
    """Raises UsageError if the part needs a kind of block that is not `accepted`."""
    typed = {"mimeType": part.media_type} if part.media_type else {}
    if part.text is not None:
        return {"type": "text", "text": part.text}
    if part.url is not None:
        return {"type": "resource_link", "uri": part.url, "name": part.filename or part.url} | typed
    if part.raw is None:
        return {"type": "text", "text": json.dumps(part.data, ensure_ascii=False)}
    kind = (part.media_type or "").partition("/")[0]
    if kind in ("image", "audio") and kind in accepted:
        return {"type": kind, "data": part.raw} | typed
    if "embeddedContext" not in accepted:
        raise UsageError("it takes no files in a prompt; put the file in its cwd and name it")
    uri = f"attachment:{quote(part.filename or 'file')}"
    return {"type": "resource", "resource": {"uri": uri, "blob": part.raw} | typed}


def to_part(block: Json) -> Part:
    """A block of a kind that is unknown, or malformed, is kept as data."""
    match block:
        case {"type": "text", "text": str(text)}:
            return Part(text=text)
        case {"type": "image" | "audio", "data": str(data)}:
            return Part(raw=data, media_type=string(block.get("mimeType")) or None)
        case {"type": "resource_link", "uri": str(uri)}:
            return Part(
                url=uri,
                filename=string(block.get("name")) or None,
                media_type=string(block.get("mimeType")) or None,
            )
        case {"type": "resource", "resource": {"uri": str(uri), "blob": str(blob)}}:
            media_type = string(fields(block["resource"]).get("mimeType")) or None
            return Part(raw=blob, filename=uri.rpartition("/")[2] or None, media_type=media_type)
    return Part(data=block)
