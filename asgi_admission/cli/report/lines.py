"""From a file's bytes to its lines, holding little of it at a time."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

MAX_LINE = 1 << 20  # far more than an entry takes
_GZIP = b"\x1f\x8b"
_OTHER_PACKINGS = {
    b"BZh9": "bzcat",
    b"\xfd7zX": "xzcat",
    b"\x28\xb5\x2f\xfd": "zstdcat",
    b"PK\x03\x04": "unzip -p",
    b"LPKS": "journalctl --file",
}


class DamagedFile(Exception):
    """A gzip file that is cut short or corrupt. The lines before that were good."""


def read_lines(file: BinaryIO) -> Iterator[str]:
    """Blank lines are left out, and one over `MAX_LINE` is given as an empty string."""
    stream: Any = file
    try:
        if stream.peek(2).startswith(_GZIP):
            stream = gzip.GzipFile(fileobj=stream)
        head = stream.peek(4)[:4]
        if unpacker := _OTHER_PACKINGS.get(head):
            raise OSError(
                f"it is neither text nor gzip. Pipe it in: {unpacker} FILE | ... report -"
            )
        # Rotation by truncating can leave zeros at the start, which are no sign of UTF-32.
        encoding = json.detect_encoding(head) if any(head) else "utf-8"
        with io.TextIOWrapper(stream, encoding, errors="replace") as text:
            yield from _bounded_lines(text)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DamagedFile from error


def _bounded_lines(text: io.TextIOWrapper) -> Iterator[str]:
    while line := text.readline(MAX_LINE):
        if len(line) == MAX_LINE and not line.endswith("\n"):
            while (rest := text.readline(MAX_LINE)) and not rest.endswith("\n"):
                pass
            yield ""
        elif line := line.lstrip("\0\ufeff \t\n"):
            yield line.removesuffix("\n")  # a space stays: the line may be part of a longer one
