"""All that an MCP tool gave, in the form in which each framework hands it to a model."""

import base64
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic_core import to_json

from countermand import Part, Reply

Content = list[str | Part]
"""Each Part is an image."""
Form = Callable[[Content], Any]

_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def for_a_model(reply: Reply, form: Form) -> Any:
    parts = [part for artifact in reply.artifacts for part in artifact.parts]
    content = [each for part in parts if (each := _shown(part, parts))]
    if any(isinstance(each, Part) for each in content):
        return form(content)
    return "\n".join(map(str, content)) or "The tool gave no output."


def for_pydantic_ai(content: Content) -> list[Any]:
    from pydantic_ai import BinaryContent

    return [
        each if isinstance(each, str) else BinaryContent.from_data_uri(_uri(each))
        for each in content
    ]


def for_openai_agents(content: Content) -> list[Any]:
    return [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image", "image_url": _uri(each)}
        for each in content
    ]


def for_langchain(content: Content) -> list[Any]:
    return [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image", "base64": each.raw, "mime_type": each.media_type}
        for each in content
    ]


def _shown(part: Part, parts: list[Part]) -> str | Part | None:
    about = ", ".join(filter(None, (part.filename, part.media_type)))
    if part.url is not None:
        return f"Resource: {part.url}" + (f" ({about})" if about else "")
    if part.raw is not None:
        if part.media_type in _IMAGES:
            return part
        with suppress(ValueError):
            return f"{about}:\n{base64.b64decode(part.raw).decode()}"
        # Most models would refuse the whole request for it.
        return f"A file of {part.byte_count():,} bytes ({about}), which the run has kept."
    if part.text is not None:
        return f"{about}:\n{part.text}" if part.filename else part.text
    is_said = any(_says(each.text, part.data) for each in parts if each.text)
    return None if is_said else to_json(part.data).decode()


def _says(text: str, data: object) -> bool:
    """Servers repeat their structured content as text, and some wrap a text to structure it."""
    if isinstance(data, dict) and list(data.values()) == [text]:
        return True
    with suppress(ValueError, RecursionError):
        return bool(json.loads(text) == data)
    return False


def _uri(image: Part) -> str:
    return f"data:{image.media_type};base64,{image.raw}"
