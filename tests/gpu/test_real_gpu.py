"""PyTorch on a real card, which these tests fill. Run them with `pytest -m gpu`."""

import asyncio
import contextlib
import importlib.util
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from asgi_admission import AdmissionMiddleware
from tests.harness import CHAT, client_of, until

GIB = 1 << 30
TOKEN = {"authorization": "Bearer token"}

pytestmark = [pytest.mark.gpu, pytest.mark.anyio, pytest.mark.timeout(180)]


@pytest.fixture
def torch():
    if importlib.util.find_spec("torch") is None:
        pytest.skip("PyTorch is not installed")
    import torch

    if not torch.cuda.is_available():
        pytest.skip("no NVIDIA GPU")
    torch.ones(1, device="cuda").sum().item()  # the context and its kernels take memory too
    torch.cuda.empty_cache()
    yield torch
    torch.cuda.empty_cache()


def free_bytes(torch):
    return torch.cuda.mem_get_info()[0]


class Model:
    """Each request takes its memory in steps, as a KV cache does, and computes on it."""

    def __init__(self, torch, need):
        self.torch, self.need = torch, need
        self.running = self.peak = 0
        self._lock = threading.Lock()
        self.app = Starlette(routes=[Route(CHAT, self.generate, methods=["POST"])])

    def generate(self, _):
        torch, cache = self.torch, []
        with self._lock:
            self.running += 1
            self.peak = max(self.peak, self.running)
        try:
            for _ in range(8):
                cache.append(torch.ones(self.need // 8, dtype=torch.uint8, device="cuda"))
                for _ in range(10):
                    cache[-1].add_(1)
                torch.cuda.synchronize()
            return Response()
        except torch.cuda.OutOfMemoryError:
            return Response(status_code=500)
        finally:
            cache.clear()
            with self._lock:
                self.running -= 1


async def burst(app, count):
    async with client_of(app) as client:
        replies = await asyncio.gather(*(client.post(CHAT, json={}) for _ in range(count)))
    return [reply.status_code for reply in replies]


async def test_an_app_that_runs_out_of_memory_in_a_burst_survives_it_behind_the_gate(torch, log):
    need = (free_bytes(torch) - GIB) * 2 // 5
    assert 500 in await burst(Model(torch, need).app, 8)

    model = Model(torch, need)
    gated = AdmissionMiddleware(model.app, memory="nvml", request_memory=need)
    assert await burst(gated, 24) == [200] * 24
    assert model.peak == 2
    assert len(log.all(waited_for="memory")) >= 6
    assert log.all("warning") == []


async def test_an_idle_server_whose_cache_fills_the_card_still_admits(torch, log):
    room = free_bytes(torch)
    torch.empty(room - GIB // 2, dtype=torch.uint8, device="cuda")
    assert free_bytes(torch) < GIB
    model = Model(torch, room // 2)
    gated = AdmissionMiddleware(model.app, memory="nvml", request_memory=room // 2, max_queue=0)
    assert await burst(gated, 1) == [200]


async def test_a_need_that_cannot_fit_beside_the_weights_is_too_large(torch, log):
    room = free_bytes(torch)
    weights = torch.empty(room // 2, dtype=torch.uint8, device="cuda")
    gated = AdmissionMiddleware(Model(torch, 0).app, memory="nvml", request_memory=room * 3 // 5)
    assert await burst(gated, 1) == [413]
    del weights


async def test_the_pressure_hook_drops_a_prefix_cache(torch, log):
    room = free_bytes(torch)
    prefixes = [torch.empty(room * 3 // 4, dtype=torch.uint8, device="cuda")]
    gated = AdmissionMiddleware(
        Model(torch, room // 2).app,
        memory="nvml",
        request_memory=room // 2,
        on_memory_pressure=lambda missing: prefixes.clear(),
    )
    assert (await burst(gated, 1), prefixes) == ([200], [])


@contextlib.contextmanager
def neighbour(size):
    command = [sys.executable, Path(__file__).with_name("torch_neighbour.py"), str(size)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


async def test_an_idle_neighbour_is_measured_and_evicted(torch, log, tmp_path):
    room = free_bytes(torch)
    with neighbour(room // 2) as port:
        entry = f'kind = "http"\nurl = "http://127.0.0.1:{port}"\nunload = "/unload"'
        (tmp_path / "consumers.toml").write_text(f"[consumers.voice]\n{entry}")
        gated = AdmissionMiddleware(
            Model(torch, room * 3 // 5).app,
            memory="nvml",
            request_memory=room * 3 // 5,
            consumers=tmp_path / "consumers.toml",
            admin_token="token",
            queue_timeout=30,
        )
        async with client_of(gated) as client:

            async def resident():
                status = (await client.get("/admission/status", headers=TOKEN)).json()
                return status["consumers"]["voice"]["resident_bytes"]

            assert room // 2 <= await until(resident) <= room // 2 + GIB
            assert (await client.post(CHAT, json={})).status_code == 200
            evicted = await log.wait("evicted")
    assert evicted["result"] == "freed"
    assert evicted["bytes_before"] - evicted["bytes_after"] >= room // 2
