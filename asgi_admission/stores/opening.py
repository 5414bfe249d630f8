"""From the URL in `SHARED` to a store. No message from here shows a password."""

import re
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, unquote, urlsplit

from .base import Membership, Store

if TYPE_CHECKING:
    from .redis import SentinelGroup

_SENTINEL_FORM = "redis+sentinel://host:port,host:port/service/db"
_SENTINEL_PORT = 26379
_ACCEPTED = "file:///dir, redis://host:port/db, rediss://host:port/db or " + _SENTINEL_FORM
_ESCAPING = "percent-encode any of / ? # @ [ ] in a password"
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_OPTION = re.compile(r"[?&;#]([^?&;#=]*)=")
_SENTINEL_URL = re.compile(
    r"redis\+sentinel://(?P<login>[^/?#]*@)?(?P<hosts>[^/?#@]+)/(?P<service>[^/?#@]+)(?P<rest>.*)",
    re.IGNORECASE | re.DOTALL,
)
_ADDRESS = re.compile(
    r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<name>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?"
)


def open_store(url: str, membership: Membership) -> Store:
    """Checks the URL. The store holds no descriptor and no thread until it is used."""
    if url.lower().startswith("redis+sentinel:"):
        return _open_sentinel(url, membership)
    parts = _split(url, url)
    if parts.scheme == "file":
        return _open_directory(url, parts, membership)
    if parts.scheme in ("redis", "rediss"):
        return _open_redis(url, parts, membership)
    raise _bad(url, f"expected {_ACCEPTED}")


def without_password(url: str) -> str:
    """It does not parse, so that it hides too much of a malformed URL, never too little."""
    scheme = match[0] if (match := _SCHEME.match(url)) else ""
    rest, hidden_tail = url[len(scheme) :], ""
    is_path = rest.startswith("/") and scheme.lower() in ("", "file://")
    has_credentials = "@" in rest and not is_path
    end_of_credentials = rest.rfind("@") if has_credentials else -1
    for option in _OPTION.finditer(rest):
        if "pass" in unquote(option[1]).lower():
            rest, hidden_tail = rest[: option.end()], "***"
            break
    if end_of_credentials >= len(rest):
        # The last @ is in a password option, or that option is part of a password.
        return f"{scheme}***"
    if has_credentials:
        user, colon, _ = rest[:end_of_credentials].partition(":")
        rest = (f"{user}:***" if colon else "***") + rest[end_of_credentials:]
    elif not is_path and not _sentinels(url):
        # With the host left out, a password stands where the port should.
        rest = re.sub(r"^(\[[^]]*\]|[^:[]*):(?!\d{1,5}(?:[/?]|$)).*", r"\1:***", rest, flags=re.S)
    return scheme + rest + hidden_tail


def _split(url: str, shown: str) -> SplitResult:
    try:
        return urlsplit(url)
    except ValueError:
        # The library's message can quote the password.
        raise _bad(shown, f"it is not a URL; {_ESCAPING}") from None


def _sentinels(url: str) -> list[tuple[str, int]]:
    """Their addresses, if it is a URL for Sentinel and all are sound."""
    hosts = match["hosts"].split(",") if (match := _SENTINEL_URL.fullmatch(url)) else []
    found = filter(None, (_ADDRESS.fullmatch(host.strip()) for host in hosts))
    addresses = [(m["ipv6"] or m["name"], int(m["port"] or _SENTINEL_PORT)) for m in found]
    are_sound = len(addresses) == len(hosts) and all(0 < port <= 65535 for _, port in addresses)
    return addresses if are_sound else []


def _open_sentinel(url: str, membership: Membership) -> Store:
    if not (match := _SENTINEL_URL.fullmatch(url)) or not (sentinels := _sentinels(url)):
        raise _bad(url, f"expected {_SENTINEL_FORM}; {_ESCAPING}")
    # The rest describes the primary, whose address the sentinels will supply.
    primary = _split(f"redis://{match['login'] or ''}primary{match['rest']}", url)
    return _open_redis(url, primary, membership, (sentinels, unquote(match["service"])))


def _open_directory(url: str, parts: SplitResult, membership: Membership) -> Store:
    is_local = parts.netloc in ("", "localhost") and parts.path.startswith("/")
    if not is_local or parts.query or parts.fragment:
        raise _bad(url, "expected an absolute path after file://, as in file:///run/admission")
    try:
        from .file import FileStore, prepare
    except ImportError:
        raise _bad(url, "this system has no flock; use Redis") from None
    directory = Path(unquote(parts.path))
    try:
        prepare(directory)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise _bad(url, f"the directory cannot be made or written: {cause}") from None
    return FileStore(directory, membership)


def _open_redis(
    url: str, parts: SplitResult, membership: Membership, group: "SentinelGroup | None" = None
) -> Store:
    try:
        _ = parts.port
    except ValueError:
        raise _bad(url, f"the port is not a number up to 65535; {_ESCAPING}") from None
    options_have_values = not parts.query or all("=" in each for each in parts.query.split("&"))
    if parts.fragment or not options_have_values or not re.fullmatch(r"/?|/[0-9]+/?", parts.path):
        last = "service" if group else "host"
        raise _bad(url, f"only a database number and options may follow the {last}; {_ESCAPING}")
    if not parts.hostname:
        raise _bad(url, "it names no host")
    try:
        from .redis import RedisStore
    except ImportError:
        raise _bad(
            url, "it needs redis-py 5 or later: pip install 'asgi-admission[redis]'"
        ) from None
    try:
        return RedisStore(parts.geturl(), membership, group)
    except Exception:
        raise _bad(url, "redis-py does not accept its options") from None


def _bad(url: str, cause: str) -> ValueError:
    return ValueError(f"cannot use {without_password(url)}: {cause}")
