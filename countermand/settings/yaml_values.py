"""Parses YAML as JSON data, without the readings of it that surprise the person who typed it."""

import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from countermand.model import limits
from countermand.model.inputs.keys import Path
from countermand.settings import odd_spaces

MOST_NODES = 1_000_000
_TAG = "tag:yaml.org,2002:"
_TIGHT_COMMENT = re.compile(r"[ \t]+(#[^\s#]\S*)")
_ONLY_A_COMMENT = re.compile(r"[ \t]*:[ \t]+#[^\s#]")
_DROPPED = (
    "YAML would drop all from the # on; put the text in quotes, or a space after the # of a comment"
)


class OddNumber(str):
    """A number that would not be written back as it was typed, such as 007 or 4.10."""

    number: int | float

    @property
    def is_surely_a_number(self) -> bool:
        return bool(re.fullmatch(r"-?(0|[1-9]\d*)?\.\d*", self))


class _AsJson(SafeConstructor):
    def check_mapping_key(self, node: Any, key_node: Any, mapping: Any, key: Any, _: Any) -> bool:
        # The stock error quotes both values, which may be secret.
        if key in mapping:
            raise _error(f"the key {key!r} is given twice; keep one", key_node)
        return True

    def construct_number(self, node: ScalarNode) -> object:
        is_int = node.tag == f"{_TAG}int"
        number = self.construct_yaml_int(node) if is_int else self.construct_yaml_float(node)
        if str(number) == node.value or "nan" in node.value.lower() or "inf" in node.value.lower():
            return number
        odd = OddNumber(node.value)
        odd.number = number
        return odd


for _kind in ("timestamp", "value"):  # JSON has no dates.
    _AsJson.add_constructor(_TAG + _kind, SafeConstructor.construct_yaml_str)
for _kind in ("int", "float"):
    _AsJson.add_constructor(_TAG + _kind, _AsJson.construct_number)


def _parser() -> YAML:
    parser = YAML(typ="safe", pure=True)
    parser.Constructor = _AsJson
    parser.max_depth = 2 * limits.NESTING  # Its work grows with the square of the depth.
    return parser


def compose(text: str) -> Node | None:
    return _parser().compose(text)  # type: ignore[no-any-return]


def load(text: str) -> Any:
    nodes = [root := compose(text)]
    for node in nodes:
        if isinstance(node, MappingNode):
            nodes += [part for pair in node.value for part in pair]
            for key, value in node.value if node is not root else ():
                if value.value == "" and _ONLY_A_COMMENT.match(text, key.end_mark.index):
                    raise _error(_DROPPED, key)
        elif isinstance(node, SequenceNode):
            nodes += node.value
        elif node is not None:
            _refuse_misread_text(text, node)
        if len(nodes) > MOST_NODES:  # Aliases can make a few lines stand for more than memory.
            raise _error(f"it holds more than {MOST_NODES:,} values", root)
    return _parser().load(text)


def _refuse_misread_text(text: str, node: Node) -> None:
    """In `Book seat #12`, YAML takes `#12` for a comment. It takes an odd space for a letter."""
    if isinstance(node, ScalarNode) and node.style is None:
        if complaint := odd_spaces.in_unquoted(node.value):
            raise _error(complaint, node)
        found = _TIGHT_COMMENT.match(text, node.end_mark.index)
        if found and (" " in node.value or found[1][1].isdigit()):
            raise _error(_DROPPED, node)


def _error(problem: str, node: Any) -> MarkedYAMLError:
    return MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*path, key))
    else:
        yield path, value


def replaced(value: Any, by_path: dict[Path, Any], path: Path = ()) -> Any:
    """A copy, with other leaves at these paths."""
    if isinstance(value, dict):
        return {key: replaced(inner, by_path, (*path, key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [replaced(inner, by_path, (*path, n)) for n, inner in enumerate(value)]
    return by_path.get(path, value)
