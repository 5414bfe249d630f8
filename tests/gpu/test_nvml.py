import os
import platform
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from asgi_admission.gate.memory import Reading
from asgi_admission.gpu import nvml
from asgi_admission.gpu.device import open_device
from asgi_admission.gpu.nvml import Nvml
from asgi_admission.gpu.sample import Card, DeviceError
from tests.processes import ROOT, eventually

from .fake_card import GIB, NO_SUCH_PID, FakeGpu, gpu_id, mig_id
from .fake_torch import use_fake_torch

US, STRANGER = os.getpid(), os.getppid()


def ids(sample):
    return [card.id for card in sample.cards]


def test_a_reading_tells_our_memory_from_a_strangers(card):
    card.set(reserved=GIB, processes={US: 6 * GIB, STRANGER: 2 * GIB})
    sample = open_device("nvml").sample()
    assert sample.reading == Reading(23 * GIB, 15 * GIB, 6 * GIB, True, True, {STRANGER: 2 * GIB})
    assert sample.cards == (Card(gpu_id(0), "Stand-in GPU", 24 * GIB, 15 * GIB),)
    assert sample.processes == {US: 6 * GIB, STRANGER: 2 * GIB}


def test_a_childs_memory_is_ours(card):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        card.set(processes={child.pid: 5 * GIB, STRANGER: GIB})
        assert Nvml().sample().reading == Reading(
            24 * GIB, 18 * GIB, 5 * GIB, True, True, {STRANGER: GIB}
        )


def test_a_process_in_several_lists_is_counted_once(card):
    card.set(processes={US: GIB, 7: None}, graphics={US: GIB, 7: 3, 8: None}, mps={7: None, 9: 4})
    assert Nvml().sample().processes == {US: GIB, 7: 3, 8: None, 9: 4}


@pytest.mark.parametrize("we_are", [{NO_SUCH_PID: 6 * GIB}, {US: None}, {}])
def test_without_a_figure_of_ours_all_that_is_not_a_strangers_may_be_ours(card, we_are):
    card.set(used=8 * GIB, processes={**we_are, STRANGER: 2 * GIB})
    assert Nvml().sample().reading == Reading(
        24 * GIB, 16 * GIB, 6 * GIB, own_may_be_cache=True, strangers={STRANGER: 2 * GIB}
    )


@pytest.mark.parametrize(
    ("pid", "own"), [(US, 5 * GIB), (NO_SUCH_PID, 4 * GIB)], ids=["listed", "in a container"]
)
def test_pytorchs_cache_is_free(card, monkeypatch, pid, own):
    use_fake_torch(monkeypatch, {"allocated": 4 * GIB, "reserved": 23 * GIB})
    card.set(processes={pid: 24 * GIB})
    sample = Nvml().sample()
    assert sample.reading == Reading(24 * GIB, 19 * GIB, own, own_is_exact=True, reusable=19 * GIB)


def test_pytorch_is_left_alone_until_it_has_started_cuda(card, monkeypatch):
    cuda = use_fake_torch(monkeypatch, {"allocated": 0, "reserved": GIB})
    cuda.initialized = False
    card.set(used=GIB)
    device = Nvml()
    assert device.sample().reading.reusable is None
    cuda.initialized = True
    assert device.sample().reading.reusable == GIB


def test_a_cache_emptied_during_a_slow_call_is_not_free_twice(card, monkeypatch):
    cuda = use_fake_torch(monkeypatch, {"allocated": 0, "reserved": 8 * GIB})
    card.set(used=20 * GIB, delay=30)
    with ThreadPoolExecutor() as pool:
        sample = pool.submit(Nvml().sample)
        eventually(lambda: card.is_blocked)
        cuda.devices[0]["reserved"] = 0
        card.set(used=12 * GIB, delay=0)
    assert sample.result().reading.free == 12 * GIB


def test_pytorchs_devices_are_matched_by_uuid(card, monkeypatch):
    use_fake_torch(
        monkeypatch,
        {"uuid": gpu_id(1).removeprefix("GPU-"), "allocated": GIB, "reserved": 3 * GIB},
        {"uuid": gpu_id(0).removeprefix("GPU-"), "allocated": 0, "reserved": 0},
    )
    card.set(gpus=[FakeGpu(used=23 * GIB), FakeGpu(used=4 * GIB)])
    sample = Nvml().sample()
    assert (ids(sample), sample.reading.free) == ([gpu_id(1)], 22 * GIB)


