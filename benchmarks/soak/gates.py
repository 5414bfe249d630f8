"""One gate of the soak with its app, and what an operator does to it."""

import asyncio
import itertools
import json
from pathlib import Path

from asgi_admission import AdmissionMiddleware
from asgi_admission.config.settings import Settings

from .app import App
from .settings import AT_REST, IN_TURN, settings_of
from .work import RunningWork

_TOKEN = "soak-operator"
_SECONDS_BETWEEN_RELOADS = 0.3
_TURNS_FROM_GRANT_TO_APP = 10


class Gate:
    def __init__(self, policy, folder, log, is_virtual, faults):
        self.work = RunningWork(policy)
        self.app = App(self.work, has_threads=not is_virtual)
        self.is_resting = False
        self._policy, self._is_virtual, self._faults = policy, is_virtual, faults
        self._file = Path(folder, f"{policy}.toml")
        self._keywords = {"log": str(log), "admin_token": _TOKEN}
        settings = self._settings(IN_TURN[0])
        if not is_virtual:  # else the file's reader would undo a reload, on the real clock
            self._write(settings)
            settings = {"config": str(self._file)}
        self.middleware = AdmissionMiddleware(faults.inside(self.app), **settings, **self._keywords)

    async def start(self):
        self.runtime = await self.middleware.started({})
        self._reloading = asyncio.create_task(self._keep_reloading())

    @property
    def is_busy(self):
        return bool(self.work) or (self.is_resting and self.work.limits != (AT_REST,))

    async def cancel(self, request_id=None, tenant=None):
        path = "/requests" if request_id is None else f"/requests/{request_id}"
        await self._admin("DELETE", path, "" if tenant is None else f"tenant={tenant}")

    async def left_behind(self):
        status = await self._admin("GET", "/status")
        names = ("in_flight", "queued", "tokens_in_flight", "buffered_bytes", "requests")
        return {name: status[name] for name in names if status[name]}

    async def _keep_reloading(self):
        for limits in itertools.islice(itertools.cycle(IN_TURN), 1, None):
            if self.is_resting:
                break
            await self._reload(limits)
            await asyncio.sleep(_SECONDS_BETWEEN_RELOADS)
        await self._reload(AT_REST)
        await asyncio.Event().wait()  # so that each census counts this task

    async def _reload(self, limits):
        settings = self._settings(limits)
        if self._is_virtual and limits.total < self.work.limits[0].total:
            for _ in range(100):  # here we can choose the moment: when too much is running
                if self.work.is_above(limits):
                    break
                await asyncio.sleep(0.003)
        self.work.limits += (limits,)
        if self._is_virtual:  # the file is read by a thread, on the real clock
            self.runtime.reload(Settings(**settings, **self._keywords))
        else:
            self._write(settings)
        while (await self._admin("GET", "/status"))["max_concurrent"] != settings["max_concurrent"]:
            await asyncio.sleep(0.02)
        for _ in range(_TURNS_FROM_GRANT_TO_APP):
            await asyncio.sleep(0)
        self.work.note_reload(limits)

    def _settings(self, limits):
        return self._faults.loosened(settings_of(self._policy, limits))

    def _write(self, settings):
        draft = self._file.with_suffix(".draft")
        draft.write_text("".join(f"{line}\n" for line in _as_toml(settings)))
        draft.replace(self._file)

    async def _admin(self, method, path, query=""):
        async def receive():
            return {"type": "http.request"}

        async def send(message):
            answer.append(message)

        answer, headers = [], [(b"authorization", f"Bearer {_TOKEN}".encode())]
        scope = {"type": "http", "method": method, "path": f"/admission{path}", "headers": headers}
        await self.middleware({**scope, "query_string": query.encode()}, receive, send)
        assert answer[0]["status"] < 300 or (answer[0]["status"], method) == (404, "DELETE"), answer
        return json.loads(answer[1]["body"] or "null")


def _as_toml(table, prefix=""):
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _as_toml(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name} = {json.dumps(value)}"
