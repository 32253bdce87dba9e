"""Editors allow comments and trailing commas in JSON. This blanks them, and keeps every line."""

import re

_COMMENT = r"(?<!:)//[^\n]*|/\*.*?\*/"
_TOKEN = re.compile(rf'"(?:\\.|[^"\\\n])*"|(?P<comment>{_COMMENT})|[{{}}\[\],]|\S', re.DOTALL)
_WHOLE = re.compile(r"\s*(?=//|/\*|\{\s*[\"/])")
_PASTED = re.compile(r'^[ \t]*"?(?:mcpServers|servers|inputs)"?[ \t]*:\s*(?=[{\[]\s*["/{])', re.M)


def blanked(text: str) -> str:
    """In a file that is JSON, or in each list of servers that was pasted into YAML."""
    if _WHOLE.match(text):
        return _blanked_from(text, 0, to_its_end=False)
    for found in _PASTED.finditer(text):
        text = _blanked_from(text, found.end(), to_its_end=True)
    return text


def _blanked_from(text: str, start: int, to_its_end: bool) -> str:
    letters, depth, comma = list(text), 0, None
    for token in _TOKEN.finditer(text, start):
        if token["comment"]:
            letters[token.start() : token.end()] = re.sub(r"[^\n]", " ", token[0])
            continue
        if token[0] in "}]" and comma is not None:
            letters[comma] = " "
        comma = token.start() if token[0] == "," else None
        depth += (token[0] in "{[") - (token[0] in "}]")
        if to_its_end and not depth:
            end = token.end()
            return text[:start] + "".join(letters[start:end]).replace("\t", " ") + text[end:]
    return "".join(letters)
