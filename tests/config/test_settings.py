from pathlib import Path

import pytest

from asgi_admission import Settings
from asgi_admission.config.settings import load_classify


@pytest.mark.parametrize(
    ("name", "forms", "value"),
    [
        ("max_concurrent", ["16", " 16\r", '"16"', "'16'", "16.0", "+16"], 16),
        ("max_concurrent", ["", " ", '""'], None),
        ("max_queue", ["0"], 0),
        ("queue_timeout", ["120", "120s", "2m", "2 MIN", "120000ms", "120.0 s"], 120),
        ("max_body", ["536870912", "512MiB", "512 mib", "512Mi", "0.5GiB"], 512 << 20),
        ("max_body", ["1.5 GB", "1500M", "1.5e9"], 1_500_000_000),
        ("reject_status", ["429"], 429),
        ("cache_tokens", ["1500000", "1_500_000", "1,500,000", "1.5M", "1500 k"], 1_500_000),
        ("cache_tokens", ["off", "OFF", "false"], "off"),
        ("cache_wait", ["0", "0s"], 0),
        ("cached_weight", ["0.25", ".25"], 0.25),
        ("policy", ["shortest_first", "Shortest-First"], "shortest_first"),
        ("deadlines", ["false", "OFF", "0", "No"], False),
        ("log", ["STDOUT"], "stdout"),
        ("log", ["/var/Log/a-b.jsonl"], "/var/Log/a-b.jsonl"),
        ("tenant_header", ["X-Tenant", "x_tenant"], "x-tenant"),
        (
            "routes",
            ["/v1/*, get /s/", '["POST /v1/*", "GET /s"]', '"/v1/*","GET  /s"', "/v1/*,GET /s,"],
            ("POST /v1/*", "GET /s"),
        ),
        ("exempt_routes", ["[]"], ()),
        (
            "tenant_weights",
            [
                "gold=4,free=1",
                "gold=4;free=1",
                "gold=4 free=1",
                "gold = '4' | free = 1;",
                " Gold = 4, free=1.0",
                '{"gold": 4, "free": 1}',
                '["gold=4","free=1"]',
            ],
            {"gold": 4, "free": 1},
        ),
    ],
)
def test_ordinary_forms_give_the_same_value(monkeypatch, name, forms, value):
    for form in forms:
        monkeypatch.setenv(f"ADMISSION_{name.upper()}", form)
        assert getattr(Settings(), name) == value
        monkeypatch.delenv(f"ADMISSION_{name.upper()}")
        assert getattr(Settings(**{name: form}), name) == value


def test_case_and_dashes_in_a_name_do_not_matter(monkeypatch):
    monkeypatch.setenv("admission-Max-Queue", "5")
    assert Settings().max_queue == 5


def test_a_keyword_wins_whole(monkeypatch):
    monkeypatch.setenv("ADMISSION_TENANT_WEIGHTS", "a=1")
    monkeypatch.setenv("ADMISSION_MAX_QUEUE", "bad")
    monkeypatch.setenv("ADMISSION_MAX_CONCURRENT", "3")
    settings = Settings(tenant_weights={"b": 2}, max_queue=1, max_concurrent=None, log=Path("x"))
    assert (settings.tenant_weights, settings.max_queue) == ({"b": 2}, 1)
    assert (settings.max_concurrent, settings.log) == (3, "x")


@pytest.mark.parametrize(
    ("name", "values", "accepts"),
    [
        ("MAX_CONCURRENT", ["0", "-1", "2.5", "many", "1e999", "8 # a note"], "1 or more"),
        ("MAX_CONCURRENT", ["8\udca0"], "1 or more"),  # a no-break space, saved as Latin-1
        ("MAX_QUEUE", ["-1", "1,024"], "0 or more"),
        ("QUEUE_TIMEOUT", ["-1s", "nan", "inf", "2 weeks", "1,5s"], "500ms"),
        ("SEND_TIMEOUT", ["0"], "above zero"),
        ("MAX_BODY", ["0", "5 parsecs"], "512MiB"),
        ("REJECT_STATUS", ["500"], "503 or 429"),
        ("CACHE_TOKENS", ["0", "-1", "1.5", "1,5M", "8GiB", "on"], "500k or 1.5M, or off"),
        ("CACHED_WEIGHT", ["-0.1", "1.1", "10%", "0,1"], "from 0 to 1"),
        ("POLICY", ["lifo", "fair\udca0"], "fair or adaptive"),
        ("ROUTES", [",", "[]", "v1/*", "FETCH /a", "POST /a /b", "[1]", '["/a"'], "POST /v1/*"),
        ("TENANT_WEIGHTS", ["gold", "gold=0", "gold=-1", "=1", "a=1,A=2", "{"], "gold=4"),
        ("LOG", ["off", "None", "-"], "stderr, stdout"),
        ("PRIORITY_HEADER", ["x priority"], "header"),
    ],
)
def test_a_bad_value_names_the_variable_and_what_it_accepts(monkeypatch, name, values, accepts):
    for value in values:
        monkeypatch.setenv(f"ADMISSION_{name}", value)
        with pytest.raises(ValueError, match=f"^ADMISSION_{name} is ") as raised:
            Settings()
        assert repr(value) in str(raised.value)
        assert accepts in str(raised.value)


def test_every_bad_value_is_reported_at_once(monkeypatch):
    monkeypatch.setenv("ADMISSION_POLICY", "x")
    with pytest.raises(ValueError, match=r"keyword max_queue .*\nADMISSION_POLICY"):
        Settings(max_queue=True)


def test_settings_can_be_copied_and_hashed():
    settings = Settings(classes={"b": {"models": "m"}}, tenants={"t": {"weight": 2}})
    assert Settings(**settings.model_dump()).model_dump() == settings.model_dump()
    assert Settings(classes=settings.classes).classes == settings.classes
    assert len({Settings(), Settings()}) == 1


def test_classify_is_loaded_by_name():
    assert load_classify(Settings(classify=" pathlib : Path.cwd").classify)() == Path.cwd()
    with pytest.raises(ValueError, match="It accepts module:function"):
        Settings(classify="hooks.classify")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("no_such_package.hooks:f", "PYTHONPATH"),
        ("os:no_such_function", "no attribute 'no_such_function'"),
        ("os:sep", "a str, not a function"),
        ("broken_hooks:f", "No module named 'its_dependency'.$"),
    ],
)
def test_a_classify_that_cannot_be_loaded_names_the_cause(monkeypatch, tmp_path, name, cause):
    (tmp_path / "broken_hooks.py").write_text("import its_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match=f"^ADMISSION_CLASSIFY is '{name}'.*{cause}"):
        load_classify(name)
