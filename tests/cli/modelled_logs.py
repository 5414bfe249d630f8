"""The middleware's own log of a modelled engine, made in virtual time."""

import asyncio
import math
import os
from unittest import mock

from asgi_admission import AdmissionMiddleware
from asgi_admission.simulation.engine import SimulatedEngine
from asgi_admission.telemetry.log import FORMATS, Log
from benchmarks.playback import converse, in_virtual_time

from .logs import event


def log_of(batch, clients, until=math.inf, tells_sizes=False, **settings):
    """The log's text, and the requests with what each client saw.

    If it `tells_sizes`, the `started` line has them, as on vLLM."""
    lines = []

    def emit(_log, name, fields):  # the log's own clock is the real one
        if name == "started" and tells_sizes:
            fields["engine"] |= {"batch_size": batch.seats, "kv_cache_tokens": batch.cache_tokens}
        time = event(name, asyncio.get_running_loop().time())["time"]
        lines.append(FORMATS["json"](time, name, fields) + "\n")

    async def serve():
        engine = SimulatedEngine(batch, tokens_a_chunk=32)
        app = AdmissionMiddleware(engine, log=os.devnull, drain_on_sigterm=False, **settings)
        sent = await converse(app, clients, None if until == math.inf else until)
        return "".join(lines), sent

    with mock.patch.object(Log, "emit", emit):
        return in_virtual_time(serve())
