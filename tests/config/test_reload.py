import pytest

from asgi_admission import Settings
from asgi_admission.config.reload import Watcher, changes, with_live_changes
from asgi_admission.config.settings import SettingsError


@pytest.fixture
def watcher(file):
    file.write_text("max_queue = 1\nmax_concurrent = 10\n")
    watcher = Watcher(file, {"queue_timeout": 9})
    assert polls(watcher, 4) == [None, None, 1, None]
    return watcher


def polls(watcher, count):
    results = [watcher.poll() for _ in range(count)]
    return [each.max_queue if isinstance(each, Settings) else each for each in results]


def test_a_change_counts_once_and_when_three_reads_agree(watcher, file):
    assert polls(watcher, 3) == [None] * 3
    file.write_text("max_queue = 2\n")
    assert polls(watcher, 2) == [None] * 2
    file.write_text("max_queue = 3\nqueue_timeout = 1\n")
    assert polls(watcher, 2) == [None] * 2
    settings = watcher.poll()
    assert (settings.max_queue, settings.queue_timeout) == (3, 9)
    file.touch()
    assert polls(watcher, 3) == [None] * 3


def test_an_editors_rename(watcher, file):
    file.rename(file.with_suffix(".old"))
    assert watcher.poll() is None
    file.with_suffix(".new").write_text("max_queue = 2\n")
    file.with_suffix(".new").rename(file)
    assert polls(watcher, 4) == [None, None, 2, None]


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
    assert polls(watcher, 4) == [None, None, 2, None]


@pytest.mark.parametrize(
    ("text", "cause"),
    [(None, "No such file"), ("", "is empty"), ("\ufeff# a\r\n\n", "is empty"), ("a =\n", "TOML")],
)
def test_a_bad_file_gives_its_error_once_and_its_return_is_reported(watcher, file, text, cause):
    good = file.read_text()
    file.unlink() if text is None else file.write_text(text)
    [error] = filter(None, polls(watcher, 6))
    assert isinstance(error, SettingsError)
    assert cause in str(error)
    file.write_text(good)
    assert polls(watcher, 4) == [None, None, 1, None]


def test_a_file_that_was_empty_at_the_start_can_be_put_back_until_it_has_held_a_setting(file):
    file.write_text("# nothing yet\n")
    watcher, results = Watcher(file, {}), []
    for text in ("max_queue =", "# nothing yet\n", "max_queue = 1", "# nothing yet\n"):
        file.write_text(text)
        results.append(polls(watcher, 3)[-1])
    assert list(map(type, results)) == [SettingsError, int, int, SettingsError]


def test_a_default_that_is_written_out_is_no_change(from_file):
    plain = from_file("[classes.a]\n[tenants.t]")
    written = 'policy = "adaptive"\nmax_body = "128MiB"\n[classes.a]\npriority = 0\n[tenants.t]'
    assert changes(plain, from_file(written)) == ([], [])


def test_only_live_changes_are_taken():
    old = Settings(policy="fifo", max_body="1MiB", classes={"a": {}, "b": {}}, max_queue=1)
    new = Settings(log="stdout", classes={"b": {}, "a": {}}, max_queue=1, tenants={"t": {}})
    assert changes(old, new) == (["policy", "classes", "tenants"], ["max_body", "log"])
    taken = with_live_changes(old, new)
    assert changes(taken, new) == ([], ["max_body", "log"])
    assert changes(old, taken) == (["policy", "classes", "tenants"], [])
