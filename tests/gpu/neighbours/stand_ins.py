"""Neighbours to test against: real processes on loopback that only pretend to hold memory.

with Street(tmp_path, monkeypatch) as street:
    voice = street.add("voice", "http", holds=1996 * MIB)
    street.write()       # the path of a consumers file that lists them all
    street.processes()   # bytes by PID, as a driver would give them now
    street.sample()      # the same as a whole Sample, with `street.free` while none holds any
"""

import atexit
import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from asgi_admission.gate.memory import Reading
from asgi_admission.gpu.sample import Card, Sample
from tests.processes import eventually

MIB = 2**20

# Only what is asked of systemctl here. Stopping ends the process that the test registered.
SYSTEMCTL = """#!/bin/sh
echo "$*" >> "${0%/*}/calls"
for word; do
    case $word in show|stop|start) verb=$word ;; esac
done
unit="${0%/*}/$word"
if [ ! -e "$unit.pid" ]; then
    printf 'LoadState=not-found\\nActiveState=inactive\\nMainPID=0\\n'
    exit
fi
read -r pid < "$unit.pid"
manner=obey
[ -e "$unit.$verb" ] && read -r manner < "$unit.$verb"
case $manner,$verb in
    error,*) echo "Failed to $verb $word: Access denied" >&2; exit 4 ;;
    hang,*) exec sleep 30 ;;
    obey,stop) [ "$pid" = 0 ] || kill -s KILL -- "-$pid"; echo 0 > "$unit.pid" ;;
    obey,show)
        [ "$pid" = 0 ] && state=inactive || state=active
        printf 'LoadState=loaded\\nActiveState=%s\\nMainPID=%s\\n' $state "$pid"
        echo "ControlGroup=/stand-in.slice/$word" ;;
esac
"""


def vllm_metrics(running=(0,), waiting=(0,), tokens=0):
    """A figure for each engine."""
    series = {"num_requests_running": running, "num_requests_waiting": waiting}
    series["prompt_tokens_total"] = (tokens,)
    lines = []
    for name, values in series.items():
        lines.append(f"# TYPE vllm:{name} {'counter' if name.endswith('total') else 'gauge'}")
        lines += (
            f'vllm:{name}{{engine="{engine}",model_name="a }} b"}} {value:.1f}'
            for engine, value in enumerate(values)
        )
    return "\n".join(lines) + "\n"


@functools.cache
def _parent_of_all():
    command = [sys.executable, "-S", Path(__file__).with_name("stand_in_server.py")]
    parent = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(parent.communicate)
    return parent


class StandIn:
    """With `family="child"` a grandchild holds its memory, and with "forked" a worker that shares
    its socket. `set()` changes how it behaves:

    holds, keeps   its bytes now, and after unloading
    delay          seconds from its answer to the unloading
    busy           what /busy answers; a string is sent as it is
    queue          overrides in ComfyUI's /queue
    metrics        vLLM's /metrics
    asleep         what vLLM's /is_sleeping says; None is a 404
    on_unload      obey, ignore, error, hang, drip, redirect, obey_and_hang, exit
    on_get         obey, error, hang, drip, redirect, nonsense
    """

    def __init__(self, folder, family="plain", **state):
        self._folder = Path(folder)
        self._folder.mkdir(parents=True)
        (self._folder / "requests").touch()
        usual = {"holds": 0, "keeps": 0, "delay": 0, "busy": False, "queue": {}, "expires_at": ""}
        usual |= {"metrics": vllm_metrics(), "asleep": False}
        self._write(usual | {"on_unload": "obey", "on_get": "obey"} | state)
        parent = _parent_of_all()
        print(family, folder, file=parent.stdin, flush=True)
        self.pid, self.port, self.holder_pid = map(int, parent.stdout.readline().split())
        self._process = psutil.Process(self.pid)
        self.url = f"http://127.0.0.1:{self.port}"

    @property
    def running(self):
        return self._process.is_running()

    @property
    def holds(self):
        return self._state()["holds"] if self.running else 0

    def set(self, **changes):
        self._write(self._state() | changes)

    def requests(self, method="POST"):
        """Each as (path, body, authorization)."""
        noted = map(json.loads, (self._folder / "requests").read_text().split("\n")[:-1])
        return [tuple(rest) for used, *rest in noted if used == method]

    def sleep_headers(self):
        return json.loads((self._folder / "sleep_headers").read_text())

    def stop(self):
        if self.running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)  # the group that we started
        eventually(lambda: not self.running)

    def _state(self):
        return json.loads((self._folder / "state.json").read_text())

    def _write(self, state):
        (self._folder / "given.json").write_text(json.dumps(state))
        (self._folder / "given.json").replace(self._folder / "state.json")


class Systemctl:
    """Comes first on PATH, so that no real service is touched."""

    def __init__(self, folder, monkeypatch):
        self._folder = Path(folder)
        self._folder.mkdir()
        (self._folder / "calls").touch()
        (self._folder / "systemctl").write_text(SYSTEMCTL)
        (self._folder / "systemctl").chmod(0o755)
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)

    def register(self, unit, pid):
        """A `pid` of 0 is a unit that is not running."""
        (self._folder / f"{unit}.pid").write_text(f"{pid}\n")

    def on(self, verb, unit, manner):
        """obey, ignore, error or hang."""
        (self._folder / f"{unit}.{verb}").write_text(f"{manner}\n")

    def calls(self, verb):
        calls = (self._folder / "calls").read_text().splitlines()
        return [call for call in calls if verb in call.split()]


class Street:
    """Stand-ins on one imaginary card, and the file that lists them."""

    def __init__(self, folder, monkeypatch, total=24_000 * MIB):
        self.folder = Path(folder)
        self.systemctl = Systemctl(self.folder / "bin", monkeypatch)
        self.total = total
        self.free = total  # while no stand-in holds anything
        self.others = {}  # bytes by PID, of processes that are not stand-ins
        self.entries = {}
        self._stand_ins = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for stand_in in self._stand_ins:
            stand_in.stop()

    def start(self, **state):
        """One that the file does not list. As a descendant of this process, it counts as ours."""
        self._stand_ins.append(StandIn(self.folder / f"stand-in-{len(self._stand_ins)}", **state))
        return self._stand_ins[-1]

    def add(self, name, kind="http", keys=(), **state):
        """`keys` are added to its entry in the file. Only `http` has `busy` without them."""
        stand_in = self.start(**state)
        entry = {"kind": kind, "url": stand_in.url}
        if kind == "http":
            entry |= {"unload": "/unload", "busy": "/busy"}
        if kind == "systemd":
            entry["unit"] = f"{name}.service"
            self.systemctl.register(entry["unit"], stand_in.pid)
        self.entries[name] = entry | dict(keys)
        return stand_in

    def write(self):
        lines = []
        for name, entry in self.entries.items():
            lines.append(f"[consumers.{name}]")
            lines += (f"{k} = {json.dumps(v)}" for k, v in entry.items() if v is not None)
        path = self.folder / "consumers.toml"
        path.write_text("\n".join(lines))
        return path

    def processes(self):
        return {s.holder_pid: held for s in self._stand_ins if (held := s.holds)}

    def sample(self):
        processes = self.processes()
        free = self.free - sum(processes.values())
        reading = Reading(self.total, free, own=self.others.get(os.getpid()) or 0)
        card = Card("GPU-0", "Stand-in", self.total, free)
        return Sample(reading, (card,), processes=processes | self.others)


def resident(neighbours):
    consumers = neighbours.describe()["consumers"]
    return {name: seen["resident_bytes"] for name, seen in consumers.items()}
