#!/usr/bin/env bash
# Builds one environment for the recipes: install.sh frameworks|transformers|llama-cpp FOLDER
set -euo pipefail
name=$1
venv=$2
here=$(cd "$(dirname "$0")" && pwd)

[ -e "$venv/.installed" ] && exit 0
pip() { "$venv/bin/python" -m pip --quiet --disable-pip-version-check "$@"; }
site() { "$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }

case $name in
frameworks)
    "${PYTHON:-python3.11}" -m venv "$venv"
    pip install a2wsgi asgiref django flask gradio gunicorn litestar litserve quart \
        uvicorn uvicorn-worker websockets
    ;;
transformers)
    "${PYTHON:-python3.11}" -m venv "$venv"
    pip install --no-deps transformers # its own copy, for the command
    # PyTorch is several GB, so borrow the one of tests/engines if it is there.
    engine=$(dirname "$venv")/../sglang
    [ ! -e "$engine/.installed" ] || site "$engine" >"$(site "$venv")/engine.pth"
    pip install torch "transformers[serving]"
    "$venv/bin/python" -c 'import huggingface_hub as hub
hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "*.safetensors"])'
    ;;
llama-cpp)
    if command -v micromamba >/dev/null; then # ready-built; pip would compile it
        micromamba create --quiet --yes --prefix "$venv" --channel conda-forge \
            python=3.11 pip llama-cpp-python "llama.cpp=*=cpu*"
    else
        "${PYTHON:-python3.11}" -m venv "$venv"
    fi
    pip install "llama-cpp-python[server]" gguf pytest # the last two write the tests' model
    ;;
*)
    echo "install.sh: the environment is frameworks, transformers or llama-cpp, not '$name'" >&2
    exit 2
    ;;
esac

pip install --editable "$here/../.."
touch "$venv/.installed"
