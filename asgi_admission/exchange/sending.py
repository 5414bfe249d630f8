"""The `send` that the app is given. Our own answers go through it too."""

import asyncio
import time

import anyio
from starlette.types import Message

from ..wire.reply import BATCH_BYTES
from .caller import sane_id
from .life import Life
from .outbound import hear_disconnects
from .pools import watch_thread_pools
from .response import is_last

_LONG_SILENCE = 0.02


class Sending(Life):
    _dropped_since_cancel: int = 0

    async def _send(self, message: Message) -> None:
        now, account, outbound = time.monotonic(), self._account, self._outbound
        batch = account.response.batch
        if batch is not None and message.get("more_body") and not self._dropping:
            # The path of nearly every token. It is `Outbound.send`, written out to save a call.
            body, task = message.get("body", b""), asyncio.current_task(self.loop)
            if len(body) < BATCH_BYTES:
                batch += body
            else:
                account.response.note_chunk(body, now)
            account.silent_since = outbound.sending_since[task] = now
            try:
                await outbound.server_send(message)
                self._record.bytes_sent += len(body)
            except BaseException as error:
                del outbound.sending_since[task]
                if not outbound.means_lost(error, task):
                    raise
                self._client_lost()
            else:
                del outbound.sending_since[task]
                if self._dropping:
                    outbound.take_back(task)
            if len(batch) > BATCH_BYTES:
                account.response.catch_up()
        elif message["type"] == "http.response.start":
            await self._send_start(message, now)
            if self._record.phase != "streaming":
                return
        elif is_last(message):
            await self._send_last(message, now)
            return
        else:
            size = account.response.note(message, False, now)
            if self._dropping:
                await self._drop()
            else:
                account.silent_since = account.silent_since and now
                self._count(size, await outbound.send(message, now))
        if now > outbound.look_up_at and outbound.is_hogging(now):
            await hear_disconnects()
            outbound.is_hogging(now)  # the next step is measured from this turn

    async def _send_start(self, message: Message, now: float) -> None:
        account, record, response = self._account, self._record, self._account.response
        # If it has blocked the loop, clients may have left unheard. An engine never blocks.
        if self._run and now - (account.silent_since or now) > _LONG_SILENCE and not account.job:
            await hear_disconnects()
        message = {**message, "headers": list(message.get("headers", ()))}
        response.note_start(message, account.ticket.size.choices, now)
        if response.own_id is None:
            message["headers"].append((b"x-request-id", record.request_id.encode()))
        else:  # the log must have the id that the client sees
            record.request_id = sane_id(response.own_id) or record.request_id
        if self._dropping:
            await self._drop()
            return
        if self._run is not None:
            account.silent_since = now
            if response.length is None:
                record.phase = "streaming"
                self._could_be_cancelled()  # Starlette itself cancels a stream whose client left
        if await self._outbound.send(message, now):
            record.status = message["status"]
        else:
            self._client_lost()

    async def _send_last(self, message: Message, now: float) -> None:
        account = self._account
        self._only_last_chunk_left = account.response.has_ended()
        size = account.response.note(message, True, now)
        # Before the send, since servers report a finished response as a disconnect too.
        self._last_chunk = True
        self._end_app_part()
        if account.span is not None:
            account.annotate_span(self._request)
        if self._record.phase == "streaming" and not self._dropping:
            with anyio.CancelScope(shield=True):  # Starlette takes that report for a real one
                self._count(size, await self._outbound.send(message, now))
        elif not self._dropping:
            self._count(size, await self._outbound.send(message, now))
        if not (self._linger or self._just_sent_last or self._line_due):
            if not self._is_interrupted():
                account.ended_at = time.monotonic()
            self._just_sent_last = True
            self.loop.call_soon(self._after_last_chunk)

    def _count(self, size: int, was_sent: bool) -> None:
        if was_sent:
            self._record.bytes_sent += size
        else:
            self._client_lost()

    def _could_be_cancelled(self) -> None:
        if self._account.job is None and self._mode != "release":
            watch_thread_pools()

    async def _drop(self) -> None:
        if self._left_after_end_at is not None:
            left_for = time.monotonic() - self._left_after_end_at
            if not self._account.response.has_ended():  # it was the end of one turn only
                self._abandoned(None, self._left_after_end_at)
            elif left_for > self._shared.settings.disconnect_grace:  # keep-alives, for ever
                self._interrupt()
        if self._run is not None and self._run.cancelled:
            # A generator that never awaits gives the cancel nowhere else to land.
            self._dropped_since_cancel += 1
            if self._dropped_since_cancel > 1:
                await anyio.lowlevel.checkpoint()
