import pytest
import redis

from asgi_admission.stores.base import Change, ClassLimits, Forgotten, PoolLimits, digest
from asgi_admission.stores.redis import PREFIX
from tests.processes import eventually

from .members import Members, Wakes, ask, entry, release, take
from .proxy import Proxy


def calls_of(server, command):
    return server.client.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)


def test_a_permit_that_is_not_renewed_expires_while_others_are(in_redis):
    silent = in_redis.join(ttl=0.2, permits=2, tokens=10, tenant_permits=2)
    lively = in_redis.join(permits=2, tokens=10, tenant_permits=2)
    take(lively, tokens=3)
    lost, wanted = take(silent, tokens=7), entry(tokens=7)
    eventually(lambda: ask(lively, wanted) == ["granted"])
    with pytest.raises(Forgotten):
        silent.beat([lost], b"", None)
    assert (lively.census().tokens, lively.beat([], b"", None)) == (10, [])


def test_all_permits_of_an_entry_are_renewed_and_expire_together(in_redis):
    limits = {"permits": 9, "classes": {"default": ClassLimits(cap=5)}}
    store, other = in_redis.join(ttl=0.7, **limits), in_redis.join(**limits)
    kept, _ = take(store, permits=3), take(store, permits=2)
    eventually(lambda: store.beat([kept], b"", None) and store.census().permits == 3)
    store.beat([kept], b"", None)
    assert ask(other, entry(permits=2), entry()) == ["granted", "class"]


def test_a_beat_renews_only_what_it_names(in_redis):
    store = in_redis.join(ttl=0.7, permits=2)
    kept, dropped = take(store), take(store)
    eventually(lambda: store.beat([kept], b"", None) or store.census().permits == 1)
    store.beat([kept], b"", None)
    with pytest.raises(Forgotten):
        store.beat([kept, dropped], b"", None)
    assert store.census().permits == 1


def test_every_key_is_prefixed_and_expires(in_redis, redis_server):
    a, b = in_redis.join(tenant_permits=1), in_redis.join(tenant_permits=1)
    a.beat([take(a, permits=2)], b"note", b"report")
    assert ask(b, entry(), entry("other")) == ["tenant", "permit"]
    paused = PoolLimits(classes={"paused": ClassLimits(cap=0)})
    assert ask(a, entry("third", request_class="paused"), limits=paused) == ["class"]
    for key in redis_server.client.scan_iter():
        assert key.decode().startswith(PREFIX)
        assert redis_server.client.pttl(key) != -1
    a.close()
    b.close()
    assert redis_server.client.keys() == []


def test_a_short_ttl_does_not_shorten_a_shared_key(in_redis, redis_server):
    in_redis.join(entry(), ttl=600)
    in_redis.join(entry(), ttl=1)
    assert redis_server.client.ttl(f"{PREFIX}pool:{digest('pool')}:leases") > 500


def test_a_settle_is_one_round_trip(redis_server):
    with Proxy(redis_server.port) as proxy, Members(redis_server.url_through(proxy.port)) as near:
        store = near.join(tokens=10, tenant_permits=1)
        first = take(store)
        proxy.requests.clear()
        assert ask(store, entry(), entry("other"), release=[first]) == ["granted", "permit"]
        assert len(proxy.requests) == 1


def test_a_charge_is_one_round_trip_and_its_key_expires_when_full(redis_server):
    with Proxy(redis_server.port) as proxy, Members(redis_server.url_through(proxy.port)) as near:
        store = near.open()
        store.charge("x", 0, 100)
        assert redis_server.client.keys() == []
        proxy.requests.clear()
        store.charge("x", 1000, 100)
        assert len(proxy.requests) == 1
    assert 540 < redis_server.client.ttl(f"{PREFIX}tenant:{digest('x')}:quota") <= 600


def test_the_work_of_a_settle_does_not_grow_with_permits_or_tenants(in_redis, redis_server):
    store = in_redis.join(permits=10_000, tenant_permits=1)

    def commands_for_a_permit():
        redis_server.client.config_resetstat()
        release(store, take(store))
        return redis_server.client.info("stats")["total_commands_processed"]

    few = commands_for_a_permit()
    store.join([entry(str(number)) for number in range(500)])
    assert commands_for_a_permit() <= few
    assert calls_of(redis_server, "hvals") == 0


def test_flushed_scripts_are_sent_again(in_redis, redis_server):
    store = in_redis.join()
    redis_server.client.script_flush()
    assert ask(store, entry(), entry()) == ["granted", "permit"]


def test_a_frozen_server_is_a_timeout_whatever_the_url_says(redis_server):
    separator = "&" if "?" in redis_server.url else "?"
    with Members(f"{redis_server.url}{separator}socket_timeout=600&retry_on_timeout=1") as patient:
        store = patient.join(timeout=0.2)
        redis_server.freeze()
        with pytest.raises(redis.TimeoutError):
            take(store)
        redis_server.thaw()


def test_a_call_from_before_the_last_join_changes_nothing(in_redis):
    store = in_redis.join()
    store.join([entry()])
    store._epoch -= 1
    with pytest.raises(Forgotten):
        store.settle(Change(register=[entry()]))
    assert store.census().permits == 1


def test_after_a_restart_all_are_forgotten_and_waking_resumes(in_redis, redis_server):
    a, b = in_redis.join(), in_redis.join()
    wakes, first = Wakes(b), take(a)
    redis_server.stop()
    with pytest.raises(redis.ConnectionError):
        a.settle(Change())
    redis_server.start()
    wakes.expect()
    with pytest.raises(Forgotten):
        a.settle(Change())
    a.join([first])
    b.join([])
    assert ask(b, entry()) == ["permit"]
    release(a, first)
    wakes.expect()


def test_only_another_process_with_a_place_in_the_line_is_told(in_redis, redis_server):
    a, b, stranger = in_redis.join(), in_redis.join(), in_redis.join(entry(), pool="other")
    redis_server.client.config_resetstat()
    assert ask(stranger, entry()) == ["permit"]
    first, second = take(a), entry()
    assert ask(a, second) == ["permit"]
    assert ask(a, second, release=[first]) == ["granted"]
    assert ask(b, entry()) == ["permit"]
    assert calls_of(redis_server, "publish") == 0
    release(a, second)
    assert calls_of(redis_server, "publish") == 1
