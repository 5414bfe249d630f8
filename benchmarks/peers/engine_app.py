"""The simulated engine behind a FastAPI endpoint, where every contender can guard it."""

from fastapi import Request

from .. import simulated_app
from ..load import CHAT


def add_routes(app, gated):
    (generate,) = (route.endpoint for route in simulated_app.bare().routes if route.path == CHAT)

    @app.post(CHAT)
    @gated
    async def chat(request: Request):
        return await generate(request)
