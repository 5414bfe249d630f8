"""Real Ollama, with a tiny random model: `pytest -o addopts= tests/engines/test_ollama.py`."""

import contextlib
import hashlib
import os
import shutil
import signal
import subprocess

import httpx
import psutil
import pytest

from asgi_admission.gate.memory import Reading
from asgi_admission.gpu.device import Sample
from asgi_admission.gpu.neighbours import Consumer, EvictionPlan, Neighbours, eviction, kinds
from asgi_admission.telemetry.log import Log
from asgi_admission.telemetry.sinks import Logger
from tests.gpu.neighbours.stand_ins import resident
from tests.processes import eventually, free_port

pytestmark = pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama on PATH")

MODELS = ("first:latest", "second:latest")
TOTAL = 2**40


def write_model(path, seed):
    gguf, numpy = pytest.importorskip("gguf"), pytest.importorskip("numpy")
    width, random = 64, numpy.random.default_rng(seed)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(width)
    writer.add_block_count(1)
    writer.add_feed_forward_length(width)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([2, 3, 3] + [6] * 256)
    squares = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {
        **dict.fromkeys(("token_embd", "output"), (len(tokens), width)),
        **dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (width,)),
        **{f"blk.0.{name}": (width, width) for name in squares},
    }
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.1, shape).astype("float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.read_bytes()


class Ollama:
    def __init__(self, process, client):
        self.process = psutil.Process(process.pid)
        self.client = client

    def is_up(self):
        with contextlib.suppress(httpx.TransportError):
            return self.client.get("/api/version").is_success

    def create(self, name, weights):
        digest = f"sha256:{hashlib.sha256(weights).hexdigest()}"
        self.client.post(f"/api/blobs/{digest}", content=weights).raise_for_status()
        asked = {"model": name, "files": {"model.gguf": digest}, "stream": False}
        self.client.post("/api/create", json=asked).raise_for_status()

    def use(self, name):
        asked = {"model": name, "prompt": "a", "stream": False, "options": {"num_predict": 1}}
        self.client.post("/api/generate", json=asked).raise_for_status()

    def loaded(self):
        return self.client.get("/api/ps").json()["models"]

    def sample(self):
        """An imaginary card that is as full as the real runners are large."""
        held = {}
        for runner in self.process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                held[runner.pid] = runner.memory_info().rss
        return Sample(Reading(TOTAL, TOTAL - sum(held.values()), own=0), (), processes=held)

    def watched(self, log=None):
        consumer = Consumer(name="ollama", kind="ollama", url=str(self.client.base_url).rstrip("/"))
        neighbours = Neighbours([consumer], self.sample, log)
        neighbours.refresh()
        return neighbours


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    home, host = tmp_path_factory.mktemp("ollama"), f"127.0.0.1:{free_port()}"
    weights = [write_model(home / f"{seed}.gguf", seed) for seed in range(len(MODELS))]
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": host}
    with (home / "output").open("wb") as output:
        process = subprocess.Popen(
            ["ollama", "serve"],
            env=environment | {"OLLAMA_NO_CLOUD": "1"},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        with httpx.Client(base_url=f"http://{host}", timeout=60, trust_env=False) as client:
            ollama = Ollama(process, client)
            eventually(ollama.is_up, 60)
            for name, each in zip(MODELS, weights, strict=True):
                ollama.create(name, each)
            yield ollama
    finally:
        process.terminate()  # it ends its runners
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the group that we started
        process.wait()


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(eviction, "PROBE_SECONDS", 20)  # a loaded machine is not a hung consumer


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    """On a CPU `size_vram` is 0, and nothing would be evicted. All else is as Ollama sent it."""
    get_json = kinds.get_json

    def with_size_as_vram(url, deadline):
        answer = get_json(url, deadline)
        for model in answer["models"]:
            model["size_vram"] = model["size_vram"] or model["size"]
        return answer

    monkeypatch.setattr(kinds, "get_json", with_size_as_vram)


def test_its_residency_is_its_own_figure_and_its_runners_are_not_strangers(ollama):
    ollama.use(MODELS[0])
    assert ollama.sample().processes
    neighbours = ollama.watched()
    assert resident(neighbours) == {"ollama": sum(m["size_vram"] for m in ollama.loaded())}
    assert neighbours.describe()["not_reclaimable_bytes"] == 0


@pytest.mark.usefixtures("as_if_on_a_gpu")
def test_a_request_to_it_ends_its_idle_time(ollama):
    def idle_ms():
        neighbours.refresh()
        return neighbours.describe()["consumers"]["ollama"]["idle_ms"]

    ollama.use(MODELS[0])
    neighbours = ollama.watched()
    eventually(lambda: idle_ms() > 1000)
    ollama.use(MODELS[0])
    assert idle_ms() < 500


@pytest.mark.usefixtures("as_if_on_a_gpu")
def test_evicting_it_unloads_every_model_and_ends_the_runners(ollama, log):
    for name in MODELS:
        ollama.use(name)
    sizes = [model["size_vram"] or model["size"] for model in ollama.loaded()]
    assert len(sizes) == len(MODELS)

    def missing():
        return sum(sizes) if ollama.loaded() or ollama.sample().processes else 0

    writer = Log(Logger())
    neighbours = ollama.watched(writer)
    assert neighbours.plan(missing()) == EvictionPlan(("ollama",))
    neighbours.evict_for(missing)

    event = log.only("evicted")
    assert (event["result"], event["bytes_before"]) == ("freed", sum(sizes))
    assert event["bytes_after"] == 0
    eventually(lambda: not missing(), 5)
    ollama.use(MODELS[0])  # and it still serves
