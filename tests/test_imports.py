"""Imports run one way, and a feature that is off imports nothing."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import asgi_admission

PACKAGE = Path(asgi_admission.__file__).parent
# A part may import only from the lines below its own.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["simulation"],
    ["__init__"],
    ["calls"],
    ["middleware"],
    ["runtime"],
    ["startup", "destinations"],
    ["admin"],
    ["request"],
    ["engines", "gpu", "stores"],
    ["controller", "telemetry", "config"],
    ["protocols"],
    ["control"],
    ["gate", "host"],
]
HEIGHT = {part: -line for line, parts in enumerate(LAYERS) for part in parts}
PURE = {
    "abc",
    "bisect",
    "collections",
    "dataclasses",
    "enum",
    "itertools",
    "math",
    "operator",
    "secrets",
    "array",
    "statistics",
}


def imports_of(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    upwards = []
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports_of(path):
            top, _, rest = name.partition(".")
            target = rest.partition(".")[0]
            target = target if target in HEIGHT else "__init__"
            if top == "asgi_admission" and target != part and HEIGHT[target] >= HEIGHT[part]:
                upwards.append(f"{path.relative_to(PACKAGE)} imports {name}")
    assert upwards == []


def test_no_modules_import_each_other_in_a_circle():
    """Also within a part, and by an import in a function or for the type checker."""
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    modules = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    needs = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports_of(path)}
        for module, path in modules.items()
    }
    assert "asgi_admission.gate.ticket" in needs["asgi_admission.gate.core"]
    graphlib.TopologicalSorter(needs).prepare()  # its CycleError lists the circle


def test_the_gate_has_no_clock_no_loop_and_no_io():
    used = {
        name.split(".")[0]
        for part in ("gate", "control")
        for path in (PACKAGE / part).rglob("*.py")
        for name in imports_of(path)
    }
    assert used - PURE == {"asgi_admission", "msgspec", "sortedcontainers", "typing"}


def test_a_feature_that_is_off_imports_nothing():
    program = """
import asyncio, sys
from starlette.responses import Response
from asgi_admission import AdmissionMiddleware

async def receive():
    return {"type": "http.request"}

async def send(message):
    pass

scope = {"type": "http", "method": "POST", "path": "/generate", "headers": []}
asyncio.run(AdmissionMiddleware(Response())(scope, receive, send))
print(*sys.modules)
"""
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    optional = (
        "aiohttp httpx mlx opentelemetry prometheus_client psutil pynvml redis rich torch uvicorn"
    )
    assert set(optional.split()) & set(run.stdout.split()) == set()
