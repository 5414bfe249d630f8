"""Every Python that `asgi-admission run` starts imports this, from PYTHONPATH.

That includes the program's helpers, which may be older Pythons without our package. So it imports
nothing until uvicorn is imported, and nothing of ours until uvicorn loads an app.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any


class _UvicornFinder:
    """Lets the other finders find `uvicorn.config`, and hooks it once it has run."""

    is_finding = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "uvicorn.config" or self.is_finding:
            return None
        import importlib.util

        self.is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_finding = False
        if spec is not None:
            spec.loader = _HookingLoader(spec.loader)
        return spec  # type: ignore[no-any-return]


class _HookingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        self._loader.exec_module(module)
        _hook(module.Config)


def _hook(config_class: Any) -> None:
    """Each way to start uvicorn ends in `Config.load`, in the process that serves."""
    load = config_class.load

    def load_and_gate(config: Any) -> None:
        load(config)
        try:
            from asgi_admission.cli.run_app import gate
        except (ImportError, SyntaxError) as error:
            sys.stderr.write(
                f"asgi-admission: WARNING: NOT GATED. {sys.executable} serves through uvicorn, but "
                f"cannot import this package ({error}). Install asgi-admission there.\n"
            )
        else:
            gate(config)
            _tell_watcher("gated")

    config_class.load = load_and_gate
    _tell_watcher("uvicorn")


def _tell_watcher(note: str) -> None:
    import contextlib

    with contextlib.suppress(KeyError, OSError):  # it leaves at the first app that is gated
        os.mkdir(os.path.join(os.environ["ASGI_ADMISSION_RUN"], note))


def _run_the_one_that_we_hide() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    if "uvicorn.config" in sys.modules:  # by a .pth file
        _hook(sys.modules["uvicorn.config"].Config)
    else:
        sys.meta_path.insert(0, _UvicornFinder())
    _run_the_one_that_we_hide()
