import pytest

from asgi_admission.cli.errors import CommandError
from asgi_admission.cli.proxy.forward import _end_to_end
from asgi_admission.cli.proxy.server import upstream_url


@pytest.mark.parametrize("login", ["u:s3cret%E2%82%AC", "a%3Ab:s3cret"])
def test_a_login_that_cannot_be_sent_is_refused_at_the_start(login):
    with pytest.raises(CommandError, match="login") as raised:
        upstream_url(f"http://{login}@127.0.0.1:1")
    assert "s3cret" not in str(raised.value)


def test_an_empty_login_is_none():
    assert str(upstream_url("http://:@127.0.0.1:1")) == "http://127.0.0.1:1"


def test_a_length_beside_chunks_is_not_passed_on():
    headers = [(b"Content-Length", b"2"), (b"Transfer-Encoding", b"chunked"), (b"x-a", b"b")]
    assert _end_to_end(headers) == [(b"x-a", b"b")]
