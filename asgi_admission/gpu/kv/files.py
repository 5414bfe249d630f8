"""Finds and parses a model's `config.json`. Nothing is downloaded."""

import json
import os
import re
from pathlib import Path
from typing import Any

_HUB_NAME = re.compile(r"([\w-][\w.-]*/)?[\w-][\w.-]*")
_LARGEST_CONFIG = 32 << 20  # so that a path to the weights is not read into memory


class ModelError(ValueError):
    """Its message names the model and the cause."""


def load_config(model: str) -> tuple[Path, dict[str, Any]]:
    try:
        path = _find(model)
        too_large = path.stat().st_size > _LARGEST_CONFIG
        if too_large or path.suffix.lower() in (".gguf", ".safetensors", ".bin"):
            raise ModelError(
                f"{path} is not a config.json. Name that file, or set ADMISSION_KV_BYTES_PER_TOKEN."
            )
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"The model {model!r} cannot be read: {error}.") from error
    try:
        # Not msgspec: transformers writes `Infinity` into some configs.
        values = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(values, dict):
        raise ModelError(f"{path} is not a model's config: it holds no JSON object.")
    return path, values


def _find(model: str) -> Path:
    path = Path(os.path.expanduser(model))
    if path.is_file():
        return path
    if (path / "config.json").is_file():
        return path / "config.json"
    is_hub_name = _HUB_NAME.fullmatch(model) and not model.endswith(".json")
    if is_hub_name and (cached := _cached(model)):
        return cached
    if path.is_dir():
        raise ModelError(f"The model's folder {path} has no config.json.")
    also = f", and it is not in the hub's cache, {_hub_cache()}" if is_hub_name else ""
    raise ModelError(f"The model {model!r} was not found: there is no such file or folder{also}.")


def _cached(name: str) -> Path | None:
    wanted = "models--" + name.replace("/", "--")
    # The hub ignores the case of a name, and the cache keeps it as it was typed.
    folders = [f for f in _hub_cache().glob("models--*") if f.name.lower() == wanted.lower()]
    for folder in sorted(folders, key=lambda folder: folder.name != wanted):
        configs = {
            path.parent.name: path
            for path in folder.glob("snapshots/*/config.json")
            if path.exists()
        }
        main = folder / "refs" / "main"
        revision = main.read_text(errors="replace").strip() if main.is_file() else None
        if revision in configs:
            return configs[revision]
        if len({path.read_bytes() for path in configs.values()}) > 1:
            raise ModelError(
                f"The cached revisions of {name} differ, and none is main. "
                f"Name one of the folders in {folder / 'snapshots'}."
            )
        if configs:
            return next(iter(configs.values()))
    return None


def _hub_cache() -> Path:
    variable = os.environ.get
    home = variable("HF_HOME") or f"{variable('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = variable("HF_HUB_CACHE") or variable("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(os.path.expanduser(cache)))
