import re
import traceback

import pytest

from asgi_admission.config.sources import SettingsError
from asgi_admission.gpu.neighbours import Consumer, load_consumers
from tests.processes import ROOT

FILE = """\
[consumers.ollama]
kind = "ollama"
url = "http://127.0.0.1:11434"

[consumers.whisper]
kind = "systemd"
unit = "whisper-server.service"
user = true
restore_after = "10m"

[consumers.voice]
kind = "http"
url = "http://127.0.0.1:8766"
unload = "/api/unload"
busy = "/api/busy"
can_coexist_with = ["self"]
"""
VOICE = "http://127.0.0.1:8766"
CONSUMERS = (
    Consumer(name="ollama", kind="ollama", url="http://127.0.0.1:11434"),
    Consumer(
        name="whisper", kind="systemd", unit="whisper-server.service", user=True, restore_after=600
    ),
    Consumer(
        name="voice",
        kind="http",
        url=VOICE,
        unload=f"{VOICE}/api/unload",
        busy=f"{VOICE}/api/busy",
        can_coexist_with=frozenset({"self"}),
    ),
)


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "card.toml").write_bytes(text.encode(encoding))
        return load_consumers(tmp_path / "card.toml")

    return load


def test_the_file_in_the_manual_is_read(load):
    manual = (ROOT / "docs/neighbours.md").read_text()
    assert load(re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1]) == load(FILE) == CONSUMERS


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("[consumers.ollama]", "\ufeff[consumers.ollama]"),
        ("\n", "\r\n"),
        ("[consumers.", "[Consumers."),
        ("[consumers.voice]", "[CONSUMERS.voice]"),
        ('kind = "ollama"', 'KIND = " Ollama "'),
        ("restore_after", "Restore-After"),
        ('"10m"', "600"),
        (':8766"', ':8766/"'),
        ("http://", ""),
        ("http://", "HTTP://"),
        ('"/api/unload"', '"api/unload"'),
        ('"/api/busy"', '"127.0.0.1:8766/api/busy"'),
        ('["self"]', '"Self"'),
        ("true", '"True"'),
        ("true", "1"),
        ("true", '" yes "'),
        ('"whisper-server.service"', '" whisper-server.service "'),
    ],
)
def test_other_spellings_mean_the_same(load, usual, other):
    assert usual in FILE
    assert load(FILE.replace(usual, other)) == CONSUMERS


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ("unload =", "unlaod =", "[consumers.voice]: unknown key 'unlaod'; did you mean 'unload'?"),
        ("[consumers.voice]", "[consumer.voice]", "'consumer'; did you mean 'consumers'?"),
        ("[consumers.voice]", "[[consumers.voice]]", "[consumers.voice]: each consumer must be a"),
        ("[consumers.voice]", "[consumers.Ollama]", "the same name as [consumers.ollama]"),
        ("[consumers.voice]", "[consumers.self]", "[consumers.self]: needs another name"),
        ('kind = "ollama"', "", "[consumers.ollama]: missing key 'kind'"),
        ('unload = "/api/unload"', "", "[consumers.voice]: missing key 'unload'"),
        (
            '"ollama"',
            '"olama"',
            "key 'kind' takes ollama, comfyui, vllm, systemd or http, not 'olama'",
        ),
        ("busy =", "restore_after = 5\nbusy =", "'restore_after' is only for the kind systemd"),
        ("user = true", 'busy = "/busy"', "[consumers.whisper]: key 'busy' is a path"),
        ("user = true", "user = true\nUser = false", "key 'user' is given twice"),
        ("true", '"root"', "key 'user' takes true or false, not 'root'"),
        ('"10m"', '"soon"', "key 'restore_after' takes a duration"),
        ('"10m"', "-1", "key 'restore_after' takes a duration"),
        ('["self"]', "[1]", "key 'can_coexist_with' takes a list of names"),
        ('"/api/busy"', "true", "key 'busy' takes a path"),
        ('"/api/unload"', '"POST /api/unload"', "key 'unload' takes a path"),
        ("whisper-server.service", "--all", "[consumers.whisper]: key 'unit' takes"),
        ("whisper-server.service", "whisper*", "key 'unit' takes"),
        ("whisper-server.service", "a.service b.service", "key 'unit' takes"),
        (VOICE, "ftp://127.0.0.1", "[consumers.voice]: key 'url' takes"),
        (VOICE, "8766", "key 'url' takes"),
        (VOICE, "http:/127.0.0.1", "key 'url' takes"),
        (VOICE, "http://127.0.0.1:87660", "key 'url' takes"),
        (VOICE, "http://", "key 'url' takes"),
        ("user = true", 'name = "other"', "unknown key 'name'"),
        ('"systemd"', "systemd", "is not valid TOML: Invalid value (at line 6"),
    ],
)
def test_a_mistake_is_named(load, good, bad, message):
    with pytest.raises(SettingsError, match=rf"card\.toml: .*{re.escape(message)}"):
        load(FILE.replace(good, bad))


def test_an_unreadable_file_is_named(load, tmp_path):
    with pytest.raises(SettingsError, match=r"none\.toml: cannot be read \(No such file"):
        load_consumers(tmp_path / "none.toml")
    with pytest.raises(SettingsError, match="is not UTF-8"):
        load(FILE, "utf-16")


def test_a_file_may_list_nobody(load):
    assert load("# nobody yet\n") == ()


def test_a_credential_is_not_repeated(load):
    assert "secret" not in repr(load(FILE.replace("//", "//me:secret@")))
    with pytest.raises(SettingsError) as raised:
        load(FILE.replace(VOICE, "http://me:secret@127.0.0.1:port"))
    assert "secret" not in "".join(traceback.format_exception(raised.value, limit=0))


def test_a_table_is_read_as_a_file_is():
    ollama = {"Kind": "ollama", "url": "127.0.0.1:11434/"}
    assert load_consumers({"ollama": ollama}) == CONSUMERS[:1]
    with pytest.raises(SettingsError, match=r"^\[consumers.twin\]: has the same 'url'"):
        load_consumers({"ollama": ollama, "twin": ollama})


def test_a_key_that_belongs_elsewhere_or_is_misspelt_is_named(tmp_path):
    path = tmp_path / "admission.toml"
    path.write_text(f'policy = "fair"\n[classes.batch]\npriority = 10\n{FILE}')
    with pytest.raises(SettingsError, match="unknown key 'policy'"):
        load_consumers(path)
    path.write_text(FILE.replace("unload =", "unlaod ="))
    with pytest.raises(SettingsError, match="unknown key 'unlaod'"):
        load_consumers(path)
