"""What each order does for a burst that is too much, from clients that wait."""

import statistics
from dataclasses import replace

from asgi_admission.simulation.traffic import Request

from ..replay import CARDS, at_load
from .one_class import ours


def policies(card, policy):
    """60 s of conv at 2x from one tenant, with true `max_tokens`, beside a quiet tenant."""
    row, card = {"Case": f"{card}, {policy}"}, CARDS[card]
    requests = [
        replace(each, body={"max_tokens": each.output, "ignore_eos": True})
        for each in at_load(card, "conv", 2, 60, headers={"x-tenant": "flood"})
    ]
    requests += [Request(at, 1000, 100, headers={"x-tenant": "quiet"}) for at in range(40, 60)]
    played = ours(card, requests, policy=policy, tenant_header="x-tenant", max_concurrent=128)
    seconds = {"flood": [], "quiet": []}
    for each in played:
        if each.was_served:
            seconds[each.headers["x-tenant"]].append(each.ended_at - each.at)
    return row | {
        "Served": f"{sum(map(len, seconds.values())):,} of {len(played):,}",
        "Median latency": f"{statistics.median(seconds['flood']):.1f} s",
        "Longest": f"{max(seconds['flood']):.1f} s",
        "The quiet tenant's median": f"{statistics.median(seconds['quiet']):.1f} s",
    }
