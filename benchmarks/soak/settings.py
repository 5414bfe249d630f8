"""The limits of the soak, and the settings of each of its gates."""

from typing import NamedTuple

POLICIES = ("fair", "fifo", "shortest_first", "priority", "adaptive")  # one gate for each
TENANTS = ("a", "b", "c")
METERED = "metered"  # the tenant with a quota
TOKENS_A_MINUTE = 1000
TOKEN_BUDGET = 1000
MAX_BODY = 50_000
PATIENCE_MS = 100  # of the server with a silent or a deaf client
RUN_TIMEOUT_MS = 150


class Limits(NamedTuple):
    total: int
    reserved: int  # for the class `urgent`
    batch: int
    tenant: int

    def of_tenant(self, policy, tenant):
        return self.tenant if policy == "fair" or tenant == TENANTS[0] else self.total


# The reloads go round these. Each has a total of its own, by which the status shows it in force.
IN_TURN = (Limits(5, 1, 3, 2), Limits(2, 0, 1, 1), Limits(6, 2, 2, 3), Limits(3, 1, 0, 2))
AT_REST = Limits(4, 1, 2, 2)


def settings_of(policy, limits):
    """As the gate's file has them."""
    urgent = {"headers": {"x-class": "urgent"}, "priority": -1, "reserved": limits.reserved}
    batch = {"headers": {"x-class": "batch"}, "priority": 10, "preemptible": True}
    batch |= {"max_concurrent": limits.batch, "max_queue": 5, "queue_timeout": "400ms"}
    settings = {
        "policy": policy,
        "max_concurrent": limits.total,
        "max_queue": 10,
        "queue_timeout": "250ms",
        "starvation_timeout": "100ms",
        "body_timeout": f"{PATIENCE_MS}ms",
        "send_timeout": f"{PATIENCE_MS}ms",
        "disconnect_grace": "5ms",
        "keepalive": "20ms",
        "max_body": MAX_BODY,
        "max_buffered": 6 * MAX_BODY,
        "tenant_header": "x-tenant",
        "drain_on_sigterm": False,
        "classes": {"urgent": urgent, "batch": batch},
        "tenants": {
            TENANTS[0]: {"max_concurrent": limits.tenant},
            METERED: {"tokens_per_minute": TOKENS_A_MINUTE},
        },
    }
    settings |= {
        "fair": {"tenant_max_concurrent": limits.tenant, "tenant_weights": "a=3"},
        "fifo": {"on_disconnect": "wait"},
        "shortest_first": {"token_budget": TOKEN_BUDGET, "on_disconnect": "cancel"},
        "priority": {"priority_header": "x-priority", "on_disconnect": "cancel"},
    }.get(policy, {})
    # Each of these would hide a permit that has leaked: so not in every gate, and none at rest.
    if limits != AT_REST and policy in ("fair", "fifo", "adaptive"):
        settings["run_timeout"] = f"{RUN_TIMEOUT_MS}ms"
    if limits != AT_REST and policy in ("shortest_first", "adaptive"):
        settings |= {"ttft_target": "60ms", "tpot_target": "2ms"}
    if limits == AT_REST:  # a limit learned from those that left would look like a leak
        settings |= {"overload": "off", "policy": "fifo" if policy == "adaptive" else policy}
    return settings
