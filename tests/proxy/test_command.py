import signal
import socket
import sys

import httpx
import psutil
import pytest

from asgi_admission.cli import main
from tests.processes import ServerProcess, free_port


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("me:secret@127.0.0.1:8080", "must begin with http"),
        ("127.0.0.1:8080", "must begin with http"),
        ("", "must begin with http"),
        ("ftp://me:secret@127.0.0.1", "must begin with http"),
        ("http://", "host or port"),
        ("http://me:secret@", "host or port"),
        ("http://me:secret@127.0.0.1:99999", "host or port"),
        ("http://me:secret@127.0.0.1:0", "host or port"),
        ("http://me:secret/x@127.0.0.1", "host or port"),
        ("http://[::1", "host or port"),
        ("http://a b", "host or port"),
        ("http://a..b", "host or port"),
        ("http://me:1/secret@127.0.0.1", "Percent-encode"),
        ("http://127.0.0.1?key=secret", "no ?"),
        ("http://me:secret@localhost:8000", "own address"),
    ],
)
def test_a_bad_url_is_named_without_its_password(capsys, url, cause):
    assert main(["proxy", url]) == 2
    said = capsys.readouterr().err
    assert cause in said
    assert "secret" not in said


def test_a_port_that_cannot_be_had(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for port in (taken.getsockname()[1], 70000):
            assert main(["proxy", f"http://127.0.0.1:{free_port()}", "--port", str(port)]) == 2
            assert f"cannot listen on 127.0.0.1, port {port}" in capsys.readouterr().err


def test_a_bad_setting(capsys, monkeypatch):
    monkeypatch.setenv("ADMISSION_MAX_CONCURRENT", "many")
    assert main(["proxy", f"http://127.0.0.1:{free_port()}", "--port", "0"]) == 2
    assert "ADMISSION_MAX_CONCURRENT" in capsys.readouterr().err


class Command(ServerProcess):
    health_path = "/admission/live"


def test_it_starts_on_loopback_before_its_upstream_and_ends_on_sigterm(tmp_path):
    url = f"http://me:secret@127.0.0.1:{free_port()}"
    command = ["sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh", sys.executable]
    command += ["-m", "asgi_admission", "proxy", url, "--port", "{port}"]
    with Command(command, tmp_path) as proxy:
        process = psutil.Process(proxy.process.pid)
        listening = [each.laddr for each in process.net_connections() if each.status == "LISTEN"]
        assert listening == [("127.0.0.1", proxy.port)]
        if sys.platform == "linux":
            assert process.rlimit(psutil.RLIMIT_NOFILE)[0] > 256
        assert httpx.post(f"{proxy.url}/completion", trust_env=False).status_code == 502
        proxy.process.terminate()
        assert proxy.process.wait(20) in (0, -signal.SIGTERM)
    assert [line["reason"] for line in proxy.lines()] == ["upstream_unavailable"]
    assert (
        proxy.output
        == f"asgi-admission: forwarding {proxy.url} to {url.replace('me:secret@', '')}\n"
    )
