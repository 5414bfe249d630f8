"""Reads the recipes from their page, and serves one."""

import contextlib
import itertools
import json
import os
import re
import shlex
import socket
import subprocess
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import httpx

from tests.processes import ROOT, RawClient, ServerProcess, eventually

HERE = Path(__file__).parent
CHAT = "/v1/chat/completions"


class Recipe(NamedTuple):
    command: str
    code: str = ""


def _read_page():
    page = (ROOT / "docs/recipes.md").read_text()
    usual = re.search(r"command of its own, start it with `(.+)`", page)[1] + "\n"
    for section in re.split(r"^##? ", page, flags=re.M)[1:]:
        blocks = re.findall(r"^```(\w+)\n(.*?)^```", section, re.S | re.M)
        if found := dict(blocks):
            assert len(found) == len(blocks), "a recipe has one block in each language"
            recipe = Recipe(found.get("sh", usual), found.get("python", ""))
            yield section.partition("\n")[0], recipe


RECIPES = dict(_read_page())


def installed(environment):
    home = Path(os.environ.get("ENGINE_HOME", Path.home() / ".cache/asgi-admission"))
    folder = home / "recipes" / environment
    subprocess.run([HERE / "install.sh", environment, folder], check=True)
    return folder


def _id_of(name):
    return uuid.uuid5(uuid.NAMESPACE_OID, name).hex  # llama-cpp-python refuses any but a UUID


class Served(ServerProcess):
    """A recipe as it stands, but for its port, with a limit of 1."""

    def __init__(self, recipe, folder, environment):
        self.folder = folder
        (folder / "page.py.txt").write_text(recipe.code)
        script = f"""cd {shlex.quote(str(folder))}
            sed 's/8000/{{port}}/' page.py.txt >app.py
            {recipe.command.replace("8000", "{port}")}"""
        (folder / "model.py").write_text((HERE / "model.py").read_text())
        (folder / "django_site.py").write_text((HERE / "django_site.py").read_text())
        variables = {
            "PATH": f"{environment}/bin{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "ADMISSION_MAX_CONCURRENT": "1",
            "ADMISSION_QUEUE_TIMEOUT": "45",
            "DJANGO_SETTINGS_MODULE": "django_site",
            "GRADIO_ANALYTICS_ENABLED": "False",
            "HF_HUB_OFFLINE": "1",
            "DO_NOT_TRACK": "1",
            "OMP_NUM_THREADS": "1",
        }
        super().__init__(["bash", "-c", script], folder, variables, startup_seconds=240)

    def ask(self, name, tokens, **body):
        question = {"messages": [{"role": "user", "content": "Count to a thousand."}], **body}
        question |= {"stream": True, "max_tokens": tokens, "user": name}
        return RawClient(self.port, CHAT, question, _id_of(name))

    def line(self, name):
        return super().line(_id_of(name))

    def status(self):
        return httpx.get(self.url + "/admission/status", trust_env=False).raise_for_status().json()

    def steps(self, name):
        return [step for step in self._steps() if step[0] == name]

    def overlaps(self):
        """The requests whose work, by the model's own notes, began before another's had ended."""
        spans = {}
        for name, began, ended in self._steps():
            spans[name] = (spans.get(name, (began,))[0], ended, name)
        return [(a[2], b[2]) for a, b in itertools.pairwise(sorted(spans.values())) if b[0] < a[1]]

    def says(self, text):
        return eventually(lambda: text in self.output)

    def _steps(self):
        return map(json.loads, (self.folder / "steps.jsonl").read_text().split("\n")[:-1])

    def _is_healthy(self):  # not every server has a /health
        assert self.process.poll() is None, self.output[-5000:]
        with contextlib.suppress(OSError, httpx.TransportError):
            socket.create_connection(("127.0.0.1", self.port)).close()
            return httpx.get(self.url + "/ready", timeout=60, trust_env=False)
        time.sleep(0.1)
        return None