def test_the_tightest_of_the_cards_that_we_use_counts(card):
    card.set(gpus=[FakeGpu(used=GIB), FakeGpu(used=20 * GIB), FakeGpu(used=9 * GIB)])
    device = Nvml()
    assert ids(device.sample()) == [gpu_id(1), gpu_id(2), gpu_id(0)]

    tight = FakeGpu(total=16 * GIB, processes={US: 2 * GIB, STRANGER: 9 * GIB})
    card.set(gpus=[FakeGpu(processes={US: 3 * GIB}), FakeGpu(used=20 * GIB), tight])
    sample = device.sample()
    assert ids(sample) == [gpu_id(2), gpu_id(0)]
    assert sample.reading == Reading(16 * GIB, 5 * GIB, 5 * GIB, False, True, {STRANGER: 9 * GIB})
    assert sample.processes == tight.processes


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("1", [gpu_id(1)]),
        (" 1, 0,", [gpu_id(1), gpu_id(0)]),
        ("1,-1,0", [gpu_id(1)]),
        ("0,9,1", [gpu_id(0)]),
        (f"GPU-1B,{gpu_id(0)}", [gpu_id(1), gpu_id(0)]),
        ("2", [mig_id(2, 0)]),
        (gpu_id(2), [mig_id(2, 0)]),
        (mig_id(2, 1), [mig_id(2, 1)]),
        (f"MIG-{gpu_id(2)}/2/0", [mig_id(2, 1)]),
    ],
)
def test_only_what_cuda_shows_counts(card, monkeypatch, listed, expected):
    card.set(gpus=[FakeGpu(), FakeGpu(), FakeGpu(instances=[FakeGpu(), FakeGpu()])])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert ids(Nvml().sample()) == expected


@pytest.mark.parametrize("listed", ["", "-1", "2", "all", "none,0", "GPU-", "GPU-9", "MIG-", "0,0"])
def test_no_visible_gpu_is_an_error_that_names_the_variable(card, monkeypatch, listed):
    card.set(gpus=[FakeGpu(), FakeGpu()])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    with pytest.raises(DeviceError, match=f"CUDA_VISIBLE_DEVICES='{listed}'"):
        Nvml()


def test_an_index_among_different_models_needs_the_order_stated(card, monkeypatch):
    card.set(gpus=[FakeGpu(name="Slow"), FakeGpu(name="Fast")])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(DeviceError, match="CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        Nvml()
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert ids(Nvml().sample()) == [gpu_id(0)]


def test_a_broken_card_matters_only_if_it_is_named(card, monkeypatch):
    card.set(gpus=[FakeGpu(open_error=pynvml.NVML_ERROR_GPU_IS_LOST), FakeGpu()])
    assert ids(Nvml().sample()) == [gpu_id(1)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(DeviceError, match="GPU 0: GPU is lost"):
        Nvml()


def test_a_mig_instance_is_read_and_not_its_card(card):
    closed = pynvml.NVML_ERROR_NO_PERMISSION
    card.set(instances=[FakeGpu(total=10 * GIB, used=GIB, list_error=closed)])
    sample = Nvml().sample()
    assert (sample.reading, sample.processes) == (
        Reading(10 * GIB, 9 * GIB, GIB, own_may_be_cache=True),
        None,
    )
    assert "MIG instance" in sample.why_no_processes


@pytest.mark.parametrize(("version", "processes"), [(2, {US: GIB}), (1, None)])
def test_an_old_driver_gives_what_it_can(card, version, processes):
    card.set(version=version, reserved=GIB, processes={US: GIB})
    sample = Nvml().sample()
    assert (sample.reading.free, sample.processes) == (22 * GIB, processes)
    assert processes or "too old" in sample.why_no_processes


def test_wsls_empty_list_is_not_taken_for_an_empty_card(card, monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "5.15.167.4-microsoft-standard-WSL2")
    card.set(used=3 * GIB)
    sample = Nvml().sample()
    assert (sample.reading.free, sample.processes) == (21 * GIB, None)
    assert "WSL" in sample.why_no_processes


def test_unified_memory_is_the_systems(card, monkeypatch):
    system = SimpleNamespace(total=128 * GIB, available=100 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: system)
    card.set(memory_error=pynvml.NVML_ERROR_NOT_SUPPORTED)
    assert Nvml().sample().reading == Reading(128 * GIB, 100 * GIB, 28 * GIB, own_may_be_cache=True)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"error": pynvml.NVML_ERROR_GPU_IS_LOST}, "GPU is lost"),
        ({"error": pynvml.NVML_ERROR_NOT_SUPPORTED}, "Not Supported"),
        ({"total": 0}, "impossible"),
        ({"used": 25 * GIB}, "impossible"),
    ],
)
def test_a_failed_reading_is_an_error_and_the_next_may_succeed(card, fault, cause):
    device = Nvml()
    good = device.sample()
    card.set(**fault)
    with pytest.raises(DeviceError, match=cause):
        device.sample()
    card.set(error=0, gpus=[FakeGpu()])
    assert device.sample() == good


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"init_error": pynvml.NVML_ERROR_DRIVER_NOT_LOADED}, "Driver Not Loaded"),
        ({"init_error": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, "version mismatch"),
        ({"init_error": pynvml.NVML_ERROR_LIBRARY_NOT_FOUND}, "no NVIDIA driver"),
        ({"gpus": []}, "shows no GPU"),
        ({"instances": []}, "MIG mode and has no instance"),
    ],
)
def test_an_unusable_driver_is_an_error_at_the_start(card, state, cause):
    card.set(**state)
    with pytest.raises(DeviceError, match=cause):
        Nvml()


