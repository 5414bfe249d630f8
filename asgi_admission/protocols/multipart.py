"""The fields of a `multipart/form-data` body, without a copy of its files."""

import re
from collections.abc import Iterator

from .large_json import BLOCK

_MAX_PARTS = 64
_MAX_HEADERS = 2 << 10
_MAX_FIELD = 4 << 10
_DELIMITER = re.compile(rb"(--[ -~]{1,70})\r\n")
_HEADERS_END = re.compile(rb"\r\n\r\n")
_NAME = re.compile(rb'; *name="?([\w\[\]]+)')


def read_form(body: memoryview) -> tuple[dict[str, str], int] | None:
    """The start of each text field, and the number of files. None if it is no form."""
    if (first := _DELIMITER.match(body)) is None:
        return None
    fields, files = {}, 0
    for part in _parts(body, first[1]):
        if blank_line := _HEADERS_END.search(part, 0, _MAX_HEADERS):
            headers = bytes(part[: blank_line.start()])
            if b"filename" in headers:
                files += 1
            elif name := _NAME.search(headers):
                value = part[blank_line.end() :][:_MAX_FIELD]
                fields[name[1].decode()] = str(value, errors="replace")
    return (fields, files) if fields or files else None


def _parts(body: memoryview, delimiter: bytes) -> Iterator[memoryview]:
    start = at = len(delimiter)
    delimiter, parts = b"\r\n" + delimiter, 0
    while at < len(body) and parts < _MAX_PARTS:
        end = bytes(body[at : at + BLOCK + len(delimiter)]).find(delimiter)
        if end < 0:
            at += BLOCK
        else:
            yield body[start : at + end]
            start = at = at + end + len(delimiter)
            parts += 1
