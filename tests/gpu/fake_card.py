"""The `card` fixture: the real `pynvml` over a stand-in driver whose state a test sets.

Under tests/gpu it is there already. Elsewhere, import `card` from here.
"""

import ctypes
import os
import subprocess
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path

import pynvml
import pytest

from tests.programs import needs_program

GIB = 1 << 30
MIB = 1 << 20
NO_SUCH_PID = 5_000_000  # above Linux's largest, so it passes for a host's PID in a container


@dataclass(frozen=True)
class FakeGpu:
    """Errors are NVML's codes. A process's size may be None."""

    total: int = 24 * GIB
    used: int | None = None  # None is the sum of `processes`
    reserved: int = 0
    processes: dict = field(default_factory=dict)
    graphics: dict = field(default_factory=dict)
    mps: dict = field(default_factory=dict)
    name: str = "Stand-in GPU"
    instances: list | None = None  # a list, even an empty one, turns MIG mode on
    open_error: int = 0
    memory_error: int = 0
    list_error: int = 0


@dataclass(frozen=True)
class _Driver:
    init_error: int = 0
    error: int = 0  # of every call for memory or processes
    delay: float = 0  # seconds, for each call for memory; setting it to 0 lets a waiting call go
    version: int = 3  # 2 has no v3 process calls nor v2 memory call; 1 has no process calls


def gpu_id(index):
    return f"GPU-{index}bcdef12-0000-0000-0000-000000000000"


def mig_id(index, instance):
    return f"MIG-{index}{instance}cdef12-0000-0000-0000-000000000000"


class FakeCard:
    def __init__(self, library, state):
        self._state = state
        self._driver = _Driver()
        self._gpus = [FakeGpu()]
        self._lock = threading.Lock()
        search = filter(None, [str(library.parent), os.environ.get("LD_LIBRARY_PATH")])
        self.environment = {"LD_LIBRARY_PATH": ":".join(search), "FAKE_CARD_STATE": str(state)}
        self.set()

    def set(self, gpus=None, **changes):
        """Changes only what is named: all `gpus`, or fields of the driver or of the first GPU."""
        of_driver = {name: changes.pop(name) or 0 for name in vars(self._driver) if name in changes}
        with self._lock:
            self._driver = replace(self._driver, **of_driver)
            self._gpus = self._gpus if gpus is None else list(gpus)
            if changes:
                self._gpus[0] = replace(self._gpus[0], **changes)
            draft = self._state.with_suffix(".draft")
            draft.write_text("\n".join(self._lines()) + "\n")
            draft.replace(self._state)

    @property
    def is_blocked(self):
        """Whether a call is waiting out the delay."""
        return Path(f"{self._state}.blocked").exists()

    def _lines(self):
        driver, delay_ms = self._driver, round(self._driver.delay * 1000)
        yield f"driver {driver.init_error} {driver.error} {delay_ms} {driver.version}"
        devices = []
        for index, gpu in enumerate(self._gpus):
            parent = len(devices)
            devices.append((-1, gpu_id(index), gpu))
            devices += [(parent, mig_id(index, n), g) for n, g in enumerate(gpu.instances or ())]
        for place, (parent, uuid, gpu) in enumerate(devices):
            is_split = gpu.instances is not None
            memory_error = pynvml.NVML_ERROR_NO_PERMISSION if is_split else gpu.memory_error
            used = sum(filter(None, gpu.processes.values())) if gpu.used is None else gpu.used
            yield (
                f"device {parent} {is_split:d} {gpu.open_error} {memory_error} {gpu.list_error} "
                f"{gpu.total} {gpu.reserved} {used} {uuid} {gpu.name}"
            )
            for kind, sizes in (("C", gpu.processes), ("G", gpu.graphics), ("M", gpu.mps)):
                for pid, size in sizes.items():
                    yield f"process {place} {kind} {pid} {-1 if size is None else size}"


def _library(session_folder):
    library = session_folder / "fake-nvml" / "libnvidia-ml.so.1"
    if not library.exists():
        compiler = needs_program("cc")
        library.parent.mkdir(exist_ok=True)
        source = Path(__file__).with_name("fake_nvml.c")
        subprocess.run([compiler, "-shared", "-fPIC", "-o", library, source], check=True)
    return library


@pytest.fixture
def card(tmp_path_factory, monkeypatch):
    """One empty GPU of 24 GiB."""
    path = _library(tmp_path_factory.getbasetemp())
    state = tmp_path_factory.mktemp("card") / "state"
    fake = FakeCard(path, state)
    library = ctypes.CDLL(str(path))
    library.fake_use_state(bytes(state))
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    yield fake
    fake.set(delay=0)
