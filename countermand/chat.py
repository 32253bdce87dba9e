"""A chat's routes, to mount in a Starlette or FastAPI app. It needs the `chat` extra."""

from countermand.gateway import chat as _package

if not _package.is_installed():
    raise ImportError(_package.NEEDS_EXTRA)

from countermand.gateway.chat.mounted import ChatApp

__all__ = ["ChatApp"]
