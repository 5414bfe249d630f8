import json

import pytest

from asgi_admission.gpu.neighbours import Neighbours, load_consumers
from asgi_admission.observe.log import Log

from .stand_ins import Street


class Events:
    """A log, and its sink."""

    def __init__(self):
        self.lines = []
        self.log = Log(self)

    def write(self, line):
        self.lines.append(json.loads(line))

    def close(self):
        pass

    def all(self, event="evicted"):
        self.log.flush()
        return [line for line in self.lines if line["event"] == event]

    def results(self):
        return [(line["consumer"], line["result"]) for line in self.all()]


@pytest.fixture
def street(tmp_path, monkeypatch):
    with Street(tmp_path, monkeypatch) as street:
        yield street


@pytest.fixture
def events():
    return Events()


@pytest.fixture
def watch(street, events):
    """Makes the Neighbours of the street as it is now, and refreshes them once."""

    def watch(sample=street.sample):
        neighbours = Neighbours(load_consumers(street.write()), sample, events.log)
        neighbours.refresh()
        return neighbours

    return watch
