import io
import subprocess
import sys

import pytest

from asgi_admission.cli import main

FILE = """
shared = "redis://:hush@localhost/0"
admin_token = "hush"
cache_tokens = "off"
classify = "no_such_hooks:classify"
[classes.batch]
queue_timeout = "1h"
[tenants.search]
weight = 4
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a.toml").write_text(FILE)
    return tmp_path / "a.toml"


def test_it_shows_values_sources_and_warnings(file, monkeypatch, capsys):
    monkeypatch.setenv("ADMISSION_CLASSES__BATCH__PRIORITY", "10")
    monkeypatch.setenv("ADMISSION_MAX_QUEU", "1")
    assert main(["check", str(file)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "max_queue = 16384 # default" in text
    assert 'shared = "redis://:***@localhost/0" # file' in text
    assert "[classes.batch] priority = 10 # environment queue_timeout = 3600s # file" in text
    for subject in ("ADMISSION_MAX_QUEU is", "[tenants.search] weight", "ADMISSION_CLASSIFY"):
        assert f"Warning: {subject}" in text
    assert "hush" not in text


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "max_concurrent = (from the engine, else found, starting at 8) # default"),
        ("", 'policy = "adaptive" # default'),
        ("", "cached_weight = 0.1 # default"),
        ("shared = 'redis://localhost'", "max_concurrent = (from the engine, else 8) # default"),
        ("[classes.default]\npriority = 0", "[classes.default] priority = 0 # file"),
        ("observe = true", "It only observes"),
    ],
)
def test_it_says_what_a_value_means(file, capsys, text, said):
    file.write_text(text)
    assert main(["check", str(file)]) == 0
    assert said in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("more", "cause"),
    [("wieght = 1", "The nearest is weight"), ("[consumers.a]\nkind = 'x'", "[consumers.a]")],
)
def test_a_bad_file_exits_with_2(file, capfd, more, cause):
    file.write_text(FILE + more)
    assert main(["check", str(file)]) == 2
    out, err = capfd.readouterr()
    assert (out, str(file) in err, cause in err) == ("", True, True)


@pytest.mark.parametrize(
    ("typed", "status"),
    [
        *((key, 0) for key in (b"test", b"\xef\xbb\xbftest\r\n", b'"test"\n', b"Bearer test\n")),
        *((key, 2) for key in (b"\n", b"test\ntest\n", b"\xff", b"key-9f86d081884c")),
    ],
)
def test_it_digests_a_key(monkeypatch, capfd, typed, status):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed)))
    assert main(["check", "--digest"]) == status
    assert capfd.readouterr().out == ("" if status else "key-9f86d081884c\n")


def test_it_needs_no_extra(file, monkeypatch):
    monkeypatch.setenv("ADMISSION_CONFIG", str(file))
    program = (
        "import sys; sys.modules.update(rich=None, uvicorn=None, redis=None)\n"
        "from asgi_admission.cli import main; sys.exit(main(['check']))"
    )
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert "[classes.batch]" in run.stdout
