"""A model server whose model never answers, so that requests pile up."""

import asyncio

from ..load import CHAT
from .model_app import ChatRequest

ARRIVED = "/arrived"
PARK = "park"


def add_routes(app, gated):
    arrived = 0

    def door(inner):
        """Counts. A request that asks for it is parked here, with nothing but its body."""

        async def serve(scope, receive, send):
            nonlocal arrived
            arrived += scope.get("path") == CHAT
            if scope.get("query_string") == PARK.encode():
                held = [await receive()]
                while held[-1]["more_body"]:
                    held.append(await receive())
                await asyncio.get_running_loop().create_future()
            await inner(scope, receive, send)

        return serve

    @app.post(CHAT)
    @gated
    async def chat(request: ChatRequest):
        await asyncio.get_running_loop().create_future()

    @app.get(ARRIVED)
    async def count():
        return arrived

    app.add_middleware(door)
