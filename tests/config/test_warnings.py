import pytest

from asgi_admission.config.warnings import without_effect

KEY = "key-3f9a0c1b22de"
FAIR = "policy = 'fair'\n"
NO_CACHE = "cache_tokens = 'off'\n"
A = "[classes.a]\nmodels = ['m', 'n']\n"


@pytest.mark.parametrize(
    ("text", "start"),
    [
        *((f"log = '{value}'", "ADMISSION_LOG says where") for value in ("INFO", "warn", "json")),
        ("log = '${LOGS}/a.log'", "ADMISSION_LOG seems to hold"),
        ("admin_token = 'off'", "ADMISSION_ADMIN_TOKEN is not a switch"),
        ("admin_prefix = 'true'", "ADMISSION_ADMIN_PREFIX is not a switch"),
        ("admin_prefix = 'off'\nadmin_token = 't'", "ADMISSION_ADMIN_TOKEN has no effect"),
        ("max_body = 128", "ADMISSION_MAX_BODY is only 128 bytes"),
        (A + "tpot_target = 50", "[classes.a] tpot_target is 50 seconds"),
        ("routes = '/a;/b'", "ADMISSION_ROUTES has a path"),
        ("routes = '/v1/tokenize'", "ADMISSION_ROUTES has 'POST /v1/tokenize'"),
        (
            "routes = '/chat'\n[classes.a]\nroutes = ['/chat', '/*/x', '/embed']",
            "[classes.a] routes has 'POST /embed', which ADMISSION_ROUTES does not gate",
        ),
        ("pool = 'p'", "ADMISSION_POOL has no effect without ADMISSION_SHARED"),
        ("shared_lease = 3", "ADMISSION_SHARED_LEASE has no effect"),
        ("priority_header = 'x-p'", "ADMISSION_PRIORITY_HEADER does not"),
        ("policy = 'fifo'", "ADMISSION_POLICY is fifo, which cannot survive overload"),
        (A + "policy = 'fifo'", "[classes.a] policy is fifo, which cannot survive overload"),
        ("policy = 'fifo'\nmax_queue = 0", "ADMISSION_POLICY has no effect"),
        ("cache_tokens = 'off'\ncache_wait = 0", "ADMISSION_CACHE_WAIT has no effect"),
        ("cache_tokens = 'off'\n" + A + "cache_wait = 5", "[classes.a] cache_wait has no effect"),
        ("cached_weight = 0.5", "ADMISSION_CACHED_WEIGHT has no effect"),
        (
            "observe = true\nmax_concurrent = 2\npolicy = 'fifo'\n" + A + "reserved = 3",
            "ADMISSION_OBSERVE is on, so these have no effect yet: ADMISSION_MAX_CONCURRENT, "
            "ADMISSION_POLICY, the limits of classes.",
        ),
        ("observe = true\n[classes.a]", "[classes.a] can match no request"),
        ("max_queue = 0\nqueue_timeout = 5", "ADMISSION_QUEUE_TIMEOUT has no effect"),
        (NO_CACHE + f"tenant_weights = '{KEY}=2'", "ADMISSION_TENANT_WEIGHTS has no effect"),
        (FAIR + "tenant_weights = 'gold=2'", "Entry 1 of ADMISSION_TENANT_WEIGHTS names no"),
        (
            FAIR + "tenant_weights = 'a=2/b=1'",
            "Entry 1 of ADMISSION_TENANT_WEIGHTS seems to be two",
        ),
        (FAIR + f"tenant_weights = '{KEY}=2'\n[tenants.t]\nkeys = '{KEY}'", "Entry 1 of"),
        (NO_CACHE + "[tenants.default]\nweight = 2", "[tenants.default] weight has no effect"),
        ("[tenants.t]", "[tenants.t] can match no request"),
        ("max_concurrent = 2\ntenant_max_concurrent = 3", "ADMISSION_TENANT_MAX_CONCURRENT is"),
        ("[classes.a]", "[classes.a] can match no request: it has no condition"),
        (
            A + "[classes.b]\nmodels = 'm'\nroutes = '/x'",
            "[classes.b] can match no request: [classes.a]",
        ),
        (
            "[classes.a]\nroutes = '/v1/*'\n[classes.b]\nroutes = '/v1/x'",
            "[classes.b] can match no",
        ),
        ("[classes.a]\ntenants = 'serach'", "Entry 1 of [classes.a] tenants"),
        (A + "preemptible = true", "[classes.a] preemptible has no effect"),
        ("max_concurrent = 2\n" + A + "reserved = 3", "[classes.a] reserved is above"),
        ("max_concurrent = 2\n" + A + "reserved = 2", "[classes.default] may never run"),
        ("max_concurrent = 2\n" + A + "max_concurrent = 3", "[classes.a] max_concurrent is above"),
        ("[classes.default]\nreserved = 1", "[classes.default] reserved has no effect"),
    ],
)
def test_a_setting_without_effect_is_named(from_file, text, start):
    [warning] = without_effect(from_file(text), has_classify=False)
    assert warning.startswith(start)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "overload = 'off'",
        "observe = true\n" + A,
        "cache_wait = 5\ncached_weight = 0\n[tenants.default]\ntokens_per_minute = 1000",
        A + "reserved = 10\nmax_concurrent = 20",
        "log = './INFO'\nadmin_prefix = 'off'\npool = 'default'",
        "pool = 'p'\nshared = 'file:///tmp/p'",
        "tenant_header = 'x-team'\ntenant_weights = 'gold=4;free=1'\n" + A + FAIR,
        "priority_header = 'x-p'\n" + A + "policy = 'priority'",
        "max_concurrent = 3\n" + A + "priority = 1\npreemptible = true\nreserved = 2",
        A + "routes = '/x'\n[classes.b]\nmodels = 'm'\n[classes.c]\nmodels = 'm, o'",
        f"[classes.a]\ntenants = 't'\n[tenants.t]\nkeys = '{KEY}'",
        NO_CACHE + "tenant_weights = {}",
        f"cache_tokens = '1M'\ntenant_weights = '{KEY}=2'",  # the cache is shared by weight
        "[tenants.default]\nweight = 2",  # and an engine may have one
    ],
)
def test_sound_settings_get_no_warning(from_file, text):
    assert list(without_effect(from_file(text), has_classify=False)) == []


def test_many_tenants_with_one_mistake_get_one_warning(from_file):
    text = "".join(f"[tenants.t{number}]\nweight = 2\n" for number in range(100))
    [warning] = without_effect(from_file(NO_CACHE + text), has_classify=True)
    assert warning.startswith("[tenants.t0] weight has no effect")
    assert warning.endswith("[tenants.t10] weight and 89 more.")


def test_a_hook_can_name_any_class_or_tenant(from_file):
    assert list(without_effect(from_file("[classes.a]\n[tenants.t]"), has_classify=True)) == []
