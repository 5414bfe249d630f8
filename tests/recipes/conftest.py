import pytest

from .page import installed


@pytest.fixture(scope="session")
def frameworks():
    return installed("frameworks")
