"""`asgi-admission sglang`: SGLang has no flag for middleware, so this starts it with ours."""

import importlib
import importlib.util
import os
from typing import Any

from ..engines.sglang import is_switched_on
from ..startup.checks import Configuration, Hooks
from ..telemetry.log import tell_operator

_APP_MODULE = "asgi_admission.cli.sglang_app"
_APP_VARIABLE = "SGLANG_HTTP_SERVER_APP_PATH"
_STOCK_APP = "sglang.srt.entrypoints.http_server:app"
# In each of these modes, requests reach the engine without passing through the ASGI app.
_BYPASSING_ARGUMENTS = ("grpc_mode", "smg_grpc_mode", "grpc_port", "encoder_only")
_BYPASSING_VARIABLES = ("SGLANG_RUST_SERVER", "SGLANG_GRPC_PORT")


def launch(argv: list[str]) -> int:
    Configuration({}, Hooks())  # a bad setting should not have to wait for a model to load
    if importlib.util.find_spec("sglang") is None:
        tell_operator("SGLang is not installed here. Install this package into its environment.")
        return 2
    if argv[:1] == ["serve"]:
        argv = argv[1:]
    if argv and not argv[0].startswith("-"):  # as `sglang serve MODEL` allows
        argv = ["--model-path", *argv]

    if load_plugins := _optional("sglang.srt.plugins", "load_plugins"):
        load_plugins()
    arguments = importlib.import_module("sglang.srt.server_args").prepare_server_args(argv)
    if bypass := _bypass(arguments):
        tell_operator(f"not starting: with {bypass}, requests would not pass through admission.")
        return 2

    os.environ[_APP_VARIABLE] = f"{_APP_MODULE}:app"
    importlib.import_module(_APP_MODULE)
    try:
        importlib.import_module("sglang.launch_server").run_server(arguments)
    finally:
        if end_children := _optional("sglang.srt.utils", "kill_process_tree"):
            end_children(os.getpid(), include_parent=False)
    return 0


def _bypass(arguments: object) -> str | None:
    for name in _BYPASSING_ARGUMENTS:
        if getattr(arguments, name, None):
            return "--" + name.replace("_", "-")
    for name in _BYPASSING_VARIABLES:
        if is_switched_on(name):
            return name
    if os.environ.get(_APP_VARIABLE, _STOCK_APP) not in (_STOCK_APP, f"{_APP_MODULE}:app"):
        return _APP_VARIABLE
    # Without that variable, each worker imports the stock app.
    names_its_app = hasattr(_optional("sglang.srt.environ", "envs"), _APP_VARIABLE)
    if getattr(arguments, "tokenizer_worker_num", 1) > 1 and not names_its_app:
        return "--tokenizer-worker-num above 1 before SGLang 0.5.23"
    return None


def _optional(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None
