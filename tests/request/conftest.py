import pytest

from benchmarks.playback import VirtualLoop


def virtual_loop():
    loop = VirtualLoop()
    loop._skipping.now = 1000.0  # no real clock reads 0
    return loop


@pytest.fixture
def anyio_backend(request):
    """A module that sets VIRTUAL_TIME waits for no timer."""
    is_virtual = getattr(request.module, "VIRTUAL_TIME", False)
    return ("asyncio", {"loop_factory": virtual_loop}) if is_virtual else "asyncio"
