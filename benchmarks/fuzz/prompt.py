"""The request-cost reader gives any bytes a size that the gate can do sums with.

An input is one byte for the path, and then the body.
"""

import json
import math

from asgi_admission.protocols.prompt import read_prompt

from .recordings import RECORDINGS

PATHS = sorted({recording["path"] for recording in RECORDINGS})


def seeds():
    for recording in RECORDINGS:
        yield bytes([PATHS.index(recording["path"])]) + json.dumps(recording["request"]).encode()


def check(data):
    if not data:
        return
    prompt = read_prompt(data[1:], PATHS[data[0] % len(PATHS)])
    size = prompt.size
    for amount in (size.text, size.non_ascii, size.media, size.token_ids, size.prompts):
        assert 0 <= amount < math.inf, size
    assert size.text + size.token_ids <= len(data), size
    assert size.choices >= 1, size
    assert size.max_tokens is None or size.max_tokens >= 1, size
    assert prompt.stream in (None, True, False), prompt
    (prompt.model or "").encode()  # it goes into the log
