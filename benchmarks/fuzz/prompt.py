"""The request-cost reader gives any bytes a size that the gate can do sums with.

An input is one byte for the path, one for the body's form, and then the body.
"""

import gzip
import json
import math

import httpx

from asgi_admission.protocols import large_json
from asgi_admission.protocols.prompt import read_prompt

from .recordings import RECORDINGS

_BLOCKS = [
    {"type": "thinking", "thinking": "Hm", "signature": "a"},
    {"type": "tool_use", "name": "f", "input": {"path": "語"}},
    {"type": "tool_result", "content": [{"type": "image", "source": {"data": "AAAA"}}]},
]
REQUESTS = [(recording["path"], recording["request"]) for recording in RECORDINGS] + [
    ("/v1/rerank", {"query": "a", "documents": ["b", {"text": "c"}]}),
    ("/v1/embeddings", {"input": [[1, 2], [3]], "truncate_prompt_tokens": 1}),
    ("/generate", {"text": ['a "long" \\ one, 語 ' * 80], "priority": -1, "service_tier": "flex"}),
    ("/v1/completions", {"prompt": list(range(300)), "cache_salt": "a"}),
    (
        "/v1/messages",
        {"messages": [{"role": "user", "content": _BLOCKS}], "tools": [{"name": "f"}]},
    ),
]
PATHS = sorted({path for path, _ in REQUESTS})
_PLAIN, _COMPRESSED, _SAID_TO_BE_COMPRESSED, _ACROSS_TWO_BLOCKS = range(4)


def seeds():
    for position, (path, request) in enumerate(REQUESTS):
        yield bytes([PATHS.index(path), position % 4]) + json.dumps(request).encode()
    yield bytes([0, _SAID_TO_BE_COMPRESSED]) + gzip.compress(b'{"prompt": "a"}', mtime=0)
    form = {"content-type": "multipart/form-data; boundary=b"}
    upload = httpx.Request("POST", "/", headers=form, data={"n": "2"}, files={"file": b"a"})
    yield bytes([0, _PLAIN]) + upload.read()


def check(data):
    if len(data) < 2:
        return
    path, form, body = PATHS[data[0] % len(PATHS)], data[1] % 4, data[2:]
    prompt = read_prompt(body, path, hashes=True)
    _check_sums(prompt)
    size = prompt.size
    if size.generates:  # a query counts once for each of its documents
        assert size.text <= len(data), size
    assert not prompt.pieces or (size.prompts, size.generates) == (1, True), prompt
    if form == _SAID_TO_BE_COMPRESSED:
        for encoding in ("gzip", "zstd"):
            _check_sums(read_prompt(body, path, encoding))
    elif form != _PLAIN and size.prompts and _is_json(body):
        if form == _COMPRESSED:
            other = read_prompt(gzip.compress(body, 1), path, "gzip", hashes=True)
        else:
            padding = b" " * (large_json.BLOCK - 1 - data[1] * len(body) // 256)
            other = read_prompt(body.replace(b"{", b"{" + padding, 1), path, hashes=True)
        _check_sums(other)
        for name in ("prompts", "choices", "max_tokens", "generates"):
            assert getattr(other.size, name) == getattr(size, name), (other, prompt)
        for name in ("stream", "priority", "pieces"):
            assert getattr(other, name) == getattr(prompt, name), (other, prompt)


def _is_json(body):
    try:
        json.loads(body)
    except (ValueError, RecursionError):
        return False
    return True


def _check_sums(prompt):
    size = prompt.size
    for amount in (size.text, size.non_ascii, size.media, size.token_ids, size.prompts):
        assert 0 <= amount < math.inf, size
    assert size.choices >= 1, size
    assert size.generates or (size.choices, size.max_tokens) == (1, None), size
    assert size.max_tokens is None or size.max_tokens >= 1, size
    assert prompt.stream in (None, True, False), prompt
    assert prompt.priority is None or type(prompt.priority) is int, prompt
    f"{prompt.model}{prompt.service_tier}".encode()  # they can go into the log
