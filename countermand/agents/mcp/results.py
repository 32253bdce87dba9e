"""What a server says, as the adapter's `Task`."""

from countermand.adapters import Part, Task
from countermand.agents.runtime.json_values import Json, fields, items, string


def task_of(result: Json) -> Task:
    """The end of a call that gave this result."""
    content = items(result.get("content"))
    text = "\n".join(string(each.get("text")) for each in content if each.get("type") == "text")
    data = result.get("structuredContent")
    failed = result.get("isError") is True
    is_outcome = {"format", "delegation"} <= fields(data).keys()  # From another Countermand.
    is_unclean = is_outcome and fields(data).get("clean") is False
    return Task(
        state="failed" if failed else "completed",
        text=text,
        data=data,
        parts=[part for each in content for part in _parts(each)],
        detail=(text or "the tool reported an error") if failed else None,
        unclean=(text.partition("\n{")[0] or "its run is not clean") if is_unclean else None,
    )


def progress_text(done: float, total: float | None, message: str | None) -> str:
    return message or (f"{done:g} of {total:g}" if total else f"{done:g}")


def _parts(block: Json) -> list[Part]:
    inner = fields(block.get("resource")) or block
    uri, media_type = string(inner.get("uri")) or None, string(inner.get("mimeType")) or None
    if raw := string(inner.get("data") or inner.get("blob")):
        return [Part(raw=raw, filename=uri, media_type=media_type)]
    if block.get("type") == "resource":
        return [Part(text=string(inner.get("text")), filename=uri, media_type=media_type)]
    name, about = string(block.get("name")) or None, string(block.get("description"))
    link = [Part(url=uri, filename=name, media_type=media_type)] if uri else []
    return link + [Part(text=about, filename=name or uri)] * bool(link and about)
