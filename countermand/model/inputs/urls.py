"""What counts as a URL in the config."""

from urllib.parse import SplitResult, urlsplit


def http_url(text: str) -> SplitResult | None:
    """Its parts, if it is an http or https URL with a host, a usable port and no spaces."""
    try:
        url = urlsplit(text)
        sound = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        return None
    return url if sound and text.isprintable() and " " not in text else None


def below(url: str, path: str) -> str:
    """`path` under `url`, with the queries of both."""
    (base, _, query), (path, _, more) = url.partition("?"), path.partition("?")
    return f"{base.rstrip('/')}/{path}?{'&'.join(filter(None, (query, more)))}".removesuffix("?")
