"""From the files named on the command line to entries, with a count of what was left out."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

from ..errors import CommandError
from .entry import Entry
from .figures import InputAccount
from .lines import DamagedFile, read_lines
from .parsing import parse_line
from .progress import progress_bar
from .wrappers import Unwrapper

_LINES_BETWEEN_UPDATES = 4096


class LogReader:
    def __init__(self, names: Sequence[str]) -> None:
        # A file that two patterns match is still read once.
        self._names = list({os.path.realpath(name): name for name in names}.values())
        self.account = InputAccount()

    @contextlib.contextmanager
    def entries(self) -> Iterator[Iterator[Entry]]:
        sizes = [_size(name) for name in self._names]
        with progress_bar(None if None in sizes else sum(filter(None, sizes))) as show_progress:
            yield self._read_all(sizes, show_progress)

    def _read_all(
        self, sizes: Sequence[int | None], show_progress: Callable[[int, int], None]
    ) -> Iterator[Entry]:
        earlier_bytes = 0
        for name, size in zip(self._names, sizes, strict=True):
            with _naming_the_file(name), _open(name) as file:
                for index, entry in enumerate(self._read(name, file)):
                    if index % _LINES_BETWEEN_UPDATES == 0:
                        position = file.tell() if size and not file.closed else 0
                        show_progress(earlier_bytes + position, self.account.lines)
                    self.account.lines += 1
                    if entry is None:
                        self.account.skipped_lines += 1
                    else:
                        self.account.lines_with_bad_fields += entry.has_bad_fields
                        yield entry
            earlier_bytes += size or 0

    def _read(self, name: str, file: BinaryIO) -> Iterator[Entry | None]:
        unwrapper = Unwrapper()
        try:
            for line in read_lines(file):
                if (whole := unwrapper.unwrap(line)) is not None:
                    yield parse_line(whole)
        except DamagedFile:
            self.account.damaged_files.append(name)
        yield from map(parse_line, unwrapper.unfinished())


def _size(name: str) -> int | None:
    """None for a pipe. A missing file is reported here, before any other is read."""
    if name == "-":
        return None
    with _naming_the_file(name):
        size = os.stat(name).st_size
    return size if os.path.isfile(name) else None


def _open(name: str) -> BinaryIO:
    return sys.stdin.buffer if name == "-" else open(name, "rb")


@contextlib.contextmanager
def _naming_the_file(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot read {name}: {error.strerror or error}") from None
