"""The logs that a command is given: read with a progress bar, and with errors in plain words."""

import argparse
import contextlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence

from ..telemetry.entries import LogEntry
from ..telemetry.reader import InputAccount, LogReader
from .errors import CommandError
from .wording import counted

_NO_ENTRY = (
    "Each must end a line, as the middleware writes it. Unpack any compression but gzip first, "
    "with xzcat or the like. Split one large JSON document: an array with jq -c '.[]', Loki's "
    "answer with jq -r '.data.result[].values[][1]', or CloudWatch's with jq -c '.events[]'. "
    "If another key holds the line, use jq -r '.KEY'."
)


def add_files_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="logs, in any order; - for standard input"
    )


def read_logs(names: Sequence[str]) -> tuple[Iterator[LogEntry], InputAccount]:
    """The entries, and an account of the lines, which is complete once all have been taken."""
    with _naming_the_file():
        reader = LogReader(names)
    return _entries(reader), reader.account


def require_entries(account: InputAccount) -> None:
    """An empty log is no error, but another program's is."""
    if account.lines and account.lines == account.skipped_lines:
        lines = counted(account.lines, "line")
        raise CommandError(f"found no entry of the admission log in {lines}. {_NO_ENTRY}", 1)


@contextlib.contextmanager
def _naming_the_file() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        name = error.filename or "the log"
        raise CommandError(f"cannot read {name}: {error.strerror or error}") from None


def _entries(reader: LogReader) -> Iterator[LogEntry]:
    with _naming_the_file():
        if not sys.stderr.isatty() or importlib.util.find_spec("rich") is None:
            yield from reader.entries()
            return
        from .drawing import progress_bar

        with progress_bar("Reading", reader.total_bytes or None) as show_progress:
            yield from reader.entries(show_progress)
