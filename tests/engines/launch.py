"""Starts the real engines on a CPU, from the environments that `install.sh` builds."""

import os
import re
import uuid
from pathlib import Path

import httpx

from tests.processes import ServerProcess

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 4
KEY = "test-key"
HOME = Path(os.environ.get("ENGINE_HOME", "~/.cache/asgi-admission")).expanduser()
_KV_BYTES_PER_TOKEN = 2 * 30 * 3 * 64 * 4  # this model's, in float32
_QUIET_AND_LOCAL = {
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
}


def _vllm(gated, processes, cache_tokens):
    return [
        *(HOME / "vllm/bin/vllm", "serve", MODEL, "--enforce-eager", "--api-key", KEY),
        *("--max-model-len", 1024, "--max-num-seqs", BATCH, "--gpu-memory-utilization", 0.2),
        *("--allowed-origins", '["http://app.example"]'),
        *("--kv-cache-memory-bytes", cache_tokens * _KV_BYTES_PER_TOKEN),
        *(("--api-server-count", processes) if processes > 1 else ()),
        *(("--middleware", "asgi_admission.AdmissionMiddleware") if gated else ()),
    ]


def _sglang(gated, processes, cache_tokens):
    programs = HOME / "sglang/bin"
    return [
        *((programs / "asgi-admission", "sglang") if gated else (programs / "sglang", "serve")),
        *("--model-path", MODEL, "--device", "cpu", "--attention-backend", "torch_native"),
        *("--sampling-backend", "pytorch", "--grammar-backend", "none"),
        *("--disable-overlap-schedule", "--mem-fraction-static", 0.5, "--context-length", 1024),
        *("--max-total-tokens", cache_tokens, "--max-running-requests", BATCH),
        *("--tokenizer-worker-num", processes, "--enable-metrics"),
    ]


class RealEngine(ServerProcess):
    def __init__(
        self,
        name,
        folder,
        *,
        gated=True,
        processes=1,
        cache_tokens=8192,
        flags=(),
        variables=(),
        **settings,
    ):
        self.name, self.processes = name, processes
        command = {"vllm": _vllm, "sglang": _sglang}[name](gated, processes, cache_tokens)
        command += ["--host", "127.0.0.1", "--port", "{port}", "--dtype", "float32", *flags]
        environment = {
            **_QUIET_AND_LOCAL,
            **dict(variables),
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/{uuid.uuid4().hex}",
            **{f"ADMISSION_{name.upper()}": str(value) for name, value in settings.items()},
        }
        super().__init__(command, folder, environment, startup_seconds=600)
        self.client = httpx.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {KEY}"},
            timeout=600,
            trust_env=False,
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    def _is_healthy(self):
        """Each of SGLang's processes sends a warm-up request, which must not queue behind ours."""
        is_warm = self.name != "sglang" or self.output.count("is fired up") >= self.processes
        return super()._is_healthy() and is_warm

    def gauges(self):
        """Running and waiting requests, as the engine reports them: with our waiters."""
        if self.name == "sglang":
            load = self.client.get("/v1/loads").json()["loads"][0]
            return load["num_running_reqs"], load["num_waiting_reqs"]
        return self.metric("num_requests_running"), self.metric("num_requests_waiting")

    def own_queue(self):
        """Those that wait in the engine itself. A waiter that moves meanwhile is left out."""
        before, (_, waiting), after = self._waiters(), self.gauges(), self._waiters()
        return waiting - max(before, after)

    def _waiters(self):
        page = self.client.get("/metrics", follow_redirects=True).text
        return sum(map(float, re.findall(r"^admission_queued\S* (\S+)$", page, re.MULTILINE)))

    def metric(self, name):
        text = self.client.get("/metrics").text
        return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", text, re.MULTILINE)))
