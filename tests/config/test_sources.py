import os

import pytest

from asgi_admission import Settings
from asgi_admission.config.settings import SettingsError, unknown_variables
from asgi_admission.config.sources import MAX_FILE_BYTES, Sources

FILE = """\
policy = "fair"
max_queue = 5

[classes.low-cost]  # café
service_tiers = ["flex"]
headers = { x-kind = "batch" }
priority = 10
queue_timeout = "1h"

[classes.default]
tpot_target = "50ms"

[tenants.search]
keys = ["key-3f9a0c1b22de"]
max_concurrent = 0
tokens_per_minute = 200_000
"""
CLASSES = {
    "low-cost": {
        "service_tiers": ("flex",),
        "headers": {"x-kind": "batch"},
        "priority": 10,
        "queue_timeout": 3600,
    },
    "default": {"tpot_target": 0.05},
}
TENANTS = {
    "search": {"keys": ("key-3f9a0c1b22de",), "max_concurrent": 0, "tokens_per_minute": 200_000}
}


@pytest.mark.parametrize(
    "text",
    [
        FILE,
        "\ufeff" + FILE.replace("\n", "\r\n"),
        FILE.replace("\n", "\r"),
        FILE.replace("\n", " \t\n\n").strip(),
        FILE.upper(),
        FILE.replace("max_", "max-").replace("= 10", '= " +10"').replace('["flex"]', '"flex"'),
        FILE.replace('{ x-kind = "batch" }', '"X_Kind: batch"').replace('"1h"', "3600"),
    ],
)
def test_the_file_as_people_save_it(from_file, file, text):
    settings = from_file(text)
    assert settings.model_dump(exclude_unset=True) == {
        "config": str(file),
        "policy": "fair",
        "max_queue": 5,
        "classes": CLASSES,
        "tenants": TENANTS,
    }
    assert list(settings.classes) == ["low-cost", "default"]


def test_a_keyword_wins_over_the_environment_and_that_over_the_file(monkeypatch, file):
    file.write_text(FILE)
    for name, value in {
        "CONFIG": str(file),
        "MAX_QUEUE": "6",
        "CLASSES__LOW_COST__PRIORITY": "-3",
        "CLASSES__LOW_COST__QUEUE_TIMEOUT": "2m",
        "CLASSES__ADDED__HEADERS__X_A": "1",
        "CLASSES__ADDED__HEADERS__X_B": "2",
        "TENANTS": '{"Search": {"weight": 2}}',
        "TENANTS__SEARCH__KEYS": "",
    }.items():
        monkeypatch.setenv(f"ADMISSION_{name}", value)
    keywords = {"classes": {"Low-Cost": {"queue_timeout": 7, "priority": None}}}
    settings = Settings(**keywords).model_dump(exclude_unset=True)
    assert list(settings["classes"].items()) == [
        ("low-cost", CLASSES["low-cost"] | {"priority": -3, "queue_timeout": 7}),
        ("default", CLASSES["default"]),
        ("added", {"headers": {"x-a": "1", "x-b": "2"}}),
    ]
    assert settings["tenants"] == {"search": TENANTS["search"] | {"weight": 2}}
    assert settings["max_queue"] == 6
    origins = Sources(Settings, keywords).origins
    assert {place[0]: by for place, by in origins.items() if len(place) == 1} == {
        "config": "environment",
        "max_queue": "environment",
        "policy": "file",
        "classes": "keyword",
        "tenants": "environment",
    }
    assert unknown_variables() == []


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("CLASSES__BATCH__PRIORTY", "CLASSES__BATCH__PRIORITY"),
        ("TENANT__A__WEIGHT", "TENANTS__A__WEIGHT"),
        ("MAX__QUEUE", "MAX_QUEUE"),
        ("TOKEN_BUDGT", "TOKEN_BUDGET"),
    ],
)
def test_a_misspelt_variable_is_ignored_with_a_warning(monkeypatch, wrong, right):
    monkeypatch.setenv(f"ADMISSION_{wrong}", "1")
    assert Settings().model_fields_set == set()
    assert unknown_variables() == [
        f"ADMISSION_{wrong} is not a setting, and is ignored. The nearest is ADMISSION_{right}."
    ]


def test_what_is_no_class_or_tenant_is_taken_whole(monkeypatch, from_file):
    text = "tenant_weights = { a = 1 }\n[classes.c]\nheaders = { x-a = '1' }"
    monkeypatch.setenv("ADMISSION_CLASSES__C__HEADERS__X_B", "2")
    settings = from_file(text, tenant_weights={"b": 2})
    assert (settings.tenant_weights, settings.classes["c"].headers) == ({"b": 2}, {"x-b": "2"})


@pytest.mark.parametrize("name", ["Low-Cost", "low_cost"])
def test_variables_may_each_hold_a_part_of_one_class(monkeypatch, name):
    monkeypatch.setenv("ADMISSION_CLASSES", f'{{"{name}": {{"priority": 1, "max_queue": 1}}}}')
    monkeypatch.setenv("ADMISSION_CLASSES__LOW_COST", '{"reserved": 2}')
    monkeypatch.setenv("ADMISSION_CLASSES__LOW_COST__MAX_QUEUE", "3")
    assert Settings().model_dump(exclude_defaults=True) == {
        "classes": {name.lower(): {"priority": 1, "reserved": 2, "max_queue": 3}}
    }


