"""The soak's server: python -m benchmarks.soak.server PORT FOLDER [FAULT ...]"""

import asyncio
import gc
import json
import socket
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from pathlib import Path

import psutil
import uvicorn
import uvloop
from starlette.responses import JSONResponse

from asgi_admission import admit

from .app import PlannedError
from .faults import Faults
from .gates import Gate
from .plans import CALLS, Plan
from .settings import IN_TURN, POLICIES, TENANTS

ARRIVALS, LOG = "arrivals", "log.jsonl"  # in the folder


def _lasting_descriptors():
    """A watcher's thread has its file open now and then, which could hide a leak of one."""
    counts = []
    for _ in range(5):
        counts.append(psutil.Process().num_fds())
        time.sleep(0.01)
    return min(counts)


class Front:
    """Stands outside the middlewares: it notes what arrives and what is raised."""

    def __init__(self, folder, arrivals, faults, is_virtual):
        self._arrivals, self._faults = arrivals, Faults(faults)
        self.gates = {
            policy: Gate(policy, folder, Path(folder, LOG), is_virtual, self._faults)
            for policy in POLICIES
        }
        self.config = uvicorn.Config(
            self, http="httptools", lifespan="off", log_level="critical", ws="none"
        )
        self.connections = ()
        self._open_calls = 0
        self._cancels = set()
        self._errors = set()

    async def start(self):
        asyncio.get_running_loop().set_exception_handler(self._note_loop_error)
        for gate in self.gates.values():
            await gate.start()

    async def __call__(self, scope, receive, send):
        if scope["method"] == "GET":
            answer = await self.look(scope["path"], own_connections=1)
            await JSONResponse(answer)(scope, receive, send)
            return
        plan = scope["plan"] = Plan(*json.loads(dict(scope["headers"])[b"x-plan"]))
        admitted_as = scope["admitted_as"] = []
        self._arrivals.write(plan.id + "\n")
        gate, loop, task = (
            self.gates[plan.policy],
            asyncio.get_running_loop(),
            asyncio.current_task(),
        )
        timer = plan.cancel and loop.call_later(
            plan.point**2 * 0.1, self._cancel, plan, task, admitted_as
        )
        self._open_calls += 1
        try:
            app = gate.app.call if plan.app in CALLS else gate.middleware
            await self._faults.around(app, scope, receive, send)
        except PlannedError:
            pass
        except BaseException as error:
            if not (plan.cancel == "server" and isinstance(error, asyncio.CancelledError)):
                self._errors.add(traceback.format_exc())
        finally:
            self._open_calls -= 1
            if timer:
                timer.cancel()

    def _cancel(self, plan, task, admitted_as):
        if plan.cancel == "server":
            task.cancel()
            return
        gate = self.gates[plan.policy]
        if plan.cancel == "tenant":
            order = gate.cancel(tenant=TENANTS[-1])
        else:  # a call has an id that we did not choose
            order = gate.cancel(admitted_as[0] if admitted_as else plan.id)
        self._cancels.add(cancel := Context().run(asyncio.create_task, order))
        cancel.add_done_callback(self._cancels.discard)

    def _note_loop_error(self, loop, context):
        self._errors.add(f"{context.get('exception')!r}: {context['message'][:60]}")

    async def look(self, path, own_connections=0):
        gates = self.gates.values()
        if path == "/warm":
            self._faults.is_warm = True
        elif path == "/rest":
            for gate in gates:
                gate.is_resting = True
        elif path == "/census":
            return await self._census()
        others = len(self.connections) - own_connections
        return others + self._open_calls + sum(gate.is_busy for gate in gates)

    def flush_logs(self):
        self._arrivals.flush()
        for gate in self.gates.values():
            gate.runtime.services.log.flush(60)

    async def _census(self):
        self.flush_logs()
        gates = self.gates.items()
        left = {policy: await gate.left_behind() for policy, gate in gates}
        gc.collect()  # a pending task that nothing refers to becomes one of the errors
        return {
            "over": {f"{p}: {name}": how for p, g in gates for name, how in g.work.over.items()},
            "seen": sum((gate.work.seen for _, gate in gates), Counter()),
            "left": {policy: found for policy, found in left.items() if found},
            "errors": sorted(self._errors),
            "seconds": asyncio.get_running_loop().time(),
            "tasks": len(asyncio.all_tasks()),
            "descriptors": _lasting_descriptors(),
            "blocks": sys.getallocatedblocks(),
            "resident_bytes": psutil.Process().memory_info().rss,
        }


async def serve(port, folder, arrivals, faults):
    def first_call():  # it opens a loop that stays, so it must come before the first census
        arrivals.write("first-call\n")
        with admit(name="first-call"):
            pass

    front = Front(folder, arrivals, faults, is_virtual=False)
    threads = 2 * max(limits.total for limits in IN_TURN)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(threads))
    await front.start()
    await asyncio.to_thread(first_call)
    listener = socket.create_server(("127.0.0.1", port))
    # Connections inherit it, so a client that does not read soon blocks a send.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    server = uvicorn.Server(front.config)
    front.connections = server.server_state.connections
    await server.serve([listener])


if __name__ == "__main__":
    port, folder, *faults = sys.argv[1:]
    with Path(folder, ARRIVALS).open("w") as arrivals:
        uvloop.run(serve(int(port), folder, arrivals, faults))
