"""Resolves references to the store, and writes artifacts out under names that are safe."""

import base64
import itertools
import json
import mimetypes
import re
from pathlib import Path

from temporalio.client import Client

from countermand.model import limits
from countermand.model.errors import UsageError
from countermand.model.transcript import joined
from countermand.model.values import Artifact, Part, Record
from countermand.settings.converter import fetch

_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


class Saved(Record):
    source: str
    name: str
    complete: bool
    path: Path
    bytes: int


async def resolve(client: Client, artifact: Artifact) -> Artifact:
    parts = [await fetch(client.data_converter, part) for part in artifact.parts]
    return artifact.model_copy(update={"parts": joined(parts)})


def keep_references(present: list[Artifact], settled: list[Artifact]) -> list[Artifact]:
    """Where a large part read from history is what the Outcome refers to, use the reference."""
    earlier: dict[tuple[str, str], list[Artifact]] = {}
    for artifact in settled:
        earlier.setdefault((artifact.source, artifact.name), []).append(artifact)
    for artifact in present:
        before = earlier.get((artifact.source, artifact.name))
        for index, part in enumerate(before.pop(0).parts[: len(artifact.parts)] if before else []):
            now = artifact.parts[index]
            if part.ref and now.weight() > limits.INLINE_BYTES and now.byte_count() == part.size:
                artifact.parts[index] = part
    return present


async def save(client: Client, artifacts: list[Artifact], folder: Path) -> list[Saved]:
    saved = []
    for reference in artifacts:
        artifact = await resolve(client, reference)
        below = [_safe(name) for name in artifact.source.split("/") if name]
        for part in artifact.parts or [Part(text="")]:
            content, suffix = _content(part)
            name = Path(_safe(part.filename or artifact.name))
            stem = name.stem if artifact.complete else f"{name.stem}.partial"
            try:
                path = _create(folder, below, stem, name.suffix or suffix, content)
            except OSError as error:
                raise UsageError(f"cannot write to {error.filename}: {error.strerror}") from None
            known = artifact.model_dump(include={"source", "name", "complete"})
            saved.append(Saved(**known, path=path, bytes=len(content)))
    return saved


def _content(part: Part) -> tuple[bytes, str]:
    suffix = mimetypes.guess_extension(part.media_type or "")
    if part.text is not None:
        return part.text.encode(), suffix or ".txt"
    if part.url is not None:
        return part.url.encode() + b"\n", ".url"  # An agent's address is never fetched.
    if part.raw is None:
        return json.dumps(part.data, indent=2, ensure_ascii=False).encode() + b"\n", ".json"
    try:
        return base64.urlsafe_b64decode(part.raw + "=="), suffix or ".bin"
    except ValueError:
        return part.raw.encode(), ".base64"


def _safe(name: str) -> str:
    """One path component, which is not hidden and is no device or option on any system."""
    name = re.sub(r"[^\w .,+=@()-]", "_", name).strip(" .").lstrip("-")
    name = name.encode()[-150:].decode(errors="ignore").lstrip(" .-")
    return f"_{name}" if not name or _DEVICES.match(name) else name


def _create(folder: Path, below: list[str], stem: str, suffix: str, content: bytes) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name in below:
        while (folder / name).is_symlink() or (folder / name).is_file():
            name += "_"
        folder /= name
        folder.mkdir(exist_ok=True)
    for number in itertools.count(1):
        path = folder / f"{stem}{f'-{number}' if number > 1 else ''}{suffix}"
        try:
            with path.open("xb") as file:
                file.write(content)
        except FileExistsError:
            if path.is_symlink() or not path.is_file() or path.read_bytes() != content:
                continue
        break
    return path
