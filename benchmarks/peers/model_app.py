"""What a FastAPI model server does around its model, with a model that takes no time."""

import asyncio
import json
import time
import uuid

from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from ..load import CHAT

MODELS = "/v1/models"
WORDS = (" The", " permit", " covers", " the", " work", " and", " not", " the", " headers", ".")


class Message(BaseModel):
    role: str
    content: str


class ChatRequest(BaseModel):
    model: str
    messages: list[Message]
    max_tokens: int
    temperature: float = 1.0
    stream: bool = False


def chat_body(prompt_bytes=2048, **options):
    sentence = "".join(WORDS)
    prompt = (sentence * (prompt_bytes // len(sentence) + 1))[:prompt_bytes]
    messages = [
        {"role": "system", "content": "You are a helpful assistant."},
        {"role": "user", "content": prompt},
    ]
    return json.dumps({"model": "model", "messages": messages, **options}).encode()


def add_routes(app, gated):
    app.post(CHAT)(gated(chat))
    app.get(MODELS)(models)


async def chat(request: ChatRequest):
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time())}
    head["model"] = request.model
    if request.stream:
        return StreamingResponse(chunks(head, request.max_tokens), media_type="text/event-stream")
    await asyncio.sleep(0)  # the model's turn
    text = "".join(WORDS[position % len(WORDS)] for position in range(request.max_tokens))
    prompt_tokens = sum(len(message.content) for message in request.messages) // 4
    message = {"role": "assistant", "content": text}
    return {
        **head,
        "object": "chat.completion",
        "choices": [{"index": 0, "message": message, "finish_reason": "length"}],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": request.max_tokens,
            "total_tokens": prompt_tokens + request.max_tokens,
        },
    }


async def chunks(head, tokens):
    for position in range(tokens):
        await asyncio.sleep(0)  # the model's turn
        choice = {
            "index": 0,
            "delta": {"content": WORDS[position % len(WORDS)]},
            "logprobs": None,
            "finish_reason": "length" if position == tokens - 1 else None,
        }
        chunk = {**head, "object": "chat.completion.chunk", "choices": [choice]}
        yield f"data: {json.dumps(chunk)}\n\n"
    yield "data: [DONE]\n\n"


async def models():
    model = {"id": "model", "object": "model", "created": 0, "owned_by": "benchmark"}
    return {"object": "list", "data": [model]}
