"""Reads the YAML and JSON files that people write, and says where in them a mistake is."""

import codecs
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import to_json
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from countermand.model import limits
from countermand.model.errors import ConfigError, clip, describe
from countermand.model.values import portable

Model = TypeVar("Model", bound=BaseModel)
Location = Sequence[str | int]

_MOST_BYTES = 64 * limits.MIB
_MOST_NODES = 1_000_000
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class _AsJson(SafeConstructor):
    """Leaves a date as the text that was written, for JSON has no dates."""

    def check_mapping_key(self, node: Any, key_node: Any, mapping: Any, key: Any, _: Any) -> bool:
        # The stock error quotes both values, which may be secret.
        if key in mapping:
            problem = f"the key {key!r} is given twice; keep one"
            raise MarkedYAMLError(problem=problem, problem_mark=key_node.start_mark)
        return True


_AsJson.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)
_AsJson.add_constructor("tag:yaml.org,2002:value", SafeConstructor.construct_yaml_str)


def _parser() -> YAML:
    parser = YAML(typ="safe", pure=True)
    parser.Constructor = _AsJson
    return parser


class Document:
    """A file's `value`, as JSON data. It is YAML 1.2, so a bare `no` is text."""

    def __init__(self, name: str, content: bytes) -> None:
        self.name = name
        self._text = self._decode(content).replace("\r\n", "\n").replace("\r", "\n")
        try:
            self.value: Any = portable(self._parse())
        except RecursionError:
            raise ConfigError(f"{name}: it is nested too deeply") from None
        except MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            line = min(mark.line + 1, self._text.rstrip("\n").count("\n") + 1) if mark else 1
            problem = " ".join(filter(None, (error.context, error.problem)))
            raise ConfigError(f"{name}:{line}: {clip(' '.join(problem.split()), 300)}") from None
        except ConfigError:
            raise
        except Exception as error:  # The parser lets many kinds out, for a tag on a bad value.
            line = self._text.count("\n", 0, getattr(error, "position", 0)) + 1
            raise ConfigError(f"{name}:{line}: {clip(describe(error), 300)}") from None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                content = file.read(_MOST_BYTES + 1)
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"{path}: {getattr(error, 'strerror', error)}; check the path"
            ) from None
        if len(content) > _MOST_BYTES:
            raise ConfigError(f"{path}: it is larger than {_MOST_BYTES // limits.MIB} MiB")
        return cls(str(path), content)

    def validate(self, model: type[Model], *at: str) -> Model:
        """The value, or the part of it under the keys `at`, as a `model`."""
        value = self.value
        for key in at:
            value = value[key]
        try:
            return model.model_validate({} if value is None else value)
        except ValidationError as error:
            raise self._invalid(at, error) from None

    def check(self, shape: Any) -> None:
        """Raise unless the value would be read as this type once it has been sent as JSON."""
        try:
            TypeAdapter(shape).validate_json(to_json(self.value))
        except ValidationError as error:
            raise self._invalid((), error) from None

    def _invalid(self, at: Location, error: ValidationError) -> ConfigError:
        # A misspelt key also makes the right one missing, and is the more useful to hear of.
        fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        message = {
            "extra_forbidden": "there is no such key; check its spelling and indentation",
            "missing": "this key is required",
            "model_type": "this must be a mapping of keys to values",
        }.get(fault["type"], fault["msg"].removeprefix("Value error, "))
        return self.error((*at, *fault["loc"]), message)

    def error(self, at: Location, message: str) -> ConfigError:
        key = ".".join(str(part) for part in at if part != "[key]")
        return ConfigError(f"{self.name}:{self._line(at)}: {key + ': ' if key else ''}{message}")

    def _decode(self, content: bytes) -> str:
        encoding = next((name for bom, name in _BOMS if content.startswith(bom)), None)
        if encoding is None and b"\0" in content[:2]:
            encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
        try:
            return content.decode(encoding or "utf-8").lstrip("\ufeff")
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            raise ConfigError(
                f"{self.name}:{line}: this is not {(encoding or 'utf-8').upper()} text; "
                "save the file as UTF-8"
            ) from None

    def _parse(self) -> Any:
        try:
            return json.loads(self._text, object_pairs_hook=_no_repeats)
        except json.JSONDecodeError as error:
            if self.name.lower().endswith(".json"):
                raise ConfigError(
                    f"{self.name}:{error.lineno}: this is not JSON ({error.msg})"
                ) from None
        except KeyError:
            pass  # The YAML parser says on which line the key is repeated.
        # Aliases can make a few lines stand for more than memory holds.
        nodes = [_parser().compose(self._text)]
        for node in nodes:
            if isinstance(node, MappingNode):
                nodes += [part for pair in node.value for part in pair]
            elif isinstance(node, SequenceNode):
                nodes += node.value
            if len(nodes) > _MOST_NODES:
                raise ConfigError(f"{self.name}: it holds more than {_MOST_NODES:,} values")
        return _parser().load(self._text)

    def _line(self, at: Location) -> int:
        """The line of the deepest part of `at` that the file has."""
        try:
            node: Node | None = _parser().compose(self._text.replace("\t", " "))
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
