"""Masks secrets in the reports about one task, which are all that a run learns of it."""

import base64
from contextlib import aclosing, suppress

from countermand.agents.base import Reports
from countermand.agents.secrets.scrubber import Scrubber, TextStream
from countermand.model.calls import ENDED, Report
from countermand.model.transcript import Chunk, Transcript, joined
from countermand.model.values import Part


async def scrubbed(reports: Reports, scrub: Scrubber) -> Reports:
    artifacts: dict[str, _Artifact] = {}
    async with aclosing(reports):
        async for report in reports:
            if not scrub:
                yield report
                continue
            chunks = []
            for chunk in report.chunks:
                if chunk.id not in artifacts:
                    artifacts[chunk.id] = _Artifact(chunk.id, scrub)
                chunks += artifacts[chunk.id].take(chunk)
            if report.state in (*ENDED, "input-required") or report.fault is not None:
                chunks += [news for each in artifacts.values() for news in each.flush()]
            yield report.model_copy(update={**_words(report, scrub), "chunks": chunks})


def _words(report: Report, scrub: Scrubber) -> dict[str, object]:
    words: dict[str, object] = {"choices": [scrub.text(choice) for choice in report.choices]}
    for name in ("detail", "progress", "fault", "obstacle", "unclean"):
        if said := getattr(report, name):
            is_question = name == "detail" and report.state == "input-required"
            words[name] = scrub.text(said) if is_question else scrub.diagnostic(said)
    # The worker merges reports by the fields that each has set.
    return {name: said for name, said in words.items() if said}


class _Artifact:
    """As the agent gave it, and as it is shown.

    What is shown does not depend on where the chunks were cut, so all workers agree on it.
    """

    def __init__(self, id: str, scrub: Scrubber) -> None:
        self._scrub = scrub
        self._given, self._shown = Transcript(), Transcript()
        self._stream = TextStream(scrub)
        self._about = Chunk(id=id, replace=True)

    def take(self, chunk: Chunk) -> list[Chunk]:
        if (news := self._given.apply(chunk)) is None:
            return []
        at, parts = self._shown.end(news.id), []
        if news.replace:
            [news], at, self._stream = self._given.chunks(), 0, TextStream(self._scrub)
        for part in joined(news.parts):
            if part.text is not None and part.filename is None:
                parts.append(part.model_copy(update={"text": self._stream.feed(part.text)}))
            else:
                parts += [Part(text=self._stream.flush()), self._part(part)]
        parts += [Part(text=self._stream.flush())] if news.complete else []
        self._about.name = news.name and self._scrub.text(news.name)
        self._about.complete = news.complete
        return self._show(at, parts)

    def flush(self) -> list[Chunk]:
        rest = self._stream.flush()
        return self._show(self._shown.end(self._about.id), [Part(text=rest)]) if rest else []

    def _show(self, at: int, parts: list[Part]) -> list[Chunk]:
        news = self._shown.apply(self._about.model_copy(update={"at": at, "parts": joined(parts)}))
        return [news] if news else []

    def _part(self, part: Part) -> Part:
        texts = {name: getattr(part, name) for name in ("text", "data", "url", "filename")}
        part = part.model_copy(update=self._scrub.value(texts))
        with suppress(ValueError):  # Masking would break a file that is not text.
            content = base64.b64decode(part.raw or "").decode()
            if (masked := self._scrub.text(content)) != content:
                part.raw = base64.b64encode(masked.encode()).decode()
        return part
