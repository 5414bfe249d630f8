import pytest

from .logs import Reporter


@pytest.fixture(autouse=True)
def plain_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "LINES"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def report(tmp_path, capfd):
    return Reporter(tmp_path, capfd)
