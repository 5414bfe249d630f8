import sys

import pytest

from asgi_admission import Settings
from asgi_admission.config.reload import Watcher, changes, with_live_changes
from asgi_admission.config.settings import SettingsError


@pytest.fixture
def watcher(file):
    file.write_text("max_queue = 1\nmax_concurrent = 10\n")
    return Watcher(file, {"queue_timeout": 9})


def polls(watcher, count):
    results = [watcher.poll() for _ in range(count)]
    return [each.max_queue if isinstance(each, Settings) else each for each in results]


def test_a_change_counts_once_and_when_two_reads_agree(watcher, file):
    assert polls(watcher, 3) == [None] * 3
    file.write_text("max_queue = 2\n")
    assert watcher.poll() is None
    file.write_text("max_queue = 3\nqueue_timeout = 1\n")
    assert watcher.poll() is None
    settings = watcher.poll()
    assert (settings.max_queue, settings.queue_timeout) == (3, 9)
    file.touch()
    assert polls(watcher, 3) == [None] * 3


def test_an_editors_rename(watcher, file):
    file.rename(file.with_suffix(".old"))
    assert watcher.poll() is None
    file.with_suffix(".new").write_text("max_queue = 2\n")
    file.with_suffix(".new").rename(file)
    assert polls(watcher, 3) == [None, 2, None]


def test_a_config_maps_swap_even_after_a_change_of_directory(tmp_path, monkeypatch):
    for number in (1, 2):
        (tmp_path / f"v{number}").mkdir()
        (tmp_path / f"v{number}/a.toml").write_text(f"max_queue = {number}\n")
    (tmp_path / "..data").symlink_to("v1")
    (tmp_path / "a.toml").symlink_to("..data/a.toml")
    monkeypatch.chdir(tmp_path)
    watcher = Watcher("a.toml", {})
    monkeypatch.chdir("v1")
    (tmp_path / "next").symlink_to("v2")
    (tmp_path / "next").rename(tmp_path / "..data")
    assert polls(watcher, 3) == [None, 2, None]


@pytest.mark.parametrize(
    ("text", "cause"),
    [(None, "No such file"), ("", "is empty"), ("\ufeff# a\r\n\n", "is empty"), ("a =\n", "TOML")],
)
def test_a_bad_file_gives_its_error_once(watcher, file, text, cause):
    good = file.read_text()
    file.unlink() if text is None else file.write_text(text)
    [error] = filter(None, polls(watcher, 6))
    assert isinstance(error, SettingsError)
    assert cause in str(error)
    file.write_text(good)
    assert polls(watcher, 3) == [None, 1, None]


@pytest.mark.parametrize("half", ["max_queue = 1\n", "max_queue = 2\nmax_concurrent = 1"])
def test_a_file_that_looks_cut_short_needs_a_third_read(watcher, file, half):
    file.write_text(half)
    assert [watcher.poll() is None for _ in range(3)] == [True, True, False]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_a_slow_writer_is_waited_for_but_not_for_ever(watcher, file):
    with file.open("w", buffering=1) as writer:
        writer.write("max_concurrent = 2\n")
        assert polls(watcher, 10) == [None] * 10
        writer.write("max_queue = 5\n")
        assert polls(watcher, 20) == [None] * 19 + [5]


@pytest.mark.parametrize("text", ["", "max_queue = 1\n"])
def test_a_change_while_the_server_started_is_not_missed(from_file, file, text):
    in_force = from_file(text)
    assert polls(Watcher(file, {}, in_force), 3) == [None] * 3
    file.write_text("max_queue = 2\n")
    assert polls(Watcher(file, {}, in_force), 3) == [None, 2, None]


def test_only_live_changes_are_taken():
    old = Settings(policy="fifo", max_body="1MiB", classes={"a": {}, "b": {}}, max_queue=1)
    new = Settings(log="stdout", classes={"b": {}, "a": {}}, max_queue=1, tenants={"t": {}})
    assert changes(old, new) == (["policy", "classes", "tenants"], ["max_body", "log"])
    taken = with_live_changes(old, new)
    assert changes(taken, new) == ([], ["max_body", "log"])
    assert changes(old, taken) == (["policy", "classes", "tenants"], [])
    assert taken.model_fields_set == {"max_body", "classes", "max_queue", "tenants"}
