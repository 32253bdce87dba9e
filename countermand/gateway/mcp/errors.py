"""Turns whatever a handler raises into what a host may be told."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from mcp import MCPError, types

from countermand.client.rpc import is_outage
from countermand.gateway.callers import HttpError
from countermand.model.errors import TooLate, UsageError, describe

logger = logging.getLogger(__name__)


def explain(error: Exception, data: object = None) -> MCPError:
    """The SDK would show a host the text of any exception."""
    if isinstance(error, UsageError | TooLate):
        return MCPError(types.INVALID_PARAMS, str(error), data)
    if isinstance(error, HttpError):
        return MCPError(types.INVALID_REQUEST, str(error))
    if is_outage(error):
        logger.warning("a request failed: %s", describe(error))
        return MCPError(types.INTERNAL_ERROR, "Temporal or the store cannot be reached")
    logger.error("a request failed", exc_info=error)
    return MCPError(types.INTERNAL_ERROR, "the server failed; its log has the cause")


@contextmanager
def explained(data: object = None) -> Iterator[None]:
    try:
        yield
    except MCPError:
        raise
    except Exception as error:
        raise explain(error, data) from None
