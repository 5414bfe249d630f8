import pytest

from asgi_admission import Settings


@pytest.fixture
def file(tmp_path):
    return tmp_path / "admission.toml"


@pytest.fixture
def from_file(file):
    def load(text, **keywords):
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return Settings(config=file, **keywords)

    return load
