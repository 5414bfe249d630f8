import pytest

from asgi_admission import Settings
from asgi_admission.config.classes import Classifier
from asgi_admission.config.keys import key_digest

KEY = key_digest(b"one")
SETTINGS = {
    "classes": {
        "by-hook": {"priority": 1},
        "both": {"models": ["Big", "huge"], "service_tiers": ["flex"]},
        "flex": {"service_tiers": ["flex"]},
        "embed": {"routes": ["/v1/embed*"]},
        "marked": {"headers": {"X-Kind": "Batch", "x-team": 7}},
        "keyed": {"headers": {"authorization": KEY}},
        "search": {"tenants": [KEY]},
    },
    "tenants": {"Search": {"keys": [KEY]}},
}


def class_of(classifier, path="/", headers=(), model=None, tenant=None, tier=None):
    scope = {"method": "POST", "path": path}
    return classifier.class_of(scope, dict(headers).get, model, tenant, tier)


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, "default"),
        ({"model": "big"}, "default"),
        ({"model": "BIG", "tier": "flex"}, "both"),
        ({"model": "small", "tier": "flex", "path": "/v1/embeddings"}, "flex"),
        ({"path": "/v1/embeddings/", "tenant": "search"}, "embed"),
        ({"headers": {b"x-kind": b"batch"}}, "default"),
        ({"headers": {b"x-kind": b"\xff", b"x-team": b"7"}}, "default"),
        ({"headers": {b"x_kind": b" BATCH", b"x-team": b"7"}}, "marked"),
        ({"headers": {b"authorization": b"Bearer one"}}, "keyed"),
        ({"headers": {b"authorization": KEY.encode()}}, "default"),
        ({"tenant": "search"}, "search"),
    ],
)
def test_the_first_class_whose_conditions_all_hold(facts, expected):
    classifier = Classifier(Settings(**SETTINGS))
    assert [class_of(classifier, **facts) for _ in range(2)] == [expected] * 2


def test_a_listed_key_or_name_gives_the_tenant():
    tenant_of = Classifier(Settings(**SETTINGS)).tenant_of
    assert [tenant_of(name) for name in (KEY, "SEARCH", "Other")] == ["search", "search", "Other"]


def test_with_no_classes_nothing_is_read():
    classifier = Classifier(Settings())
    assert classifier.class_of(None, None, "m", "t", "flex") == "default"
    assert classifier.tenant_of("Anyone") == "Anyone"
