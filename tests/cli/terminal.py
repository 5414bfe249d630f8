"""The command in a process of its own, on a pseudo-terminal."""

import os
import pty
import select
import subprocess
import sys
import termios

from tests.processes import ROOT


class Terminal:
    def __init__(self, *arguments, **streams):
        self._ours, self._theirs = pty.openpty()
        self._unread = b""
        self.process = subprocess.Popen(
            [sys.executable, "-m", "asgi_admission", *arguments],
            **(dict.fromkeys(("stdin", "stdout", "stderr"), self._theirs) | streams),
            env={**os.environ, "TERM": "xterm", "LINES": "24"},
            cwd=ROOT,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.communicate()
        os.close(self._ours)
        os.close(self._theirs)

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self._theirs)[3] & termios.ECHO)

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def read_until(self, marker):
        """What was written since the last marker."""
        while marker.encode() not in self._unread:
            assert select.select([self._ours], [], [], 30)[0], self._unread[-2000:]
            self._unread += os.read(self._ours, 65536)
        before, _, self._unread = self._unread.partition(marker.encode())
        return before.decode(errors="replace")
