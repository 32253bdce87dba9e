"""What a simulated agent does with one task."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from decimal import Decimal
from typing import Literal, get_args, get_origin

from countermand.model.errors import UsageError
from countermand.model.values import Part

Then = Literal["complete", "fail", "reject", "ask", "ask-auth", "wait", "run", "message"]
OnCancel = Literal[
    "stop",
    "stop-slowly",
    "stop-with-error",
    "stop-silently",
    "stop-when-asked-again",
    "complete",
    "block",
    "keep-working",
    "pretend",
    "internal-error",
    "unsupported",
    "not-cancelable",
    "not-found",
    "silence",
]


@dataclass(frozen=True, kw_only=True)
class Behaviour:
    """A task writes its `chunks` to one artifact, and `then` does one more thing."""

    chunks: int | Sequence[str | Part] = 3
    """The chunks themselves, or how many to make up: "chunk 1\\n", "chunk 2\\n" and so on."""
    chunk_size: int = 0
    """Made-up chunks are padded to this many characters."""
    pace: float = 0
    """Seconds before each chunk."""
    artifact: str = "result"
    output: Literal["artifact", "status", "history", "messages"] = "artifact"
    """
    - `status`: chunks go as status messages, and the artifact is made only on completion
    - `history`: the same with no artifact, and the last status says only that the task is over
    - `messages`: chunks go as whole messages
    """
    reasoning: str | None = None
    """A part that is marked as reasoning, before the first chunk."""
    progress: str | None = None
    """A status message, sent before the first chunk."""
    usd: Decimal | str | None = None
    """The cost of each chunk. The running total is reported after each."""
    tokens: int | None = None

    then: Then = "complete"
    """
    - `complete`, `fail`, `reject`: end so
    - `ask`, `ask-auth`: ask `question`, write the answer as a last chunk, and complete.
      `release` stands for a sign-in elsewhere
    - `wait`: idle until `release`, then complete
    - `run`: go on writing chunks until `release`, then complete
    - `message`: make no task: reply with the chunks in a direct message
    """
    question: str = "Which one?"
    unclean: str | None = None
    """When it ends, the task says that it left this behind."""

    on_cancel: OnCancel = "stop"
    """
    - `stop`: stop at once
    - `stop-slowly`: reply `working`, and work on for `stop_delay` seconds
    - `stop-with-error`: stop, and reply with an internal error
    - `stop-silently`: stop, and never reply
    - `stop-when-asked-again`: keep working the first time
    - `complete`: complete instead, and reply so
    - `block`: reply only when the work has ended by itself
    - `keep-working`: reply `canceled`, keep working, and read back as `working`
    - `pretend`: read back as `canceled` too, and keep working in secret
    - the rest: keep working, and reply with that error or not at all
    """
    stop_delay: float = 0.5

    reply: Literal[
        "prompt",
        "late",
        "never",
        "dropped",
        "internal-error",
        "http-424",
        "rate-limited",
        "rejected",
    ] = "prompt"
    """
    - `late`: the task starts; the reply waits for `reply_delay` or `reply_now`
    - `never`, `dropped`: the task starts, and the connection stays silent or breaks
    - `internal-error`, `http-424`: the task starts, and the reply is an error
    - `rate-limited`, `rejected`: no task starts; the first is a 429, once for each message
    """
    reply_delay: float = 10
    listed_after: float = 0
    """Seconds before the task shows in a listing."""

    stream: Literal[
        "whole",
        "hangs",
        "ends-early",
        "breaks",
        "no-end",
        "repeats",
        "lies",
        "json-lines",
        "buffered",
    ] = "whole"
    """
    - `hangs`, `ends-early`, `breaks`: after the first chunk it goes silent, closes, or is cut off
    - `no-end`: it closes without the last status
    - `repeats`: it sends every chunk twice
    - `lies`: after the first chunk it says `completed`, and closes
    - `json-lines`: it has one JSON object on each line, and is not SSE
    - `buffered`: all of it comes at once, at the end
    """
    read: Literal["whole", "doubled", "dropped", "not-found", "silence", "no-store", "stale"] = (
        "whole"
    )
    """
    - `doubled`, `dropped`: once it has ended, the task shows its last chunk twice, or no artifact
    - `not-found`, `silence`: once it has been asked to stop, a read gets that
    - `no-store`, `stale`: every read gives not found, or the task as it began
    """
    broken: Literal["no", "html", "truncated", "unknown-state", "endless"] = "no"
    """Spoils the stream after its first event, a plain reply to the send, and every read of the
    task until it has ended."""

    def __post_init__(self) -> None:
        for field in fields(self):
            allowed, value = get_args(field.type), getattr(self, field.name)
            if get_origin(field.type) is Literal and value not in allowed:
                raise UsageError(f"{field.name} cannot be {value!r}; use {', '.join(allowed)}")
        if isinstance(self.chunks, str):
            raise UsageError("chunks must be a count or a list; put the text in a list")

    @property
    def count(self) -> int:
        return self.chunks if isinstance(self.chunks, int) else len(self.chunks)

    def chunk(self, index: int) -> Part:
        if isinstance(self.chunks, int) or index >= len(self.chunks):
            return Part(text=f"chunk {index + 1}".ljust(self.chunk_size - 1, ".") + "\n")
        chunk = self.chunks[index]
        return Part.model_construct(text=chunk) if isinstance(chunk, str) else chunk
