"""Countermand behind a chat page, in AG-UI or the AI SDK's stream. It needs the `chat` extra.

mounted        the routes in a user's own app; the gateway's `app` serves the same
routes         paths and refusals
ag_ui, ai_sdk  each reads a protocol's requests, and writes its events
requests       what a request asks for, in neither protocol
conversations  which run a request is about, and starting, answering or stopping it
streams        one open stream, from its first byte to its end or its drop
story          which of a run's events a page is shown, and in what words
writers        what a protocol must be able to write
tickets        the id of a question, which also says where its stream ended
"""

from importlib.metadata import version
from importlib.util import find_spec

PREFIXES = ("/ag-ui/", "/ai-sdk/")
NEEDS_EXTRA = "serving a chat needs the chat extra: install countermand[chat]"


def is_installed() -> bool:
    """Other packages bring older versions of AG-UI's types, which must not break the gateway."""
    return find_spec("ag_ui") is not None and version("ag-ui-protocol").startswith("1.")
