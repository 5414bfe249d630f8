import tempfile

import pytest

from asgi_admission.engines import link


@pytest.fixture(autouse=True)
def one_quick_server(monkeypatch, tmp_path):
    """The doubles of one test are the API processes of one server."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(link, "LOOK_EVERY", 0.001)
