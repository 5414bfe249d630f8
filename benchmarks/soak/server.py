"""The soak's server: python -m benchmarks.soak.server PORT ARRIVALS_FILE [FAULT ...]"""

import asyncio
import gc
import json
import socket
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import psutil
import uvicorn
import uvloop
from starlette.responses import JSONResponse

from asgi_admission import AdmissionMiddleware

from .app import App, PlannedError
from .faults import FaultyMiddleware
from .plans import LIMIT, SETTINGS, Plan


class Front:
    """Stands outside the middlewares: it notes what arrives and what is raised."""

    def __init__(self, arrivals, faults):
        self._arrivals = arrivals
        self._faults = faults
        self._apps = {policy: App() for policy in SETTINGS}
        self._gates = {
            policy: FaultyMiddleware(app, policy, faults)
            if faults
            else AdmissionMiddleware(app, policy=policy, **SETTINGS[policy])
            for policy, app in self._apps.items()
        }
        self.connections = ()
        self._open_calls = 0
        self._errors = set()

    async def __call__(self, scope, receive, send):
        if scope["method"] == "GET":
            await JSONResponse(self._look(scope["path"]))(scope, receive, send)
            return
        plan = scope["plan"] = Plan(*json.loads(dict(scope["headers"])[b"x-plan"]))
        self._arrivals.write(plan.id + "\n")
        cancel = None
        if plan.app == "is_cancelled":
            loop, task = asyncio.get_running_loop(), asyncio.current_task()
            cancel = loop.call_later(plan.point**2 * 0.1, task.cancel)
        self._open_calls += 1
        try:
            await self._gates[plan.policy](scope, receive, send)
        except PlannedError:
            pass
        except BaseException as error:
            if not (cancel and isinstance(error, asyncio.CancelledError)):
                self._errors.add(traceback.format_exc())
        finally:
            self._open_calls -= 1
            if cancel:
                cancel.cancel()

    def note_loop_error(self, loop, context):
        self._errors.add(f"{context.get('exception')!r}: {context['message'][:60]}")

    def _look(self, path):
        if path == "/warm" and self._faults:
            for gate in self._gates.values():
                gate.is_warm = True
        if path != "/census":
            others = len(self.connections) - 1
            return others + self._open_calls + sum(len(app.work) for app in self._apps.values())
        self._arrivals.flush()
        gc.collect()  # a pending task that nothing refers to becomes one of the errors
        return {
            "peaks": {policy: app.work.peak for policy, app in self._apps.items()},
            "errors": sorted(self._errors),
            "tasks": len(asyncio.all_tasks()),
            "descriptors": psutil.Process().num_fds(),
            "blocks": sys.getallocatedblocks(),
            "resident_bytes": psutil.Process().memory_info().rss,
        }


async def serve(port, arrivals, faults):
    front, loop = Front(arrivals, faults), asyncio.get_running_loop()
    loop.set_exception_handler(front.note_loop_error)
    loop.set_default_executor(ThreadPoolExecutor(2 * LIMIT))
    listener = socket.create_server(("127.0.0.1", port))
    # Connections inherit it, so a client that does not read soon blocks a send.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    config = uvicorn.Config(
        front, http="httptools", lifespan="off", log_level="critical", ws="none"
    )
    server = uvicorn.Server(config)
    front.connections = server.server_state.connections
    await server.serve([listener])


if __name__ == "__main__":
    port, arrivals_file, *faults = sys.argv[1:]
    with open(arrivals_file, "w") as arrivals:
        uvloop.run(serve(int(port), arrivals, faults))
