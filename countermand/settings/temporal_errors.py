"""Tells Temporal's errors apart. Only here may one be told by its text, where it has no type."""

from temporalio.api.errordetails.v1 import NamespaceNotFoundFailure
from temporalio.service import RPCError, RPCStatusCode


def is_unknown_namespace(error: RPCError) -> bool:
    return any(each.Is(NamespaceNotFoundFailure.DESCRIPTOR) for each in error.grpc_status.details)


def is_gone(error: RPCError) -> bool:
    """The workflow has closed, or there never was one. An unknown namespace says neither."""
    return error.status == RPCStatusCode.NOT_FOUND and not is_unknown_namespace(error)


def is_of_another_branch(error: RPCError) -> bool:
    """A history's next page is refused after a failover, and now and then for no lasting cause."""
    return error.status == RPCStatusCode.INVALID_ARGUMENT and "branch token" in error.message


# The SDK raises each of the rest as one of Python's own errors.


def is_encoded(error: KeyError) -> bool:
    """A payload went through a codec that this client lacks."""
    return "Unknown payload encoding" in str(error)


def is_unconnected(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "Failed client connect" in str(error)


def is_refused(error: BaseException) -> bool:
    """Nothing listens at the address."""
    return "ConnectionRefused" in str(error)


def is_forked(error: AssertionError) -> bool:
    """Temporal's runtime was made before this process was forked."""
    return "across forks" in str(error)
