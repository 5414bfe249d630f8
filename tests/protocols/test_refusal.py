import pytest

from asgi_admission.protocols.refusal import refusal


@pytest.mark.parametrize(("wait", "low", "high"), [(0, 1, 1.6), (10, 8, 12.5), (9999, 38, 60)])
def test_the_hint_is_the_predicted_wait_with_jitter_from_1_to_60_seconds(wait, low, high):
    hints = {
        int(refusal("queue_full", "/", 503, wait).headers["retry-after-ms"]) for _ in range(200)
    }
    assert len(hints) > 20
    assert low * 1000 <= min(hints) <= max(hints) <= high * 1000
