import sys
import threading

import psutil
import pytest

from asgi_admission.stores.opening import open_store, without_password

from .members import membership


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://127.0.0.1:6379/0", "redis://127.0.0.1:6379/0"),
        ("redis://[::1]:6379", "redis://[::1]:6379"),
        ("file:///run/user@1/a:b", "file:///run/user@1/a:b"),
        ("redis://:secret@127.0.0.1", "redis://:***@127.0.0.1"),
        ("rediss://me:se@cr/et#?@127.0.0.1:1/2", "rediss://me:***@127.0.0.1:1/2"),
        ("redis://secret@127.0.0.1", "redis://***@127.0.0.1"),
        ("redis://127.0.0.1?db=1&password=secret", "redis://127.0.0.1?db=1&password=***"),
        ("redis://127.0.0.1?%70assword=se&cret", "redis://127.0.0.1?%70assword=***"),
        ("rediss://127.0.0.1?ssl_password=secret", "rediss://127.0.0.1?ssl_password=***"),
        ("redis://127.0.0.1?password=se@cret", "redis://***"),
        ("redis://me:secret", "redis://me:***"),
        ("me:secret@127.0.0.1", "me:***@127.0.0.1"),
        ("redis:/:secret@127.0.0.1", "redis:***@127.0.0.1"),
        ("redis:///:secret@127.0.0.1", "redis:///:***@127.0.0.1"),
        (
            "redis+sentinel://127.0.0.1:1,[::1]:2/main/0",
            "redis+sentinel://127.0.0.1:1,[::1]:2/main/0",
        ),
        ("redis+sentinel://:secret@[::1]:1,[::1]/main", "redis+sentinel://:***@[::1]:1,[::1]/main"),
        (
            "redis+sentinel://[::1]:1,[::1]:2/main?sentinel_password=secret",
            "redis+sentinel://[::1]:1,[::1]:2/main?sentinel_password=***",
        ),
        ("redis+sentinel://me:secret/main", "redis+sentinel://me:***"),
    ],
)
def test_a_url_is_shown_without_its_password(url, shown):
    assert without_password(url) == shown


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("/run/admission", "expected file:///dir"),
        ("memcached://:secret@127.0.0.1", "expected file:///dir"),
        ("file://relative/dir", "absolute path"),
        ("file:///dev/null/dir", "Not a directory"),
        ("file:///a%00b", "embedded null"),
        ("redis://", "no host"),
        ("redis://:secret/x@127.0.0.1", "port"),
        ("redis://:[secret@127.0.0.1", "not a URL"),
        ("redis://me:123/secret@127.0.0.1", "percent-encode"),
        ("redis://me:123?secret@127.0.0.1", "percent-encode"),
        ("redis://:secret@127.0.0.1/first", "database number"),
        ("redis://:secret@127.0.0.1?colour=red", "options"),
        ("redis://:secret@127.0.0.1?db=first", "options"),
        ("redis+sentinel://:secret@127.0.0.1:1", "host:port/service/db"),
        ("redis+sentinel://:secret@127.0.0.1:1,/main", "host:port/service/db"),
        ("redis+sentinel://:secret@127.0.0.1:99999/main", "host:port/service/db"),
        ("redis+sentinel://me:123/secret@127.0.0.1/main", "percent-encode"),
        ("redis+sentinel://:[secret@127.0.0.1/main", "percent-encode"),
        ("redis+sentinel://:secret@127.0.0.1/main/first", "follow the service"),
        ("redis+sentinel://127.0.0.1/main?sentinel_password=secret&colour=red", "options"),
        ("redis+sentinel://:secret@127.0.0.1/main?ssl=true", "options"),
    ],
)
def test_a_bad_url_is_refused_by_its_cause(url, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        open_store(url, membership())
    assert "secret" not in str(raised.value)
    assert raised.value.__context__ is None or raised.value.__suppress_context__


@pytest.mark.parametrize(
    ("hosts", "addresses"),
    [
        ("127.0.0.1", [("127.0.0.1", 26379)]),
        ("[::1]:1,[::1]:2", [("::1", 1), ("::1", 2)]),
        ("127.0.0.1:1, localhost:2", [("127.0.0.1", 1), ("localhost", 2)]),
    ],
)
def test_each_sentinel_is_read_from_the_url(hosts, addresses):
    store = open_store(f"redis+sentinel://{hosts}/main", membership())
    options = [each.connection_kwargs for each in store._to_sentinels]
    assert [(each["host"], each["port"]) for each in options] == addresses


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "asgi_admission.stores.redis", raising=False)
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(ValueError, match=r"asgi-admission\[redis\]"):
        open_store("redis://127.0.0.1", membership())


def test_opening_holds_nothing_that_a_fork_could_copy(members):
    threads, descriptors = set(threading.enumerate()), psutil.Process().num_fds()
    store = members.open()
    assert set(threading.enumerate()) <= threads
    assert psutil.Process().num_fds() <= descriptors
    store.join([])
    assert store.census().permits == 0
