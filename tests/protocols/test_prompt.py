import base64
import gzip
import json
import random
import zlib

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from asgi_admission.control.service import CostModel
from asgi_admission.gate.ticket import Ticket
from asgi_admission.protocols.large_json import Outline
from asgi_admission.protocols.prompt import read_prompt
from asgi_admission.protocols.tokens import rough_tokens

IMAGE = "A" * 2_000_000


def size(path="/", /, **body):
    return read_prompt(json.dumps(body).encode(), path).size


def message(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize(
    "cap",
    [
        {"max_tokens": 16},
        {"max_tokens": "16"},
        {"max_tokens": 16.0},
        {"max_completion_tokens": 16, "max_tokens": None},
        {"max_completion_tokens": 1, "max_tokens": 16},
        {"max_output_tokens": 16},
        {"sampling_params": {"max_new_tokens": 16}},
        {"sampling_params": [{"max_new_tokens": 1}, {"max_new_tokens": 16}]},
        {"parameters": {"max_new_tokens": 16}},
        {"options": {"num_predict": 16}},
        {"max_tokens": 16, "options": {"max_tokens": 1}},
    ],
)
def test_every_spelling_of_the_cap(cap):
    assert size(prompt="x", **cap).max_tokens == 16


@pytest.mark.parametrize("cap", [None, 0, -1, True, 10**30, 10**400, "nan", "inf", [], {}])
def test_a_senseless_cap_is_no_cap(cap):
    assert size(prompt="x", max_tokens=cap) == size(prompt="x")


def test_text_in_any_script_whether_escaped_or_not():
    assert size(prompt="word" * 100).text == 100
    body = {"prompt": "日本語です" * 20}
    raw = read_prompt(json.dumps(body, ensure_ascii=False).encode("utf-8-sig"), "/").size
    assert raw == size(**body)
    assert 80 < raw.text + raw.non_ascii < 120


@pytest.mark.parametrize(
    "body",
    [
        {"messages": message([{"type": "image_url", "image_url": {"url": IMAGE}}])},
        {"messages": message([{"image_url": {"url": "data:image/png;base64," + IMAGE}}])},
        {"messages": message([{"type": "image", "source": {"type": "base64", "data": IMAGE}}])},
        {"input": message([{"type": "input_image", "image_url": IMAGE}])},
        {"messages": [{"role": "user", "content": "", "images": [IMAGE]}]},
        {"text": "", "image_data": IMAGE},
    ],
    ids=range(6),
)
def test_an_image_counts_as_an_image(body):
    assert (size(**body).media, size(**body).text < 25) == (1000, True)


def test_token_ids_batches_choices_and_tools():
    assert (size(prompt=[1, 2, 3]).token_ids, size(prompt=[1, 2, 3]).prompts) == (3, 1)
    assert size(input_ids=[7] * 200_000).token_ids == 200_000
    batch = size(prompt=[[1, 2], [3]], n=3)
    assert (batch.token_ids, batch.prompts, batch.choices) == (3, 2, 6)
    assert size(input=["a", "b"]).prompts == 2
    assert size(messages=message("a") * 2).prompts == 1
    assert size(prompt="", tools=[{"description": "word" * 100}]).text > 100
    assert (size(prompt="", n=-5).choices, size(prompt="", n=10**9).choices) == (1, 10_000)


def test_ollama_streams_unless_told_not_to():
    assert read_prompt(b"{}", "/api/chat").stream
    assert not read_prompt(b'{"stream": false}', "/api/chat").stream
    assert read_prompt(b"{}", "/v1/completions").stream is False
    assert read_prompt(b"?", "/v1/completions").stream is None


KEYS = st.sampled_from(
    [
        "messages",
        "prompt",
        "input",
        "n",
        "max_tokens",
        "type",
        "images",
        "options",
        "stream",
        "model",
    ]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=10,
)


@given(st.dictionaries(KEYS, JSON))
def test_any_json_gives_a_sane_size(body):
    read = size(**body)
    assert min(read.text, read.non_ascii, read.media, read.token_ids, read.choices - 1) >= 0
    assert read.max_tokens is None or read.max_tokens > 0


def test_half_an_emoji_spoils_nothing():
    assert size(prompt="cut \ud83d", max_tokens=5).max_tokens == 5


def test_less_common_shapes():
    assert size(text="x", sampling_params={"ignore_eos": True}).runs_to_cap
    assert size(query="", items=["word" * 100]).text == 100
    assert size(prompt=["a"] * 60_000).choices == size(prompt=["a"] * 40_000).choices


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/generate"])
@pytest.mark.parametrize(
    ("given", "read"), [(-3, -3), (0, 0), ("5", 5), (5.0, 5), ("x", None), (2**70, None)]
)
def test_the_bodys_own_priority_and_tier(path, given, read):
    body = json.dumps({"messages": message("a"), "priority": given, "service_tier": "flex"})
    prompt = read_prompt(body.encode(), path)
    assert (prompt.priority, prompt.service_tier) == (read, "flex")


@pytest.mark.parametrize("length", [1, 1000])
@pytest.mark.parametrize("indent", [None, 1])
def test_each_list_of_token_ids_is_a_prompt(length, indent):
    body = json.dumps({"prompt": [[1234] * length] * 128, "n": 2, "max_tokens": 9}, indent=indent)
    read = read_prompt(body.encode(), "/v1/completions").size
    assert (read.token_ids, read.prompts, read.choices) == (128 * length, 128, 256)


@pytest.mark.parametrize(
    ("body", "choices"),
    [
        ({"prompt": ["a," * 51_000]}, 1),
        ({"prompt": ['a","' * 200] * 100}, 100),
        ({"prompt": "a", "best_of": 4}, 1),
        ({"messages": [message("a")] * 3, "n": 2}, 6),
        ({"messages": [message("a")] * 3000}, 3000),
        ({"messages": message("a") * 9000, "n": 2}, 2),
        ({"messages": message("a"), "documents": ["a", "b"]}, 1),
        ({"instances": [{"text": "a"}] * 3, "parameters": {}}, 3),
        ({"input_embeds": [[0.5, 1.5]] * 3}, 1),
        ({"input_embeds": [[[0.5, 1.5]] * 3] * 2}, 2),
    ],
    ids=range(10),
)
def test_choices_are_the_sequences_generated(body, choices):
    assert size(**body).choices == choices


Q, D = "word" * 100, ["word" * 10] * 3
PLAIN = {"type": "text", "data": Q}


@pytest.mark.parametrize(
    ("path", "body", "tokens"),
    [
        ("/v1/embeddings", {"input": D}, 30),
        ("/v2/embed", {"texts": D, "max_tokens": 9}, 30),
        ("/encode", {"text": D}, 30),
        ("/invocations", {"input": D}, 30),
        ("/v1/rerank/", {"query": Q, "documents": D}, 330),
        ("/v2/rerank", {"query": Q, "documents": [{"text": text} for text in D]}, 330),
        ("/score", {"text_1": Q, "text_2": D}, 330),
        ("/score", {"data_1": [Q] * 3, "data_2": D}, 330),
        ("/v1/score", {"queries": [Q], "items": D}, 330),
        ("/generative_scoring", {"query": Q, "items": D}, 330),
        ("/v1/decisions", {"input": Q, "questions": [{"question": text} for text in D]}, 330),
        ("/v1/systemone", {"state": Q, "questions": dict(zip("abc", D, strict=True))}, 330),
    ],
    ids=range(12),
)
def test_embedding_and_scoring_generate_nothing(path, body, tokens):
    read = size(path, **body)
    assert (read.text, read.prompts, read.choices, read.generates) == (tokens, 3, 1, False)
    ticket = Ticket(size=read)
    ticket.cost = CostModel().estimate(ticket)
    assert ticket.cost.output == ticket.longest_output == 0


def test_a_prompt_that_the_engine_will_cut():
    read = size(prompt=[Q, Q], truncate_prompt_tokens=20)
    assert read.text + read.token_ids == 40


@pytest.mark.parametrize("length", [9000, 1 << 20])
@pytest.mark.parametrize(
    "shape",
    [
        lambda data: {"messages": message([{"inline_data": {"data": data}}])},
        lambda data: {"messages": message([{"image": {"source": {"bytes": data}}}])},
        lambda data: {"prompt": "Describe", "image": data},
        lambda data: {"inputs": f"![](data:image/png;base64,{data}) What is it?"},
        lambda data: {"input": [{"image": data}]},
        lambda data: {"instances": [{"b64": data}]},
        lambda data: {"picture": data},
    ],
)
def test_base64_in_any_shape_is_no_text(shape, length):
    data = random.Random(1).randbytes(length)
    for encode in (base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes):
        body = json.dumps(shape(encode(data).decode())).replace("/", "\\/")
        read = read_prompt(body.encode(), "/").size
        assert 1000 <= read.text + read.media < 1100


@pytest.mark.parametrize(
    "piece",
    [
        lambda rng: f"src/Module{rng.randrange(999)}/some_file\n",
        lambda rng: rng.choice(["Paris\n", "OSLO\n", "NewYork\n"]),
        lambda rng: rng.choice(["getUserName", "setItemCount", "isReady"]),
        lambda rng: "".join(rng.choices("ACGT", k=60)) + "\n",
        lambda rng: rng.randbytes(20).hex().upper(),
        lambda rng: base64.b64encode(rng.randbytes(9)).decode() + "\n",
    ],
)
@pytest.mark.parametrize("pieces", [2000, 30_000])
def test_text_with_no_spaces_is_no_image(piece, pieces):
    rng = random.Random(1)
    text = "".join(piece(rng) for _ in range(pieces))
    assert size(prompt=text).text == pytest.approx(len(text) / 4, rel=0.05)


@pytest.mark.parametrize("sample", [b"\0", b"\xff", b"\x80", b"\1\0\0\0\xff\xff", b"\x10\x80\xf0"])
def test_silence_and_flat_colour_are_no_text(sample):
    read = size(input=base64.b64encode(sample * 200_000).decode())
    assert (read.text < 100, read.media) == (True, 1000)


@pytest.mark.parametrize("pixel", [200, 0.5])
@pytest.mark.parametrize("images", [1, 3])
def test_an_array_of_pixels_is_an_image(pixel, images):
    read = size(instances=[[[[pixel] * 3] * 64] * 64] * images)
    assert (read.media, read.token_ids, read.choices) == (1000 * images, 0, images)


def test_a_body_with_infinity_in_it_keeps_its_options():
    body = json.dumps({"prompt": "a", "top_p": float("inf"), "n": 2, "service_tier": "flex"})
    read = read_prompt(body.encode(), "/")
    assert (read.size.choices, read.service_tier) == (2, "flex")


def token_ids(lists, each):
    rng = random.Random(1)
    return [rng.choices(range(10_000, 99_999), k=each) for _ in range(lists)]


@pytest.mark.parametrize(
    "prompts",
    [lambda: token_ids(128, 512), lambda: [f"{'Shared words. ' * 700}{n}" for n in range(128)]],
)
def test_an_ordinary_batch_is_read_the_same_when_compressed(prompts):
    body = json.dumps({"prompt": prompts(), "model": "m", "max_tokens": 1000}).encode()
    plain, packed = (
        read_prompt(body, "/").size,
        read_prompt(gzip.compress(body, 1), "/", "gzip").size,
    )
    assert packed.text == pytest.approx(plain.text, rel=0.001)
    assert (replace(packed, text=plain.text), plain.choices) == (plain, 128)


@pytest.mark.parametrize("encoding", ["", "gzip"])
def test_a_body_past_the_bounds_keeps_the_options_at_its_ends(encoding):
    options = {"n": 2, "max_tokens": 9, "service_tier": "flex", "stream": True}
    fields = {"model": "m", "system": '"n": 7', "prompt": token_ids(1, 5000) * 150, **options}
    body = json.dumps(fields).encode()
    read = read_prompt(gzip.compress(body, 1) if encoding else body, "/", encoding)
    assert (read.model, read.service_tier, read.stream) == ("m", "flex", True)
    assert (read.size.choices, read.size.max_tokens, read.size.text > 750_000) == (2, 9, True)


def test_text_around_base64_is_still_text():
    data = base64.b64encode(random.Random(1).randbytes(3000)).decode()
    assert size(prompt="word " * 4000 + data + " word" * 4000).text == pytest.approx(11_000, abs=9)


WORDS = json.dumps({"messages": message("word " * 20_000), "max_tokens": 5}).encode()


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", gzip.compress),
        (" X-GZIP", lambda body: gzip.compress(body[:99]) + gzip.compress(body[99:])),
        ("deflate", zlib.compress),
        ("zstd", lambda body: pytest.importorskip("zstandard").compress(body)),
        ("gzip", bytes),
        ("identity", bytes),
    ],
)
def test_a_compressed_body_costs_what_the_plain_one_does(encoding, compress):
    path = "/v1/chat/completions"
    assert read_prompt(compress(WORDS), path, encoding) == read_prompt(WORDS, path)


