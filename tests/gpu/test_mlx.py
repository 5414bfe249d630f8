import sys
from types import SimpleNamespace

import psutil
import pytest

from asgi_admission.gpu.device import open_device
from asgi_admission.gpu.sample import DeviceError

from .fake_card import GIB, MIB


@pytest.fixture
def mx():
    core = pytest.importorskip("mlx.core")
    limit = core.set_memory_limit(256 * MIB)
    core.clear_cache()
    yield core
    core.set_memory_limit(limit)


@pytest.fixture
def system(monkeypatch):
    memory = SimpleNamespace(total=32 * GIB, available=20 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    return memory


def test_arrays_are_ours_and_come_off_mlxs_limit(mx):
    device = open_device("mlx")
    before = device.sample().reading
    array = mx.zeros(16 * MIB, mx.uint8)
    mx.eval(array)
    during = device.sample().reading
    assert (during.total, during.own_is_exact) == (256 * MIB, True)
    assert during.own - before.own == pytest.approx(16 * MIB, rel=0.01)
    assert before.free - during.free == during.own - before.own


def test_other_programs_leave_us_only_what_is_available_and_our_cache(mx, system):
    mx.eval([mx.zeros(1024, mx.uint8) for _ in range(8)])  # on a CPU, only small ones are cached
    mx.synchronize()
    system.available = 10 * MIB
    sample = open_device("mlx").sample()
    assert sample.reading.reusable == mx.get_cache_memory() > 0
    assert sample.reading.free == 10 * MIB + sample.reading.reusable


def test_an_array_freed_during_a_reading_is_not_both_held_and_free(mx, monkeypatch):
    arrays = [mx.zeros(16 * MIB, mx.uint8)]
    mx.eval(arrays)
    mx.synchronize()
    rest = mx.get_active_memory() - 16 * MIB

    def frees_it():
        arrays.clear()
        mx.clear_cache()
        return SimpleNamespace(total=32 * GIB, available=20 * MIB)

    monkeypatch.setattr(psutil, "virtual_memory", frees_it)
    reading = open_device("mlx").sample().reading
    assert (reading.own <= rest, reading.free) == (True, 20 * MIB)


def test_a_limit_above_metals_working_set_is_not_believed(mx, system, monkeypatch):
    metal = {"memory_size": 32 * GIB, "max_recommended_working_set_size": 21 * GIB}
    monkeypatch.setattr(mx, "device_info", lambda: metal)
    mx.set_memory_limit(30 * GIB)
    assert open_device("mlx").sample().reading.total == 21 * GIB


def test_without_mlx_the_error_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx.core", None)
    with pytest.raises(DeviceError, match="mlx package cannot be imported"):
        open_device("mlx")
