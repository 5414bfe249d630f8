"""The few calls of `torch.cuda` that a reading makes, with figures that a test sets."""

import sys
from types import SimpleNamespace


class FakeCuda:
    """Each device is a dict of `allocated`, `reserved` and perhaps `uuid`."""

    def __init__(self, devices):
        self.devices = devices
        self.initialized = True

    def is_initialized(self):
        return self.initialized

    def device_count(self):
        assert self.initialized, "this would start CUDA"
        return len(self.devices)

    def get_device_properties(self, ordinal):
        return SimpleNamespace(**self.devices[ordinal])

    def memory_reserved(self, ordinal):
        return self.devices[ordinal]["reserved"]

    def memory_allocated(self, ordinal):
        return self.devices[ordinal]["allocated"]


def use_fake_torch(monkeypatch, *devices):
    cuda = FakeCuda(list(devices))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    return cuda