def test_past_the_limit_of_inflating_the_rest_is_inferred():
    body = gzip.compress(json.dumps({"prompt": "word " * 4_000_000}).encode())
    assert read_prompt(body, "/", "gzip").size.text == pytest.approx(5_000_000, rel=0.1)


def test_an_upload_counts_its_files_and_fields():
    fields = {"model": "whisper", "stream": "true", "prompt": Q, "max_completion_tokens": "7"}
    body = httpx.Request("POST", "/", data=fields, files={"file": b"\xff\r\n--" * 50_000}).read()
    prompt = read_prompt(body, "/v1/audio/transcriptions")
    assert (prompt.model, prompt.stream) == ("whisper", True)
    assert (prompt.size.text, prompt.size.media, prompt.size.max_tokens) == (100, 1000, 7)


@pytest.mark.parametrize("ascii_only", [False, True])
@pytest.mark.parametrize("lines", [1000, 400_000])
def test_a_text_and_an_image_count_the_same_decoded_or_measured(ascii_only, lines):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + IMAGE}}
    text = {"type": "text", "text": 'Say "語" 😀\n' * lines}
    body = json.dumps({"messages": message([image, text]), "n": 2}, ensure_ascii=ascii_only)
    read = read_prompt(body.encode(), "/").size
    assert (read.media, read.prompts, read.choices) == (1000, 1, 2)
    assert (read.text, read.non_ascii) == pytest.approx(rough_tokens(text["text"]), rel=0.01)


