"""What stands for a key, a password or an address, so that none of them is shown."""

import functools
import hashlib
import ipaddress
import os
import re

HIDDEN = "***"
HOW_TO_DIGEST = "`asgi-admission check --digest` makes one from a key"
PROCESS_SECRET = os.urandom(16)

_DIGEST = re.compile(r"key-[0-9a-f]{12}", re.IGNORECASE)
_CREDENTIAL = re.compile("auth|key|token|secret|passw|cookie|session|jwt|credential|signature")
_KEY_PREFIX = re.compile(
    r"bearer\s|sk[-_]|(gsk|hf|ghp|xai|nvapi)[-_][\w-]{16}|(aiza|eyj)[\w-]{16}|token-\w*\d",
    re.IGNORECASE,
)
_UNBROKEN = re.compile(r"[a-z0-9]{16,}|[0-9a-f]{8}-[0-9a-f-]{27}", re.IGNORECASE)
_BETWEEN_ADDRESSES = re.compile(r'[\s,;="\[\]]+')
_LOGIN = re.compile(r"(?<=://)\S*@")
_WORD = re.compile(r"(?:bearer\s+)?[\w.+/~-]+", re.IGNORECASE)


@functools.lru_cache(256)
def key_digest(credential: bytes) -> str:
    """The same for a key and for `Bearer <key>`."""
    scheme, _, key = credential.partition(b" ")
    key = key.strip() if scheme.lower() == b"bearer" else credential
    return "key-" + hashlib.sha256(key).hexdigest()[:12]


@functools.lru_cache(256)
def pseudonym(name: str, secret: bytes) -> str:
    """For an address or a password's digest. Anybody could try candidates against a plain hash."""
    keyed = hashlib.blake2b(name.lower().encode(errors="replace"), key=secret, digest_size=6)
    return "anon-" + keyed.hexdigest()


@functools.lru_cache(256)
def has_address(text: str) -> bool:
    """Also with a port, or among others, as in `X-Forwarded-For` and `Forwarded`."""
    words = _BETWEEN_ADDRESSES.split(text)
    return any(_is_address(word) or _is_address(word.rpartition(":")[0]) for word in words)


def _is_address(text: str) -> bool:
    try:
        return ("." in text or ":" in text) and bool(ipaddress.ip_address(text))
    except ValueError:
        return False


def is_credential_header(name: str) -> bool:
    return _CREDENTIAL.search(name) is not None


def is_digest(text: str) -> bool:
    return _DIGEST.fullmatch(text) is not None


def is_digest_or_address(text: str) -> bool:
    """Whether a request can have this tenant although no header or hook names it."""
    return is_digest(text) or _is_address(text)


def looks_like_key(text: str, *, may_be_an_id: bool = False) -> bool:
    """A customer's id looks as random as a key, so where one is expected only a prefix tells."""
    if _KEY_PREFIX.match(text):
        return True
    runs = () if may_be_an_id else _UNBROKEN.findall(text)
    return any(len(run) >= 24 or len(re.findall(r"\d+", run)) > 2 for run in runs)


def without_keys(text: str) -> str:
    text = _LOGIN.sub(f"{HIDDEN}@", text)
    return _WORD.sub(lambda word: HIDDEN if looks_like_key(word[0]) else word[0], text)
