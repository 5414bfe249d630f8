import pytest

from asgi_admission.gpu.neighbours import Neighbours, eviction, load_consumers
from asgi_admission.telemetry.log import Log
from asgi_admission.telemetry.sinks import Logger

from .stand_ins import Street


class Events:
    def __init__(self, lines):
        self._lines = lines
        self.log = Log(Logger())

    def all(self, event="evicted"):
        return self._lines.all(event)

    def results(self):
        return [(line["consumer"], line["result"]) for line in self.all()]


@pytest.fixture
def street(tmp_path, monkeypatch):
    monkeypatch.setattr(eviction, "PROBE_SECONDS", 20)  # a loaded machine is not a hung consumer
    with Street(tmp_path, monkeypatch) as street:
        yield street


@pytest.fixture
def events(log):
    return Events(log)


@pytest.fixture
def watch(street, events):
    """Makes the Neighbours of the street as it is now, and refreshes them once."""

    def watch(sample=street.sample, closed=None):
        neighbours = Neighbours(load_consumers(street.write()), sample, events.log, closed)
        neighbours.refresh()
        return neighbours

    return watch
