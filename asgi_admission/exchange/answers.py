"""The responses that we send in the app's place."""

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ..layers import Wrapper
from ..wire.refusal import Refusal

_EXPOSED = (b"access-control-expose-headers", b"retry-after, retry-after-ms, x-request-id")


async def refusal_messages(
    refusal: Refusal, scope: Scope, receive: Receive, cors: Wrapper | None
) -> list[Message]:
    """With the headers that the app's CORS middleware, inside us, would have added."""
    messages: list[Message] = []

    async def keep(message: Message) -> None:
        messages.append(message)

    response = Response(refusal.body, refusal.status, refusal.headers)
    await (cors(response) if cors else response)(scope, receive, keep)
    if any(name == b"origin" for name, _ in scope["headers"]):
        messages[0]["headers"] = [*messages[0]["headers"], _EXPOSED]
    return messages


async def answer_nobody(scope: Scope, receive: Receive, send: Send) -> None:
    await Response(status_code=499)(scope, receive, send)
