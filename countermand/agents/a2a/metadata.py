"""What A2A has no field for travels in `metadata`, under the one key "countermand"."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from countermand.model.calls import Call
from countermand.model.values import Spend

KEY = "countermand"


def for_send(call: Call) -> dict[str, Any]:
    return _ours(run=call.run, deadline=_rfc3339(call.deadline))


def for_cancel(call: Call) -> dict[str, Any]:
    return _ours(reason=call.reason and call.reason.plain(), stop_by=_rfc3339(call.stop_by))


def _ours(**fields: object) -> dict[str, Any]:
    return {KEY: {name: value for name, value in fields.items() if value}}


def _rfc3339(moment: float | None) -> str | None:
    if moment is None:
        return None
    written = datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds")
    return written.replace("+00:00", "Z")


def field(value: Any, *path: str) -> Any:
    """What is at `path` in some JSON, or None."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def usage(*metadatas: Any) -> Spend | None:
    """The highest running totals in any of `metadatas`. A figure that makes no sense is ignored."""
    total = None
    for metadata in filter(None, metadatas):
        for unit, path in (
            ("usd", (KEY, "usage", "usd")),
            ("tokens", (KEY, "usage", "tokens")),
            ("usd", ("usage", "cost_usd")),
            ("tokens", ("usage", "total_tokens")),
        ):
            figure = field(metadata, *path)
            if figure is not None and not isinstance(figure, bool):
                with suppress(ValueError):
                    spend = Spend.model_validate({unit: figure})
                    # Money is written out in full, so 1e-999999999 would take a gigabyte.
                    if spend.usd is not None and abs(spend.usd.adjusted()) > 20:
                        spend.usd = round(spend.usd, 12)
                    total = spend.at_least(total or spend)
    return total


def unclean(*metadatas: Any) -> str | None:
    """What an ended task says that it left behind."""
    for metadata in metadatas:
        if field(metadata, KEY, "clean") is False:
            return str(field(metadata, KEY, "detail") or "the agent says that it is not clean")
    return None
