import os

import pytest

from .members import Members
from .redis_server import RedisServer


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
