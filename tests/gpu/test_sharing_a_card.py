"""Neighbours and leases through the whole middleware."""

import asyncio
import contextlib
import os
import threading

import pytest

from asgi_admission import AdmissionMiddleware, MemoryReading
from asgi_admission.gpu.neighbours import eviction
from tests.harness import Call, HeldApp, client_of, until

from .fake_card import GIB, MIB
from .fake_torch import use_fake_torch
from .neighbours.stand_ins import Street

pytestmark = pytest.mark.anyio
TOKEN = {"authorization": "Bearer token"}
UNLISTED = os.getppid()


@pytest.fixture
def street(card, tmp_path, monkeypatch):
    """A card of 24,000 MiB whose driver follows what the stand-ins hold."""
    done = threading.Event()
    monkeypatch.setattr(eviction, "PROBE_SECONDS", 20)  # for a loaded machine
    with Street(tmp_path, monkeypatch) as street:

        def show():
            processes = street.processes() | {UNLISTED: 11_414 * MIB}
            card.set(total=street.total, processes=processes)

        def follow():
            while not done.wait(0.01):
                show()

        street.show, follower = show, threading.Thread(target=follow)
        follower.start()
        yield street
        done.set()
        follower.join()


@contextlib.asynccontextmanager
async def serving(street=None, **settings):
    held = HeldApp()
    held.finish_all()
    if street is not None:
        street.show()
        settings |= {"memory": "nvml", "consumers": street.write()}
    app = AdmissionMiddleware(held, **{"headroom": 0, "admin_token": "token", **settings})
    async with client_of(app) as client:
        client.headers.update(TOKEN)
        yield app, client


async def status(client):
    return (await client.get("/admission/status")).json()


@pytest.mark.parametrize("kind", ["systemd", "http"])
async def test_an_idle_consumer_that_someone_else_started_makes_room(street, log, kind):
    whisper = street.add("whisper", kind, holds=1996 * MIB)
    async with serving(street, request_memory="11000MiB") as (app, client):
        now = await status(client)
        assert now["memory"]["free_bytes"] == 10_590 * MIB
        assert now["consumers"]["whisper"]["resident_bytes"] == 1996 * MIB
        assert now["not_reclaimable_bytes"] == 11_414 * MIB
        assert (await Call(app)).status == 200
        evicted = await log.wait("evicted")
    assert (evicted["bytes_before"], evicted["bytes_after"], whisper.holds) == (1996 * MIB, 0, 0)
    assert log.only()["waited_for"] == "memory"


async def test_nobody_is_evicted_for_a_need_that_would_still_not_fit(street, log):
    whisper = street.add("whisper", "systemd", holds=1996 * MIB)
    async with serving(street, request_memory="13000MiB", queue_timeout="400ms") as (app, client):
        await status(client)  # which waits for the first survey
        assert (await Call(app)).error_code == "insufficient_memory"
    why = log.only("warning", code="insufficient_memory")
    assert (why["request_id"], why["missing_bytes"]) == ("a", 2410 * MIB)
    assert why["consumers"]["whisper"]["resident_bytes"] == 1996 * MIB
    assert "1,996" in why["message"]
    assert (log.all("evicted"), whisper.running) == ([], True)


async def test_a_consumer_that_frees_nothing_gives_way_to_the_next(street, log, monkeypatch):
    monkeypatch.setattr(eviction, "EVICTION_SECONDS", 0.3)
    street.add("deaf", holds=998 * MIB, on_unload="ignore")
    street.add("voice", holds=998 * MIB)
    async with serving(street, request_memory="11000MiB") as (app, _):
        assert (await Call(app)).status == 200
        await log.wait("evicted", consumer="voice")
    assert [line["consumer"] for line in log.all("evicted")] == ["deaf", "voice"]


async def test_the_apps_own_cache_goes_before_any_neighbour(street, log):
    voice, cache = street.add("voice", holds=998 * MIB), street.start(holds=998 * MIB)

    def drop_cache(missing):
        cache.set(holds=0)
        street.show()

    settings = {"request_memory": "11000MiB", "on_memory_pressure": drop_cache}
    async with serving(street, **settings) as (app, _):
        assert (await Call(app)).status == 200
    assert voice.requests() == []


async def test_a_lease_may_evict_but_not_what_can_coexist_with_it(street, log):
    street.add("friend", holds=998 * MIB, keys={"can_coexist_with": ["render"]})
    street.add("voice", holds=998 * MIB)
    async with serving(street) as (_, client):
        asked = {"name": "render", "memory": "11000 MiB", "ttl": "1m", "wait": "20s"}
        assert (await client.post("/admission/leases", json=asked)).status_code == 201
        evicted = await log.wait("evicted")
    assert (evicted["consumer"], evicted["holder"]) == ("voice", "render")


async def test_one_that_could_not_wait_finds_room_at_its_next_try(street, log):
    street.add("voice", holds=998 * MIB)
    async with serving(street, request_memory="11600MiB", max_queue=0) as (app, _):
        assert (await Call(app)).error_code == "insufficient_memory"
        await log.wait("evicted")
        assert (await Call(app)).status == 200


def test_a_bad_consumers_file_stops_the_start_up(tmp_path):
    (tmp_path / "c.toml").write_text('[consumers.voice]\nkind = "http"\nurl = 5\nunload = "/u"')
    with pytest.raises(ValueError, match=r"ADMISSION_CONSUMERS: .*voice.*url"):
        AdmissionMiddleware(HeldApp(), consumers=tmp_path / "c.toml")


