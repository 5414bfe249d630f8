"""The reply reader never raises, and its facts do not depend on where the chunks are cut.

An input is one byte each for the content type, the encoding and the cuts, and then the body.
"""

import gzip
import itertools
import random
import re

from asgi_admission.protocols.reply import ReplyReader

from .recordings import RECORDINGS

CONTENT_TYPES = ("text/event-stream", "application/x-ndjson", "application/json")
_PLAIN, _COMPRESSED, _SAID_TO_BE_COMPRESSED = range(3)


def seeds():
    for position, recording in enumerate(RECORDINGS):
        content_type = dict(recording["headers"])["content-type"].partition(";")[0]
        head = bytes([CONTENT_TYPES.index(content_type), position % 2, position])
        chunks = [chunk.encode() for chunk in recording["chunks"]]
        yield head + b"".join(chunks)
        # Short ones run faster. An event of several lines shows a CRLF that is read as two ends.
        yield from (head + chunk for chunk in chunks[1:2] + chunks[-3:])
        if content_type == "text/event-stream":
            folded = b"".join(chunks[-3:]).replace(b',"', b',\ndata: "', 1)
            yield head + folded.replace(b"\n", b"\r\n")
    yield bytes([0, _SAID_TO_BE_COMPRESSED, 0]) + gzip.compress(b"data: [DONE]\n\n", mtime=0) * 2


def check(data):
    if len(data) < 3:
        return
    content_type, packing, body = CONTENT_TYPES[data[0] % 3], data[1] % 3, data[3:]
    rng = random.Random(data[2])
    whole = facts_of([body], content_type)
    for count in whole["counts"]:
        assert count is None or (type(count) is int and count >= 0), whole
    assert len(whole["response_id"] or "") <= 200, whole
    if packing == _SAID_TO_BE_COMPRESSED:  # how much is read before a fault depends on the cuts
        facts_of(_cut(body, rng), content_type, "gzip")
        return
    if packing == _COMPRESSED:
        in_pieces = facts_of(_cut(gzip.compress(body, 1), rng), content_type, "gzip")
    else:
        in_pieces = facts_of(_cut(body, rng), content_type)
    assert in_pieces == whole, f"{in_pieces} in pieces, {whole} whole"


def facts_of(chunks, content_type, encoding=""):
    reader = ReplyReader(content_type, encoding)
    for chunk in chunks:
        reader.feed(chunk)
    reader.close()
    facts, usage = reader.facts, reader.facts.reported()
    counts = (usage.prompt_tokens, usage.completion_tokens, usage.reasoning_tokens)
    flags = ("recognised", "has_output", "ended", "failed", "error_type", "response_id")
    return {
        "counts": (*counts, usage.cached_tokens, facts.estimated_output()),
        "finish_reason": usage.finish_reason,
        **{name: getattr(facts, name) for name in flags},
    }


def _cut(body, rng):
    """Anywhere, but mostly beside the ends of lines. Some pieces are empty."""
    line_ends = [found.start() for found in re.finditer(rb"[\r\n]", body)] or [0]
    cuts = [rng.randint(0, len(body)) for _ in range(rng.randrange(8))]
    cuts += [rng.choice(line_ends) + rng.randrange(2) for _ in range(rng.randrange(24))]
    edges = [0, *sorted(cuts), len(body)]
    return [body[start:end] for start, end in itertools.pairwise(edges)]
