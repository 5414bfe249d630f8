"""`asgi-admission run COMMAND…`: starts a program with the middleware around what uvicorn serves.

This process becomes the program, so its arguments, signals and exit status need no passing on.
`run_site/sitecustomize.py` then hooks uvicorn in each Python below it, and `run_app.py` wraps the
app. A program can slip past all that, so a watcher beside it speaks up if it does.
"""

import contextlib
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

from ..startup.checks import Configuration, Hooks
from ..telemetry.log import tell_operator
from .errors import CommandError

_USAGE = """usage: asgi-admission run COMMAND [ARGUMENT ...]

Starts a Python program that serves through uvicorn, with the middleware around its app.
The settings are the ADMISSION_* variables, and all arguments are the program's own."""
_SITE = Path(__file__).with_name("run_site")
_NOTES_VARIABLE = "ASGI_ADMISSION_RUN"  # a folder, in which the hook leaves the watcher notes
# Seconds that a port may be open with nothing gated. Gunicorn opens it before the model loads.
_PATIENCE = 1
_PATIENCE_WITH_UVICORN = 120


def launch(command: list[str]) -> int:
    if command[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    if command[:1] == ["--"]:
        command = command[1:]
    if not command or not command[0] or command[0].startswith("-"):
        raise CommandError("run needs a command first, as in: asgi-admission run uvicorn app:app")
    # A bad setting should not have to wait for a model to load, which importing CLASSIFY may do.
    Configuration({}, Hooks(classify=lambda *_: None))

    path = os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, _NOTES_VARIABLE: _start_watcher()}
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        as_in_a_shell = 127 if isinstance(error, FileNotFoundError) else 126
        raise CommandError(f"cannot run {command[0]}: {error.strerror}", as_in_a_shell) from None


def _start_watcher() -> str:
    """Returns the folder for its notes. It is forked twice, so as to be no child of the program,
    which may wait for all of its own."""
    try:
        notes = tempfile.mkdtemp(prefix="asgi-admission-")
    except OSError as error:
        raise CommandError(f"run needs a folder to write in; set TMPDIR. {error}") from None
    program = os.getpid()
    if child := os.fork():
        with contextlib.suppress(ChildProcessError):  # where SIGCHLD is ignored
            os.waitpid(child, 0)
        return notes
    try:
        os.setsid()  # Ctrl-C is for the program
        if not os.fork():
            os.closerange(0, 2)
            _watch(program, Path(notes))
    finally:
        os._exit(0)


def _watch(pid: int, notes: Path) -> None:
    """Until an app is gated or the program ends."""
    import psutil

    def open_ports() -> set[int]:
        ports = set()
        for process in (program, *program.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                sockets = getattr(process, "net_connections", None) or process.connections
                ports |= {s.laddr.port for s in sockets("tcp") if s.status == psutil.CONN_LISTEN}
        return ports

    has_warned, open_since, next_look = False, None, 0.0
    try:
        program = psutil.Process(pid)
        while not (notes / "gated").exists():
            if not program.is_running() or program.status() == psutil.STATUS_ZOMBIE:
                return
            now = time.monotonic()
            if not has_warned and now >= next_look:
                ports, next_look = open_ports(), now + _PATIENCE / 2
                open_since = (open_since or now) if ports else None
                patience = _PATIENCE_WITH_UVICORN if (notes / "uvicorn").exists() else _PATIENCE
                if has_warned := open_since is not None and now - open_since >= patience:
                    _warn(ports)
            time.sleep(0.05)
        if has_warned:
            tell_operator("the program has now started uvicorn, and its app is gated.")
    finally:
        shutil.rmtree(notes, ignore_errors=True)


def _warn(ports: set[int]) -> None:
    tell_operator(
        f"WARNING: NOT GATED. The program listens on port {', '.join(map(str, sorted(ports)))}, "
        "but has served nothing through uvicorn, so `run` limits no request. It needs uvicorn, and "
        "a Python that reads PYTHONPATH (no -I, -E or -S). On another ASGI server, serve "
        "AdmissionMiddleware(app) instead."
    )
