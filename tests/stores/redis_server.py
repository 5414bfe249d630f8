"""A redis-server of the test's own, on loopback. `TEST_REDIS_SERVER` names another binary."""

import os
import signal
import socket
import subprocess

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.processes import eventually, free_port
from tests.programs import needs_program

PASSWORD = "open-sesame"


def find_binary():
    return needs_program(os.environ.get("TEST_REDIS_SERVER", "redis-server"))


class RedisServer:
    def __init__(self, folder, tls=False, arguments=()):
        self.port = free_port()
        self._folder = folder
        self._command = [find_binary(), "--bind", "127.0.0.1", "--save", "", "--dir", folder]
        self._command += ["--requirepass", PASSWORD, *arguments]
        self._command += self._tls_arguments() if tls else ["--port", self.port]
        self._options = f"?ssl_ca_certs={folder}/certificate" if tls else ""
        self._scheme = "rediss" if tls else "redis"
        self.url = self.url_through(self.port)
        self.client = redis.Redis.from_url(self.url, retry=Retry(NoBackoff(), 0), protocol=2)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()

    def url_through(self, port):
        return f"{self._scheme}://:{PASSWORD}@127.0.0.1:{port}/0{self._options}"

    def start(self):
        self.process = subprocess.Popen(list(map(str, self._command)), stdout=subprocess.DEVNULL)
        eventually(self._accepts)

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.client.connection_pool.disconnect()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def revive(self):
        """Whatever a test has done to it."""
        if self.process.poll() is None:
            self.thaw()
        else:
            self.start()

    def _accepts(self):
        assert self.process.poll() is None, "redis-server did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def _tls_arguments(self):
        key, certificate = f"{self._folder}/key", f"{self._folder}/certificate"
        request = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "
            "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        )
        command = [*request.split(), "-keyout", key, "-out", certificate]
        subprocess.run(command, check=True, capture_output=True)
        return [
            *("--port", 0, "--tls-port", self.port, "--tls-auth-clients", "no"),
            *("--tls-cert-file", certificate, "--tls-key-file", key),
        ]


SENTINEL_PASSWORD = "who-goes-there"


class SentinelServer(RedisServer):
    """It watches `primary` as the service `main`, and decides alone."""

    def __init__(self, folder, primary):
        super().__init__(folder)
        configuration = folder / f"sentinel-{self.port}.conf"
        configuration.write_text(
            f"bind 127.0.0.1\nport {self.port}\nrequirepass {SENTINEL_PASSWORD}\n"
            f"sentinel monitor main 127.0.0.1 {primary.port} 1\n"
            f"sentinel auth-pass main {PASSWORD}\n"
            "sentinel down-after-milliseconds main 500\nsentinel failover-timeout main 2000\n"
        )
        self._command = [find_binary(), configuration, "--sentinel", "--dir", folder]
        self.client = redis.Redis("127.0.0.1", self.port, password=SENTINEL_PASSWORD, protocol=2)
