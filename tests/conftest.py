import gc
import logging
import os

import pytest
from hypothesis import HealthCheck, settings

from .harness import LogLines

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Containers often set it, and each process that a test starts would compile the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_collection_finish():
    gc.freeze()  # else each full collection walks every library that any test imports


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def no_inherited_settings(monkeypatch):
    for name in list(os.environ):
        if name.upper().startswith("ADMISSION"):
            monkeypatch.delenv(name)


@pytest.fixture
def log(monkeypatch, no_inherited_settings):
    """The lines of every middleware that the test builds."""
    monkeypatch.setenv("ADMISSION_LOG", "logging")
    lines, logger = LogLines(), logging.getLogger("asgi_admission")
    logger.addHandler(lines)
    yield lines
    lines.flush_all()
    logger.removeHandler(lines)
