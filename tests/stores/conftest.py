import contextlib
import os

import pytest

from .members import Members
from .redis_server import RedisServer
from .workers import Worker


@pytest.fixture(scope="session")
def running_redis(tmp_path_factory):
    tls = bool(os.environ.get("TEST_REDIS_TLS"))
    with RedisServer(tmp_path_factory.mktemp("redis"), tls) as server:
        yield server


@pytest.fixture
def redis_server(running_redis):
    running_redis.client.flushall()
    yield running_redis
    running_redis.revive()


@pytest.fixture
def in_files(tmp_path):
    with Members((tmp_path / "shared store").as_uri()) as members:
        yield members


@pytest.fixture
def in_redis(redis_server):
    with Members(redis_server.url) as members:
        yield members


@pytest.fixture(params=["in_files", "in_redis"])
def members(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["file", "redis"])
def store_url(request, tmp_path):
    if request.param == "file":
        return (tmp_path / "store").as_uri()
    return request.getfixturevalue("redis_server").url


@pytest.fixture(scope="package")
def running_workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    with contextlib.ExitStack() as stack:
        workers = [Worker(folder) for _ in range(3)]
        for worker in workers:
            stack.callback(worker.stop)
        yield [stack.enter_context(worker) for worker in workers]


@pytest.fixture
def workers(running_workers):
    """Three processes, each on its own port and with no gate yet. Name it after the store."""
    known = [len(worker.output) for worker in running_workers]
    yield running_workers
    for worker, length in zip(running_workers, known, strict=True):
        worker.close_gate()
        assert "Traceback" not in worker.output[length:]
