"""The logs that a command is given: read with a progress bar, and accounted for in plain words."""

import argparse
import contextlib
import importlib.util
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..telemetry.entries import LogEntry
from ..telemetry.reader import InputAccount, read_entries
from .errors import CommandError
from .wording import counted

_BATCH = 250  # few enough to stay in the processor's cache
_TO_TEXT = "Unpack any compression but gzip first, with xzcat or the like."
_TO_LINES = (
    "Each entry must end a line, as the middleware writes it. Split one large JSON document: an "
    "array with jq -c '.[]', Loki's answer with jq -r '.data.result[].values[][1]', or "
    "CloudWatch's with jq -c '.events[]'. If another key holds the line, use jq -r '.KEY'."
)


def add_files_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="logs, in any order; - for standard input"
    )


class Logs:
    """They can be read once, and only then is the `account` complete."""

    def __init__(self, names: Sequence[str]) -> None:
        # A file that two patterns match is still read once.
        self._names = {os.path.realpath(name): name for name in names}.values()
        self.account = InputAccount()

    def __iter__(self) -> Iterator[LogEntry]:
        return itertools.chain.from_iterable(self.batches())

    def batches(self) -> Iterator[list[LogEntry]]:
        """Each is good only until the next is asked for."""
        try:
            sizes = {name: 0 if name == "-" else os.path.getsize(name) for name in self._names}
            with _progress_bar(sum(sizes.values())) as show_progress:
                earlier_bytes = 0
                for name, size in sizes.items():
                    file: Any  # typeshed does not know that standard input can peek
                    with sys.stdin.buffer if name == "-" else open(name, "rb") as file:
                        entries = read_entries(name, file, self.account)
                        while batch := list(itertools.islice(entries, _BATCH)):
                            yield batch
                            batch.clear()
                            show_progress(earlier_bytes + (size and file.tell()))
                    earlier_bytes += size
        except OSError as error:
            name = error.filename or "the log"
            raise CommandError(f"cannot read {name}: {error.strerror or error}") from None
        # An empty log is no error, but another program's is.
        if self.account.lines == self.account.skipped_lines > 0:
            lines = counted(self.account.lines, "line")
            raise CommandError(
                f"found no entry of the admission log in {lines}. {_TO_TEXT} {_TO_LINES}", 1
            )


def _progress_bar(total: int) -> contextlib.AbstractContextManager[Callable[[float], None]]:
    if not sys.stderr.isatty() or importlib.util.find_spec("rich") is None:
        return contextlib.nullcontext(lambda _done: None)
    from .drawing import progress_bar

    return progress_bar("Reading", total or None)


def lines_read(account: InputAccount) -> str:
    read = f"Read {counted(account.lines, 'line')}, skipped {account.skipped_lines:,}"
    return read + (" (other output, or damaged)." if account.skipped_lines else ".")


def doubts_about(account: InputAccount) -> Iterator[str]:
    if count := account.lines_with_bad_fields:
        yield f"Ignored unusable fields in {counted(count, 'line')}."
    for name in account.damaged_files:
        yield f"{name} is cut short or damaged; read up to there."
    for name in account.files_without_entries:
        yield f"{name} has no entry of the admission log. {_TO_TEXT}"
