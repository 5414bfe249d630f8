"""Whether the server should get requests, and whether it should be restarted."""

import math

from ..request.services import Services


def is_draining(services: Services) -> bool:
    """While it only observes, a drain refuses nobody."""
    return services.controller.gate.draining and not services.settings.observe


class Probes:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._engine_progress = 0
        self._engine_progressed_at = -math.inf

    def is_ready(self) -> bool:
        return not (is_draining(self._services) or self._services.engine.is_dead)

    def why_not_live(self) -> str | None:
        services, now = self._services, self._services.now()
        if services.engine.is_dead and not services.engine.engine.is_apart:
            return "engine_dead"
        progress = services.engine.progress()
        is_resting = services.engine.is_asleep or services.engine.engine.is_paused()
        if progress != self._engine_progress or is_resting:
            self._engine_progress, self._engine_progressed_at = progress, now
        requests, past = list(services.live.requests), services.live.progress
        times = (past.last_at, self._engine_progressed_at, *(r.progressed_at for r in requests))
        if now - max(times) < (limit := services.settings.stall_warning):
            return None
        is_stuck = past.has_been_silent(limit, now) or any(r.is_stuck(now) for r in requests)
        return "stalled" if is_stuck else None