def test_variables_may_each_hold_some_of_a_classs_headers(monkeypatch):
    monkeypatch.setenv("ADMISSION_CLASSES__C__HEADERS", '{"x-a": "1"}')
    monkeypatch.setenv("ADMISSION_CLASSES__C__HEADERS__X_B", "2")
    assert Settings().classes["c"].headers == {"x-a": "1", "x-b": "2"}


def test_a_variable_that_is_no_table_is_named_though_another_adds_to_it(monkeypatch):
    monkeypatch.setenv("ADMISSION_CLASSES__BATCH", "10")
    monkeypatch.setenv("ADMISSION_CLASSES__BATCH__PRIORITY", "10")
    with pytest.raises(SettingsError, match=r"^ADMISSION_CLASSES__BATCH needs a table"):
        Settings()


def test_json_in_a_variable_that_takes_text_stays_text(monkeypatch):
    monkeypatch.setenv("ADMISSION_ADMIN_TOKEN", '{"a":1}')
    assert Settings().admin_token.get_secret_value() == '{"a":1}'


def test_consumers_may_stand_in_the_file(from_file, file):
    text = '[consumers.Tts]\nkind = "ollama"'
    assert from_file(text).consumers == {"Tts": {"kind": "ollama"}}
    assert from_file(text, consumers=file).consumers == {"Tts": {"kind": "ollama"}}
    assert from_file(text, consumers="other.toml").consumers == "other.toml"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_concurent = 1", "max_concurent is not a setting. The nearest is max_concurrent."),
        ("_env_file = 'x'", "_env_file cannot be set in the file"),
        ("[class.a]\npriority = 1", "class is not a setting. The nearest is classes."),
        (
            "[classes.a]\npriorty = 1",
            "[classes.a] priorty is not a setting of a class. The nearest is priority.",
        ),
        ("[tenants.a]\npolicy = 'fair'", "goes above the file's first table"),
        ("[classes.a]\nreserved = -1", "[classes.a] reserved is -1. It accepts a whole number"),
        ("[classes.a]\nmodels = []", "[classes.a] models is []. It accepts one name or more"),
        ("[classes.a]\nheaders = { a = [1] }", "[classes.a] headers is not usable."),
        ("[tenants.a]\nweight = 0", "[tenants.a] weight is 0. It accepts a number above zero."),
        ("max_queue = true", "max_queue is True."),
        ("[[classes]]\nname = 'a'", "classes needs a table for each name, as in [classes.NAME]."),
        ("[classes]\npriority = 1", "[classes.priority] needs a table of settings"),
        ("[classes.a]\n[classes.A]", "[classes.A] is given twice"),
        ("max_queue = 1\nMAX-QUEUE = 2", "MAX-QUEUE is given twice"),
        ('[classes."a\\nb"]', "[classes.a\\nb] needs another name"),
        ("config = 'other.toml'", "config cannot be set in the file"),
        ("[tenants.default]\nkeys = ['key-3f9a0c1b22de']", "[tenants.default] keys cannot be set"),
        (
            FILE + "[tenants.b]\nkeys = ['KEY-3F9A0C1B22DE']",
            "[tenants.b] keys holds key-3f9a0c1b22de, which is already the tenant search.",
        ),
        ("\npolicy = fair", "is not valid TOML: Invalid value (at line 2"),
        pytest.param("a = " + "[" * 5000, "is not valid TOML", id="deep"),
        pytest.param(FILE.encode("utf-16"), "is not UTF-8 text", id="utf-16"),
        pytest.param("#" * (MAX_FILE_BYTES + 1), "is larger than 8 MiB", id="large"),
    ],
)
def test_a_mistake_is_named_by_file_table_and_key(from_file, file, text, message):
    with pytest.raises(SettingsError) as raised:
        from_file(text)
    assert str(raised.value).startswith(str(file))
    assert message in str(raised.value)


def test_a_mistake_is_blamed_on_its_own_source(monkeypatch, from_file):
    monkeypatch.setenv("ADMISSION_CLASSES__DEFAULT__RESERVED", "some")
    with pytest.raises(SettingsError) as raised:
        from_file(FILE, tenants={"search": {"weight": "x"}})
    assert [line.partition(" is ")[0] for line in str(raised.value).splitlines()] == [
        "ADMISSION_CLASSES__DEFAULT__RESERVED",
        "The keyword tenants['search']['weight']",
    ]


def test_a_file_that_is_not_there_stops_a_start(file):
    with pytest.raises(SettingsError, match="No such file"):
        Settings(config=file)
    os.mkfifo(file)
    with pytest.raises(SettingsError, match="not a regular file"):
        Settings(config=file)


@pytest.mark.parametrize("option", ["_env_file", "_env_prefix", "_secrets_dir"])
def test_an_option_of_pydantic_settings_is_refused_and_not_ignored(option):
    with pytest.raises(SettingsError, match=f"{option} is not supported"):
        Settings(**{option: "x"})
