import os

import pytest

from tests.processes import eventually

from .launch import RealEngine


@pytest.fixture(scope="module")
def running_engine(tmp_path_factory):
    """With no admission setting but the log's path, and a KV cache that long prompts can fill."""
    name, processes = os.environ["ENGINE"], int(os.environ["ENGINE_PROCESSES"])
    folder = tmp_path_factory.mktemp(name)
    with RealEngine(name, folder, processes=processes, cache_tokens=1280) as engine:
        eventually(lambda: len(engine.lines("started")) == processes, 300)
        yield engine


@pytest.fixture
def engine(running_engine):
    eventually(lambda: running_engine.gauges() == (0, 0), 60)
    yield running_engine
    assert running_engine.lines("warning") == []
