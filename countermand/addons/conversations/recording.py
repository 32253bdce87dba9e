"""For a framework's integration: `history` gives earlier messages, and `Messages` notes new."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from itertools import takewhile
from typing import Any, Self

from pydantic_core import from_json, to_json

from countermand.addons.conversations.workflow import TakingTurns
from countermand.model import names
from countermand.model.conversation import record
from countermand.model.conversation.formats import FORMATS, Format
from countermand.model.conversation.messages import ARTIFACT, standing
from countermand.model.conversation.record import FormatName, Json, ToolCall
from countermand.model.errors import UsageError, clip
from countermand.saga import patches, scopes
from countermand.saga.scheduler import is_being_evicted
from countermand.saga.workflow import current_saga

_loop: ContextVar["Messages | None"] = ContextVar("countermand.loop", default=None)


def _hooks() -> TakingTurns:
    return next(each for each in current_saga()._run.hooks if isinstance(each, TakingTurns))


def _format(name: FormatName) -> Format:
    if name not in FORMATS:
        raise UsageError(f"there is no format {name!r}; give one of: {', '.join(FORMATS)}")
    return FORMATS[name]


def _as_json(value: Any) -> Any:
    return from_json(to_json(value, fallback=str, bytes_mode="base64", inf_nan_mode="null"))


async def history(
    default: Sequence[Any] | None = None, *, format: FormatName = "plain"
) -> list[Any]:
    """The messages of this run's conversation, up to the end of the run before it.

    Each has a `role` and a `content`, unless `format` names a framework. If Temporal no longer has
    them, or has never had any, this gives `default`. With no `default`, a loss raises UsageError.
    """
    _format(format)
    hooks, given = _hooks(), None if default is None else _as_json(default)
    if given is not None and not (isinstance(given, list) and all(map(_is_dict, given))):
        raise UsageError(f"history() takes a list of messages, not {clip(repr(default), 80)}")
    if hooks.run.link is not None:
        raise UsageError("a child delegation has no history(); give it the messages as its input")
    if hooks.key is None:
        return given or []
    earlier = await hooks.earlier()
    try:
        found = earlier.messages(format) if earlier.turns or not given else None
    except UsageError as error:
        if given is None:
            raise UsageError(
                f"the conversation {hooks.key.name} cannot go on, for {error}; give history() "
                "your own copy of its messages, or [] to start afresh"
            ) from None
        found = None
    if found is None:
        found = given or []
        copy = record.Default(format=format, messages=found)
        hooks.run.ledger.publish(hooks.run.root, record.chunk_of("default", 0, copy))
        hooks.earlier_texts |= FORMATS[format].texts(found)
    return list(_as_json(found))  # A copy, for the caller may change it.


def _is_dict(value: object) -> bool:
    return isinstance(value, dict)


class Messages:
    """Within `with Messages(...) as messages:`, a model's loop keeps a record of what it says.

    `given` is the list that the loop starts from, or None if it takes only a prompt. The loop's
    own are those at its end that `history()` did not give. With `ends_in_prompt`, the last is new.

    A run may have other loops beside the conversation's, such as one that writes a title. So a loop
    outside any branch comes first, and then one that is given a list. A loop within another's keeps
    no record.

    What the model's step emits as `reply` is the partial text.

        messages = [*await history(format="chat-completions"), {"role": "user", "content": text}]
        with Messages("chat-completions", messages) as record:
            reply = await saga.step(model, messages, on_cancel="interrupt", read_only=True)
            record.add([reply])
            for asked in reply["tool_calls"]:
                with Messages.call(asked["id"], name, arguments) as call:
                    call.result = await saga.step(tool, arguments, undo=reverse)
                said = {"role": "tool", "tool_call_id": asked["id"], "content": call.result}
                record.add([said])
    """

    def __init__(
        self, format: FormatName, given: Sequence[Any] | None, *, ends_in_prompt: bool = True
    ) -> None:
        self._hooks = hooks = _hooks()
        self._run, self._format = hooks.run, _format(format)
        self._outer = _loop.get(), scopes.part_of.get()
        self._scope = self._run.scope()
        self.is_kept = self._outer == (None, None) and self._scope.reason is None
        self.is_in_conversation = self.is_kept and hooks.key is not None
        self._unwritten: list[record.Item] = []
        self._written = self._calls = 0
        hooks.loops += 1
        number = f"{self._run.before.number if self._run.before else 0}.{hooks.loops}"
        self._tag = f"{self._run.root.key}/{number}" if self._run.link else number
        own, rank = _as_json(given or []) if self.is_kept else [], None
        if self.is_in_conversation:
            own = self._new_in(self._format.split(own), ends_in_prompt)
            rank = 2 * (self._scope is self._run.root) + (given is not None)
        self._write(record.Begun(format=format, rank=rank))
        self.add(own)

    def _new_in(self, given: list[Json], ends_in_prompt: bool) -> list[Json]:
        format, hooks = self._format, self._hooks
        known = hooks.earlier_texts | hooks.own_texts
        older = format.texts(given[: -1 if ends_in_prompt else None])
        if not hooks.earlier_texts and not older & known:
            return given

        def is_new(message: Json) -> bool:
            is_prompt = ends_in_prompt and message is given[-1]
            is_unknown = format.text(message) not in known
            return format.role(message) == "user" and (is_prompt or is_unknown)

        # A system prompt that the code adds on each turn would pile up.
        return [e for e in takewhile(is_new, reversed(given)) if not format.is_system(e)][::-1]

    def add(self, messages: Sequence[Any], *, replacing: bool = False) -> None:
        """Note messages as they come, or with `replacing`, newer forms of those with their ids."""
        if messages and self.is_kept:
            said, count = _as_json(messages), self._run.scopes.count
            if self.is_in_conversation:
                self._hooks.own_texts |= self._format.texts(said)
            self._write(record.Said(messages=said, after=count, replaces=replacing))

    @staticmethod
    @contextlib.contextmanager
    def call(id: str, name: str, arguments: Any, function: object = None) -> Iterator[ToolCall]:
        """Around a call of a tool, whose `result` the block sets. `id` is the model's.

        If the tool's `function` has `@effect`, what that omits is left out.
        """
        if (declared := getattr(function, names.EFFECT_MARK, None)) is not None:
            arguments = declared.parameters.recorded(arguments)
        self = _loop.get()
        if self is None or not self.is_kept or scopes.part_of.get() != self._tag:
            yield ToolCall(id=id, name=name)
            return
        self._calls += 1
        tag, ledger = f"{self._tag}{record.CALL}{self._calls}", self._run.ledger
        call, before = (
            ToolCall(id=tag, name=name, arguments=_as_json(arguments)),
            len(ledger.entries),
        )
        self._write(record.Called(call=call.model_copy(), models_id=id))
        scopes.part_of.set(tag)
        try:
            yield call
        except Exception:
            call.failed = True
            self._returned(call, before)
            raise
        else:
            self._returned(call, before)
        finally:
            scopes.part_of.set(self._tag)

    def _returned(self, call: ToolCall, before: int) -> None:
        ledger = self._run.ledger
        if self._scope.reason is None:  # A framework may make an error, or a result, of a cancel.
            work = [each for each in [*ledger.entries.values()][before:] if each.part_of == call.id]
            call = call.model_copy(
                update={"result": None if call.failed else _as_json(call.result)}
            )
            self._write(record.Returned(call=call, standing=standing(ledger, work)))

    def __enter__(self) -> Self:
        _loop.set(self)
        in_call = self._outer[1] if record.CALL in (self._outer[1] or "") else None
        scopes.part_of.set(self._tag if self.is_kept else in_call)
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._leave()
        if error is GeneratorExit or is_being_evicted():  # The garbage collector may end the block.
            return
        self._write(record.Ended(is_whole=error is None))
        if error is not None and self._unwritten:
            current_saga().emit(ARTIFACT, [], complete=False)  # The journal has what it held.

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For code that runs within the block and is no part of the loop, as at a `yield`."""
        self._leave()
        yield
        self.__enter__()

    @contextlib.contextmanager
    def left_running(self) -> Iterator[None]:
        """In place of `with`, around the start of a loop that goes on in a task of its own."""
        self.__enter__()
        try:
            yield
        finally:
            self._leave()

    def _leave(self) -> None:
        if _loop.get() is self:
            _loop.set(self._outer[0])
            scopes.part_of.set(self._outer[1])

    def _write(self, item: record.Item) -> None:
        if not self.is_kept or is_being_evicted():
            return
        self._unwritten.append(item)
        if self._written or patches.is_on(names.LOOP_RECORD_PATCH):
            for each in self._unwritten:
                self._run.ledger.publish(
                    self._scope, record.chunk_of(self._tag, self._written, each)
                )
                self._written += 1
            self._unwritten = []