RUNS = st.lists(st.tuples(st.sampled_from('a "\\語\n,'), st.sampled_from([1, 2, 1700])), max_size=4)
STRINGS = RUNS.map(lambda runs: "".join(character * times for character, times in runs))


@given(st.lists(STRINGS, max_size=4), st.integers(7, 5000), st.booleans())
def test_an_outline_keeps_short_strings_and_measures_long_ones(strings, block, ascii_only):
    body = json.dumps(strings, ensure_ascii=ascii_only).encode()
    outline = Outline((body[i : i + block] for i in range(0, len(body), block)), 99)
    assert json.loads(outline.json) == [string * (len(string) < 1000) for string in strings]
    long = "".join(string for string in strings if len(string) > 1000)
    assert outline.left_out.text == pytest.approx(len(long) / 4, rel=0.02)


@pytest.mark.parametrize(
    ("options", "floor", "choices"),
    [
        ({"min_tokens": 50}, 50, 1),
        ({"sampling_params": {"min_new_tokens": "50", "beam_width": 4, "n": 2}}, 50, 4),
        ({"min_tokens": 10**12, "beam_width": -1}, 0, 1),
        ({"n_cmpl": 3}, 0, 3),
    ],
)
def test_the_least_output_and_the_beams(options, floor, choices):
    read = size(prompt="a", **options)
    assert (read.min_tokens, read.choices) == (floor, choices)


@pytest.mark.parametrize(
    ("path", "body", "tokens"),
    [
        ("/completion", {"prompt": [1, Q, 2], "n_predict": 9}, 101),
        ("/infill", {"input_prefix": Q, "input_suffix": Q, "input_extra": [{"text": Q}]}, 300),
        ("/embedding", {"content": Q}, 100),
        ("/api/generate", {"prompt": Q, "system": Q, "context": [1] * 50}, 250),
        ("/chat", {"messages": [{"from": "", "value": Q}]}, 100),
        ("/v1/messages", {"messages": message([{"type": "document", "source": PLAIN}])}, 101),
    ],
    ids=range(6),
)
def test_the_requests_of_other_servers(path, body, tokens):
    read = size(path, **body)
    assert read.text + read.token_ids + read.media == pytest.approx(tokens, abs=1)
    assert (read.prompts, read.generates) == (1, path != "/embedding")
