"""Starts the proxy, and llama-server and Ollama from PATH, on a CPU. conda-forge has both."""

import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from tests.processes import ServerProcess

from .launch import HOME, KEY, MODEL

GGUF = HOME / "model.gguf"


class ProxyProcess(ServerProcess):
    health_path = "/admission/live"

    def __init__(self, url, folder, variables=(), **settings):
        command = [sys.executable, "-m", "asgi_admission", "proxy", url, "--port", "{port}"]
        settings = {f"ADMISSION_{name.upper()}": str(value) for name, value in settings.items()}
        super().__init__(command, folder, {**dict(variables), **settings})

    def get(self, path):
        return httpx.get(self.url + path, trust_env=False, timeout=60)


class LlamaServer(ServerProcess):
    def __init__(self, folder, *flags, port="{port}", model=None):
        command = ["llama-server", "--model", model or model_file(), "--alias", MODEL, "--offline"]
        command += ["--host", "127.0.0.1", "--port", port, "--threads", 1, "--metrics", *flags]
        super().__init__(command, folder, {"LLAMA_API_KEY": KEY}, startup_seconds=120)
        if port != "{port}":
            self.port, self.url = port, f"http://127.0.0.1:{port}"

    def steps(self):
        key = {"authorization": f"Bearer {KEY}"}
        page = httpx.get(f"{self.url}/metrics", headers=key, trust_env=False, timeout=120).text
        return float(page.partition("\nllamacpp:n_decode_total ")[2].split()[0])


class OllamaServer(ServerProcess):
    health_path = "/api/version"

    def __init__(self, folder):
        self._variables = {"HOME": str(folder), "OLLAMA_NO_CLOUD": "1"}
        self._folder = Path(folder)
        command = ["env", "OLLAMA_HOST=127.0.0.1:{port}", "ollama", "serve"]
        super().__init__(command, folder, self._variables)

    def create(self, name, source):
        """Returns the model's GGUF file."""
        (recipe := self._folder / "Modelfile").write_text(f"FROM {source}\nPARAMETER num_thread 1")
        variables = {**self._variables, "OLLAMA_HOST": self.url}
        settings = (f"{name}={value}" for name, value in variables.items())
        subprocess.run(["env", *settings, "ollama", "create", name, "-f", recipe], check=True)
        blobs = self._folder.glob(".ollama/models/blobs/*")
        return max(blobs, key=lambda blob: blob.stat().st_size)


def model_file():
    """Ollama converts it, once."""
    if not GGUF.exists():
        import huggingface_hub

        with tempfile.TemporaryDirectory() as folder, OllamaServer(folder) as ollama:
            wanted = ["*.json", "*.txt", "*.safetensors"]
            source = huggingface_hub.snapshot_download(
                MODEL, allow_patterns=wanted, local_dir=Path(folder, "source")
            )
            GGUF.parent.mkdir(parents=True, exist_ok=True)
            converted = ollama.create("converted", source)
            subprocess.run(["llama-quantize", converted, GGUF, "Q8_0"], check=True)
    return GGUF