def ten_free():
    return MemoryReading(total=24 * GIB, free=10 * GIB)


def lease(client, **changes):
    asked = {"name": "render", "memory": "8GiB", "ttl": "1h", **changes}
    return client.post("/admission/leases", json=asked)


async def test_a_lease_holds_memory_and_no_permit_until_it_is_released(log):
    async with serving(memory_monitor=ten_free, request_memory="4GiB") as (app, client):
        taken = await lease(client)
        url = f"/admission/leases/{taken.json()['id']}"
        call = Call(app)

        async def waits():
            return (now := await status(client))["queued"] and now

        now = await until(waits)
        assert (taken.status_code, now["in_flight"]) == (201, 0)
        assert (now["memory"]["leased_bytes"], now["leases"][0]["name"]) == (8 * GIB, "render")
        assert (await client.put(url, json={"ttl": "2h"})).json()["expires_in_ms"] > 3_600_000
        assert "`ttl` is not usable" in (await client.put(url, json={"ttl": 0})).text
        assert (await client.put(url)).json()["expires_in_ms"] > 3_600_000
        assert (await client.delete(url)).status_code == 204
        assert (await call).status == 200
        assert [(await ask(url)).status_code for ask in (client.put, client.delete)] == [404, 404]
    ended = log.only("lease")
    assert (ended["outcome"], ended["memory_bytes"]) == ("released", 8 * GIB)


async def test_a_lease_that_expires_lets_the_next_one_in(log):
    async with serving(memory_monitor=ten_free) as (_, client):
        first = await lease(client)
        refused = await lease(client)
        assert (refused.status_code, refused.json()["error"]["code"]) == (
            503,
            "insufficient_memory",
        )
        second = asyncio.ensure_future(lease(client, wait=30))
        await client.put(f"/admission/leases/{first.json()['id']}", json={"ttl": "50ms"})
        assert (await second).status_code == 201
    assert [line["outcome"] for line in log.all("lease")] == ["expired", "shutdown"]


async def test_a_waiting_lease_whose_client_leaves_takes_nothing(log):
    async with serving(memory_monitor=ten_free) as (app, client):
        first = await lease(client)
        asked = {"name": "late", "memory": "8GiB", "ttl": 60, "wait": 60}
        late = Call(app, path="/admission/leases", body=asked, headers=TOKEN)
        await until(lambda: app._runtime.controller.gate.has_waiters)
        late.leave()
        await late
        await client.delete(f"/admission/leases/{first.json()['id']}")
        assert (await status(client))["memory"]["leased_bytes"] == 0


@pytest.mark.parametrize(
    ("changes", "code", "named"),
    [
        ({"memory": "lots"}, 400, "`memory`"),
        ({"memory": 0}, 400, "`memory`"),
        ({"memory": True}, 400, "`memory`"),
        ({"ttl": None}, 400, "`ttl` is missing"),
        ({"ttl": "1e30"}, 400, "`ttl`"),
        ({"wait": -1}, 400, "`wait`"),
        ({"name": ["x"]}, 400, "`name`"),
        ({"name": " "}, 400, "`name`"),
        ({"name": 5}, 400, "`name`"),
        ({"tll": 5}, 400, "'tll'"),
        ({"name": "x" * 5000}, 413, "4096"),
        ({"memory": "1TiB"}, 413, "GPU memory"),
    ],
)
async def test_a_bad_lease_is_refused_with_its_cause(log, changes, code, named):
    async with serving(memory_monitor=ten_free) as (_, client):
        reply = await lease(client, **changes)
    assert reply.status_code == code
    assert named in reply.json()["error"]["message"]


async def test_a_lease_needs_memory_to_be_read(log):
    async with serving() as (_, client):
        assert (await lease(client)).status_code == 409


@pytest.mark.parametrize("shared", [False, True])
async def test_a_lease_cannot_have_what_pytorch_has_cached(
    card, log, monkeypatch, tmp_path, shared
):
    card.set(processes={os.getpid(): 22 * GIB})
    use_fake_torch(monkeypatch, {"allocated": 8 * GIB, "reserved": 22 * GIB})
    store = f"file://{tmp_path}/store" if shared else None
    async with serving(memory="nvml", request_memory="14GiB", shared=store) as (app, client):
        assert (await lease(client)).status_code == 503
        assert (await lease(client, memory="2GiB")).status_code == 201
        assert (await Call(app)).status == 200
    why = log.only("warning", code="insufficient_memory")
    assert (why["missing_bytes"], "cached 14,336 MiB" in why["message"]) == (6 * GIB, True)


async def test_a_lease_is_granted_once_the_hook_has_emptied_the_cache(card, log, monkeypatch):
    card.set(processes={os.getpid(): 22 * GIB})
    cuda = use_fake_torch(monkeypatch, {"allocated": 8 * GIB, "reserved": 22 * GIB})
    told = []

    def empty_cache(missing):
        told.append(missing)
        cuda.devices[0]["reserved"] = 8 * GIB
        card.set(processes={os.getpid(): 8 * GIB})

    async with serving(memory="nvml", on_memory_pressure=empty_cache) as (_, client):
        assert (await lease(client, wait=20)).status_code == 201
    assert told == [6 * GIB]
