import math
import os
import shutil
import signal
import struct
import subprocess
import sys

import pytest

from asgi_admission.stores.base import Change, Forgotten, MemoryShare, digest
from asgi_admission.stores.file import MUTEX, QUOTAS, Descriptor
from asgi_admission.stores.records import UnknownFormat, encode
from tests.processes import ROOT, eventually

from .members import Wakes, ask, entry, release, take

FORKING_HOLDER = """
import os, sys
from tests.stores.members import Members, Wakes, entry

store = Members(sys.argv[1]).join(entry())
Wakes(store)
store.beat([], b"note", b"report")
if os.fork() == 0:
    store.close()
    print("forked", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def directory(in_files, tmp_path):
    return tmp_path / "shared store"


def share(available, card="gpu", read_at=2.0, promised=0, untaken=0, taken_at=-math.inf):
    return MemoryShare(frozenset([card]), available, read_at, promised, untaken, taken_at)


def test_a_killed_holder_is_swept_though_its_forked_child_lives(in_files, directory):
    survivor = in_files.join()
    (directory / "somebody's.note").touch()
    files = set(directory.iterdir())
    command = [sys.executable, "-W", "ignore", "-c", FORKING_HOLDER, in_files.url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as holder:
        assert holder.stdout.readline() == b"forked\n"
        assert ask(survivor, entry()) == ["permit"]
        holder.send_signal(signal.SIGKILL)
        holder.wait()
        assert ask(survivor, entry()) == ["granted"]
        assert set(directory.iterdir()) == files


def test_a_mutex_that_is_never_let_go_is_a_timeout(in_files, directory):
    store = in_files.join(timeout=0.05)
    with Descriptor(directory / MUTEX, os.O_RDONLY) as frozen:
        assert frozen.try_lock()
        for call in (store.census, lambda: take(store), lambda: store.beat([], b"", None)):
            with pytest.raises(TimeoutError):
                call()
    assert ask(store, entry()) == ["granted"]


@pytest.mark.parametrize("deleted", ["directory", "*.record", "*.bell"])
def test_deleted_files_mean_forgotten_until_the_next_join(in_files, directory, deleted):
    a, b = in_files.join(), in_files.join()
    wakes, first = Wakes(b), take(a)
    if deleted == "directory":
        shutil.rmtree(directory)
    for path in directory.glob(deleted):
        path.unlink()
    with pytest.raises(Forgotten):
        a.beat([first], b"", None)
    with pytest.raises(Forgotten):
        b.settle(Change())
    a.join([first])
    b.join([])
    wakes.expect()  # it listens at the new pipe
    assert ask(b, entry()) == ["permit"]
    release(a, first)
    wakes.expect()


def test_a_later_format_is_an_error_while_its_writer_lives(in_files, directory):
    store = in_files.open()
    with Descriptor(directory / "admission-newer.record", os.O_RDWR | os.O_CREAT) as record:
        assert record.try_lock()
        record.overwrite(encode({"format": 2, "pool": []}))
        with pytest.raises(UnknownFormat, match="format 2"):
            store.join([])
    store.join([])
    assert not (directory / "admission-newer.record").exists()


def test_a_record_of_many_tenants_is_read_whole(in_files):
    in_files.join(*(entry(str(number)) for number in range(2000)))
    assert in_files.join().census().permits == 2000


def test_the_files_of_full_quotas_are_removed(in_files, directory):
    store = in_files.join()
    store.charge("in debt", 1000, 1)
    for number in range(50):
        store.charge(str(number), 1, 600)
    eventually(lambda: store.beat([], b"", None) or len(os.listdir(directory / QUOTAS)) == 1)
    assert not store.charge("in debt", 1, 1)[0]


@pytest.mark.parametrize("content", [b"", struct.pack("<ddd", -5, 1e15, 2e15)])
def test_a_quota_left_by_a_kill_or_from_before_a_reboot_is_full(in_files, directory, content):
    store = in_files.open()
    store.charge("x", 1000, 10)
    (directory / QUOTAS / digest("x")).write_bytes(content)
    assert store.charge("x", 4, 10) == (True, 6)


def test_one_process_evicts_at_a_time(in_files):
    a, b = in_files.join(), in_files.join()
    with a.eviction_turn() as first, b.eviction_turn() as second:
        assert (first, second) == (True, False)
    with b.eviction_turn() as later:
        assert later


def test_memory_promised_on_a_card_counts_in_every_pool(in_files):
    a, b, elsewhere = (in_files.join(pool=pool, permits=None) for pool in "abc")
    assert ask(a, entry(memory=60), entry(memory=41, permits=0), memory=share(100)) == [
        "granted",
        "memory",
    ]
    answer = b.settle(Change(memory=share(100), ask=[entry(memory=40), entry(memory=1)]))
    assert answer.decisions == ["granted", "memory"]
    assert (answer.promised_elsewhere, answer.untaken_elsewhere) == (60, 60)
    assert ask(b, entry(memory=None)) == ["granted"]
    assert ask(elsewhere, entry(memory=100), memory=share(100, card="another")) == ["granted"]


def test_memory_taken_since_our_reading_still_counts(in_files):
    a, b = (in_files.join(permits=None) for _ in range(2))
    a.settle(Change(memory=share(0, promised=60, untaken=10, taken_at=5.0)))
    assert ask(b, entry(memory=50), memory=share(100, read_at=4.0)) == ["memory"]
    assert ask(b, entry(memory=50), memory=share(60, read_at=6.0)) == ["granted"]


def test_a_place_on_the_card_keeps_its_memory_and_is_woken(in_files):
    holder, large, small = (in_files.join(pool=pool, permits=None) for pool in "abc")
    wakes = Wakes(large)
    holder.settle(Change(memory=share(50, promised=50, untaken=50)))
    assert ask(large, entry(memory=90), memory=share(100)) == ["memory"]
    assert ask(small, entry(memory=20), memory=share(100)) == ["memory"]
    holder.settle(Change(memory=share(100)))
    wakes.expect()
    assert ask(large, entry(memory=90)) == ["granted"]
