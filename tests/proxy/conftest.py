import pytest

from .wire import FakeUpstream, proxy_to


@pytest.fixture
async def upstream(log):
    async with FakeUpstream() as upstream:
        yield upstream


@pytest.fixture
async def proxy(upstream):
    async with proxy_to(upstream.url) as proxy:
        yield proxy
