"""Turns whatever the handler raises into what a caller may be told."""

import contextlib
import logging
from collections.abc import Iterator

from a2a.utils.errors import A2AError, InternalError, TaskNotFoundError

from countermand.client.rpc import is_outage
from countermand.gateway.a2a.context import HttpError, RequestContext
from countermand.model.errors import UnknownRun, describe

logger = logging.getLogger(__name__)

UNEXPECTED = "the gateway failed; its log has the cause"
_DOWN = (
    "Temporal or the store cannot be reached, so the request may or may not have taken effect; "
    "repeat it with the same contextId and messageId"
)


@contextlib.contextmanager
def safe_errors(exchange: RequestContext) -> Iterator[None]:
    """The SDK would show a caller the text of any exception, and answer every one with a 200."""
    try:
        yield
    except A2AError:
        raise
    except UnknownRun:
        raise TaskNotFoundError from None
    except HttpError as refusal:
        exchange.refusal = refusal
    except Exception as error:
        if is_outage(error):
            logger.warning(f"a request failed: {describe(error)}")
            exchange.refusal = HttpError(503, _DOWN)
        else:
            logger.exception("a request failed")
            exchange.refusal = HttpError(500, UNEXPECTED)
    else:
        return
    raise InternalError(str(exchange.refusal))
