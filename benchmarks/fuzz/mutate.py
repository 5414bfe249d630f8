"""Adds a JSON field. Blind changes of bytes seldom get past the decoder, which is native code."""

import re
from pathlib import Path

import asgi_admission.protocols

_SOURCE = b"".join(
    f.read_bytes() for f in sorted(Path(*asgi_admission.protocols.__path__).glob("*.py"))
)
# Whatever the readers might look for: their strings, and the fields of their structs.
_WORDS = sorted({a or b for a, b in re.findall(rb'"([\w.]+)"|\n    (\w+): ', _SOURCE)})
_ODD_VALUES = (
    *(b"null", b"true", b"false", b"0", b"1", b"-1", b"404", b"1.5", b"1e308", b"1e999", b"NaN"),
    *(b"9" * 30, b"9" * 4400, b"[]", b"{}", b"[" * 1100 + b"]" * 1100),
    *(b'""', b'"7"', b'"inf"', b'"nan"', b'"\\ud83d"', b'"\xff"', '"é\u2028字"'.encode()),
    b'"data:image/png;base64,AAAA"',
)


def with_another_field(data, rng):
    # The last field of a name wins, so one at an object's end also replaces.
    ends = [found.start() for found in re.finditer(rb"[^{]\}", data)]
    if not ends:
        return data
    at = rng.choice(ends) + 1
    names = re.findall(rb'"(\w+)"\s*:', data)
    name = rng.choice(names if names and rng.random() < 0.5 else _WORDS)
    return b'%s,"%s":%s%s' % (data[:at], name, _value(rng), data[at:])


def _value(rng):
    kind = rng.random()
    if kind < 0.2:
        return b'{"%s":%s}' % (rng.choice(_WORDS), _value(rng))
    if kind < 0.35:
        return b"[%s,%s]" % (_value(rng), _value(rng))
    return b'"%s"' % rng.choice(_WORDS) if kind < 0.55 else rng.choice(_ODD_VALUES)
