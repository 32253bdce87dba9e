"""Reads the YAML and JSON files that people write, and says where in them a mistake is."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, to_json
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode
from ruamel.yaml.parser import ParserError
from ruamel.yaml.scanner import ScannerError

from countermand.model import limits
from countermand.model.errors import ConfigError, clip, describe
from countermand.model.inputs.keys import unknown_key
from countermand.model.values import portable
from countermand.settings import json_comments, odd_spaces, yaml_values
from countermand.settings.yaml_values import OddNumber, leaves, replaced

Model = TypeVar("Model", bound=BaseModel)
Location = Sequence[str | int]

_MOST_BYTES = 64 * limits.MIB


class Document:
    """A file's `value`, as JSON data. It is YAML 1.2, so a bare `no` is text."""

    def __init__(self, name: str, content: bytes, comments: bool = False) -> None:
        self.name = name
        self._text = self._decode(content).replace("\r\n", "\n").replace("\r", "\n")
        self._text = json_comments.blanked(self._text) if comments else self._text
        try:
            self.value: Any = portable(self._parse())
        except (RecursionError, MaxDepthExceededError):
            raise ConfigError(f"{name}: it is nested too deeply") from None
        except MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            line = min(mark.line + 1, self._text.rstrip("\n").count("\n") + 1) if mark else 1
            problem = " ".join(filter(None, (error.context, error.problem)))
            problem = clip(" ".join(problem.split()), 300)
            if isinstance(error, ScannerError | ParserError):
                raise self._unparsed(line, problem) from None
            raise ConfigError(f"{name}:{line}: {problem}") from None
        except ConfigError:
            raise
        except Exception as error:  # The parser lets many kinds out, for a tag on a bad value.
            line = self._text.count("\n", 0, getattr(error, "position", 0)) + 1
            raise ConfigError(f"{name}:{line}: {clip(describe(error), 300)}") from None
        for path, leaf in leaves(self.value):
            if isinstance(leaf, float) and not math.isfinite(leaf):
                raise self.error(path, "JSON has no NaN or infinity; give a number, or null")

    @classmethod
    def read(cls, path: Path, comments: bool = False) -> Self:
        try:
            with path.open("rb") as file:
                content = file.read(_MOST_BYTES + 1)
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"{path}: {getattr(error, 'strerror', error)}; check the path"
            ) from None
        if len(content) > _MOST_BYTES:
            raise ConfigError(f"{path}: it is larger than {_MOST_BYTES // limits.MIB} MiB")
        return cls(str(path), content, comments)

    def validate(self, model: type[Model], *at: str) -> Model:
        """The value, or the part of it under the keys `at`, as a `model`."""
        value = self._typed(model, at)
        try:
            return model.model_validate({} if value is None else value)
        except ValidationError as error:
            raise self.invalid(at, error) from None

    def as_input(self, shape: Any = None) -> Any:
        """The value as JSON, once it is sure to be read as this type, with no key passed over."""
        value = self._typed(shape or Any, ())
        if unknown := shape and unknown_key(shape, value):
            raise self.error(*unknown)
        try:
            TypeAdapter(shape or Any).validate_json(to_json(value))
        except ValidationError as error:
            raise self.invalid((), error) from None
        return value

    def _typed(self, shape: Any, at: tuple[str, ...]) -> Any:
        """Each odd number becomes text or a number, as `shape` expects there."""
        value = self.value
        for key in at:
            value = value[key]
        odd = {path: leaf for path, leaf in leaves(value) if isinstance(leaf, OddNumber)}
        faults: list[ErrorDetails] = []
        try:
            if odd:  # What is wrong with a list in its place says what is expected.
                TypeAdapter(shape).validate_python(replaced(value, {path: [] for path in odd}))
        except ValidationError as error:
            faults = error.errors()
        read: dict[Any, Any] = {}
        for path, text in odd.items():
            kinds = {fault["type"] for fault in faults if fault["loc"][: len(path)] == path}
            if not (kinds or text.is_surely_a_number):
                advice = f"put it in quotes if it is text, or write {text.number}"
                raise self.error((*at, *path), f"{text} would be read as a number; {advice}")
            read[path] = str(text) if "string_type" in kinds else text.number
        return replaced(value, read) if read else value

    def invalid(
        self, at: Location, error: ValidationError, keys: dict[Any, str] | None = None
    ) -> ConfigError:
        """`keys` has the file's own names for fields that it calls otherwise."""
        # A misspelt key also makes the right one missing, and is the more useful to hear of.
        fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        message = {
            "extra_forbidden": "there is no such key; check its spelling and indentation",
            "missing": "this key is required",
            "model_type": "this must be a mapping of keys to values",
        }.get(fault["type"], fault["msg"].removeprefix("Value error, "))
        return self.error((*at, *((keys or {}).get(key, key) for key in fault["loc"])), message)

    def error(self, at: Location, message: str) -> ConfigError:
        key = clip(".".join(str(part) for part in at if part != "[key]"), 300)
        where = f"{self.name}:{self._line(at)}: {key + ': ' if key else ''}"
        return ConfigError(where + clip(message, 1000))

    def _decode(self, content: bytes) -> str:
        try:
            return content.decode(json.detect_encoding(content))
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            why = f"this is not {error.encoding.upper()} text; save the file as UTF-8"
            raise ConfigError(f"{self.name}:{line}: {why}") from None

    def _parse(self) -> Any:
        try:
            return json.loads(self._text, object_pairs_hook=_no_repeats)
        except json.JSONDecodeError as error:
            if self.name.lower().endswith(".json"):
                raise self._unparsed(error.lineno, f"this is not JSON ({error.msg})") from None
        except KeyError:
            pass  # The YAML parser says on which line the key is repeated.
        return yaml_values.load(self._text)

    def _unparsed(self, line: int, problem: str) -> ConfigError:
        text = "".join(self._text.split("\n")[line - 1 : line])
        if text.lstrip().startswith("```"):
            problem = "this line is a Markdown code fence; delete it, and its partner"
        elif text.lstrip(" ").startswith("\t") and "'\\t'" in problem:
            problem = "this line is indented with a tab; use spaces"
        elif odd := odd_spaces.before(self._text, line):
            return ConfigError(f"{self.name}:{odd[0]}: {odd[1]} (at line {line}: {problem})")
        return ConfigError(f"{self.name}:{line}: {problem}")

    def _line(self, at: Location) -> int:
        """The line of the deepest part of `at` that the file has."""
        try:
            node: Node | None = yaml_values.compose(self._text.replace("\t", " "))
        except YAMLError:
            return 1
        line = node.start_mark.line if node else 0
        for part in at:
            if isinstance(node, MappingNode):
                for key, value in node.value:
                    if key.value == str(part):
                        line, node = key.start_mark.line, value
                        break
            elif isinstance(node, SequenceNode) and part in range(len(node.value)):
                node = node.value[int(part)]
                line = node.start_mark.line if node else line
        return int(line) + 1


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise KeyError("a key is given twice")
    return mapping