def test_bindings_that_do_not_match_the_library_are_a_device_error(card, monkeypatch):
    def mismatched(*arguments, **keywords):
        raise pynvml.NVMLLibraryMismatchError("Unversioned function called")

    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", mismatched)
    with pytest.raises(DeviceError, match="Unversioned"):
        Nvml().sample()


@pytest.mark.skipif(sys.platform != "linux", reason="it needs LD_LIBRARY_PATH")
def test_another_process_finds_the_library_by_itself(card):
    card.set(used=4 * GIB)
    code = "from asgi_admission.gpu.nvml import Nvml; print(Nvml().sample().reading.free)"
    environment = {**os.environ, **card.environment}
    assert int(
        subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=ROOT)
    ) == (20 * GIB)


def during_the_next_reading(monkeypatch, before=lambda: None, after=lambda: None):
    """Runs them around the driver's call for free memory."""
    read = nvml.device_memory

    def interrupted(gpu):
        monkeypatch.setattr(nvml, "device_memory", read)
        before()
        memory = read(gpu)
        after()
        return memory

    monkeypatch.setattr(nvml, "device_memory", interrupted)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(("was", "becomes"), [(22, 14), (14, 22)], ids=["freed", "taken"])
@pytest.mark.parametrize("whose", ["ours", "a stranger's", "PyTorch's"])
def test_memory_that_moves_during_a_reading_is_never_both_held_and_free(
    card, monkeypatch, whose, was, becomes, when
):
    def hold(size):
        pid = {"ours": US, "a stranger's": STRANGER, "PyTorch's": NO_SUCH_PID}[whose]
        card.set(processes={pid: size * GIB})
        if whose == "PyTorch's":
            use_fake_torch(monkeypatch, {"allocated": size * GIB, "reserved": size * GIB})

    hold(was)
    during_the_next_reading(monkeypatch, **{when: lambda: hold(becomes)})
    reading = Nvml().sample().reading
    assert reading.free + reading.own + sum(reading.strangers.values()) <= 24 * GIB
    assert not reading.is_steady


ALL_ONES = 2**64 - 1


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "state",
    [{"total": ALL_ONES}, {"total": ALL_ONES, "used": GIB}, {"used": 24 * GIB + 1}],
    ids=["both", "total", "free"],
)
def test_all_ones_is_no_figure_for_a_card(card, state, version):
    card.set(version=version, **state)
    with pytest.raises(DeviceError, match="impossible"):
        Nvml().sample()


def test_all_ones_is_no_figure_for_what_is_reserved(card, monkeypatch):
    info = SimpleNamespace(total=24 * GIB, free=20 * GIB, reserved=ALL_ONES)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda handle, version: info)
    reading = Nvml().sample().reading
    assert (reading.total, reading.free) == (24 * GIB, 20 * GIB)


def test_all_ones_is_no_figure_for_a_process_and_no_pid(card):
    card.set(used=GIB, processes={US: 2**32 - 1, STRANGER: 2**63 - 1, 2**32 - 1: GIB})
    assert Nvml().sample().processes == {US: None, STRANGER: None}


@pytest.mark.skipif(sys.platform != "linux", reason="only there do threads have PIDs")
def test_a_hosts_pid_that_is_a_threads_here_is_no_stranger(card):
    with ThreadPoolExecutor() as pool:
        card.set(processes={pool.submit(threading.get_native_id).result(): 6 * GIB})
        reading = Nvml().sample().reading
    assert (reading.own, reading.strangers) == (6 * GIB, {})


def test_a_list_that_lacks_us_although_we_hold_memory_has_the_hosts_pids(card, monkeypatch):
    use_fake_torch(monkeypatch, {"allocated": 6 * GIB, "reserved": 6 * GIB})
    card.set(processes={STRANGER: 6 * GIB})
    assert Nvml().sample().reading.strangers == {}
