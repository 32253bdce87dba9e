"""What a browser needs before it lets a page of another origin call the gateway."""

from starlette.requests import Request
from starlette.responses import Response


def allow(request: Request) -> list[tuple[bytes, bytes]]:
    """The headers for every reply to a request whose Origin has been checked."""
    origin = request.headers.get("origin")
    allowed = {"allow-origin": origin, "expose-headers": "*"} if origin else {}
    headers = {f"access-control-{name}": value for name, value in allowed.items()}
    return [(k.encode(), v.encode("latin-1")) for k, v in {**headers, "vary": "origin"}.items()]


def preflight(request: Request) -> Response:
    allowed = {
        "allow-methods": "GET, POST",
        "allow-headers": request.headers.get("access-control-request-headers", ""),
        "max-age": "600",
    }
    return Response(None, 204, {f"access-control-{name}": v for name, v in allowed.items()})
