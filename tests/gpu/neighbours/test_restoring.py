import types

import pytest

from asgi_admission.gpu.neighbours import eviction

from .stand_ins import MIB

START = "--no-ask-password start --no-block -- whisper.service"


@pytest.fixture
def stopped(street, watch, monkeypatch):
    """Evicts whisper, and gives a function that lets time pass and lists the starts so far."""

    def stopped(restore_after="10m", stop="obey"):
        clock = types.SimpleNamespace(now=1000.0)
        clock.monotonic = lambda: clock.now
        monkeypatch.setattr(eviction, "time", clock)
        street.add("whisper", "systemd", {"restore_after": restore_after}, holds=MIB)
        street.systemctl.on("stop", "whisper.service", stop)
        neighbours = watch()
        neighbours.evict_for(lambda: MIB)
        assert len(street.systemctl.calls("stop")) == 1

        def starts_after(seconds):
            clock.now += seconds
            neighbours.refresh()
            neighbours.restore_due()
            return street.systemctl.calls("start")

        return neighbours, starts_after

    return stopped


def test_a_unit_is_started_once_the_memory_has_not_been_needed_that_long(stopped):
    neighbours, starts_after = stopped()
    assert starts_after(599) == []
    neighbours.memory_was_needed()
    assert starts_after(599) == []
    assert starts_after(1) == [START]
    assert starts_after(600) == [START]


@pytest.mark.parametrize("how", [{"restore_after": None}, {"stop": "error"}])
def test_only_a_unit_that_we_stopped_and_that_asks_for_it_is_started(stopped, how):
    _, starts_after = stopped(**how)
    assert starts_after(10_000) == []


def test_a_unit_that_someone_else_started_and_stopped_stays_stopped(street, stopped):
    _, starts_after = stopped()
    theirs = street.start()
    street.systemctl.register("whisper.service", theirs.pid)
    starts_after(1)
    theirs.stop()
    street.systemctl.register("whisper.service", 0)
    assert starts_after(10_000) == []


def test_a_start_that_fails_warns_and_is_tried_again_later(street, stopped, events):
    _, starts_after = stopped()
    street.systemctl.on("start", "whisper.service", "error")
    assert starts_after(600) == starts_after(2) == [START]
    assert starts_after(eviction.COOL_DOWN_SECONDS) == [START, START]
    (warning,) = events.all("warning")
    assert warning["code"] == "restore_failed"
    assert "whisper was not started again" in warning["message"]


def test_nothing_is_started_while_the_server_only_observes(stopped):
    neighbours, starts_after = stopped()
    neighbours.is_observing = lambda: True
    assert starts_after(10_000) == []
    neighbours.is_observing = lambda: False
    assert starts_after(1) == [START]
