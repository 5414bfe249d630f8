"""No body makes the estimate expensive. The sizes are real, so it runs under a cap on memory."""

import gzip
import json
import subprocess
import sys
import tracemalloc

import pytest

from asgi_admission.protocols import large_json, prompt

# What opens the body, what is repeated, and what closes it.
SHAPES = {
    "deep nesting": (b'{"messages":[', b'{"a":' * 400 + b"1" + b"}" * 400 + b",", b"{}]}"),
    "deep lists": (b'{"prompt":[', b"[" * 400 + b"]" * 400 + b",", b"[]]}"),
    "endless nesting": (b'{"prompt":', b"[", b""),
    "repeated keys": (b'{"prompt":"a",', b'"n":1,', b'"n":1}'),
    "a huge key": (b'{"prompt":"a","', b"k", b'":1}'),
    "a huge number": (b'{"prompt":"a","n":', b"1", b"}"),
    "tiny objects": (b'{"input":[', b"{},", b"{}]}"),
    "tiny messages": (b'{"messages":[', b'{"role":"a"},', b"{}]}"),
    "tiny blocks": (b'{"system":[', b'{ "type":"url"},', b"{}]}"),
    "tiny images": (b'{"messages":[{"role":"a","images":[', b'"",', b'""]}]}'),
    "tiny strings": (b'{"documents":[', b'"ab",', b'""]}'),
    "tiny options": (b'{"prompt":"a","sampling_params":[', b"{},", b"{}]}"),
    "an unknown field": (b'{"other":[', b"[],", b"[]]}"),
    "wide strings": (b'{"prompt":[', '"😀'.encode() + b"a" * 1000 + b'",', b'""]}'),
    "escapes": (b'{"prompt":[', b'"' + b"\\\\" * 150 + b'",', b'""]}'),
    "one text": (b'{"prompt":"', b"word " * 100, b'"}'),
    "form parts": (b"", b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n\r\n', b""),
}


def build(shape, length):
    opening, unit, closing = SHAPES[shape]
    return b"".join((opening, unit * (length // len(unit)), closing))


def under_a_cap():
    """Prints the most that the decoder was given at once, which is what pauses the loop."""
    import resource

    decode, longest = prompt._read_fields, dict.fromkeys(SHAPES, 0)

    def watched(document, *arguments):
        longest[shape] = max(longest[shape], len(document))
        return decode(document, *arguments)

    prompt._read_fields = watched
    limits = resource.getrlimit(resource.RLIMIT_AS)
    for shape in SHAPES:
        body = build(shape, 100_000_000)
        with open("/proc/self/statm") as statm:
            used = int(statm.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + len(body) // 2, limits[1]))
        assert prompt.read_prompt(body, "/").size.text > 0 or shape == "form parts", shape
        resource.setrlimit(resource.RLIMIT_AS, limits)
    print(json.dumps(longest))


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_100_mb_of_any_shape_is_read_in_50_more():
    code = f"from {__name__} import under_a_cap; under_a_cap()"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    assert 0 < max(json.loads(run.stdout).values()) <= large_json.MAX_DECODED + 2 * large_json.BLOCK


def peak_of(body, encoding=""):
    tracemalloc.start()
    try:
        prompt.read_prompt(body, "/", encoding, hashes=True)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape", SHAPES)
def test_a_middling_body_takes_at_most_twice_its_size_more(shape):
    assert peak_of(build(shape, 1_000_000)) < 2_000_000


@pytest.mark.parametrize("text", ["word ", "line\n", "a → b"])
@pytest.mark.parametrize("messages", [1, 1000])
def test_a_conversation_takes_at_most_twice_its_size_and_2_mb_more(messages, text):
    message = {"role": "tool", "content": text * (200_000 // messages)}
    body = json.dumps({"messages": [message] * messages}).encode()
    assert peak_of(body) < 2 * len(body) + 2_000_000


@pytest.mark.parametrize(("calls", "times"), [(1, 3), (100, 2), (2000, 2)])
def test_the_arguments_of_calls_take_a_few_times_their_size(calls, times):
    call = {"type": "function_call", "arguments": json.dumps({"a": "line\n" * (300_000 // calls)})}
    body = json.dumps({"input": [call] * calls}).encode()
    assert peak_of(body) < times * len(body) + 2_000_000


@pytest.mark.parametrize("shape", ["deep lists", "repeated keys", "one text"])
def test_a_small_body_is_inflated_only_so_far(shape):
    body = gzip.compress(build(shape, 8_000_000))
    assert len(body) < 64 << 10
    assert peak_of(body, "gzip") < 2 << 20
