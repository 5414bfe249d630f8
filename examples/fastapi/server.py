"""A small chat server on transformers, whose generation stops when its client leaves."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

import torch
from fastapi import FastAPI
from fastapi.responses import Response, StreamingResponse
from pydantic import BaseModel, Field
from transformers import AsyncTextIteratorStreamer, AutoModelForCausalLM, AutoTokenizer

from asgi_admission import AdmissionMiddleware, current_request

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

app = FastAPI()
app.add_middleware(AdmissionMiddleware)


class Message(BaseModel):
    role: str
    content: str


class Chat(BaseModel):
    messages: list[Message] = Field(min_length=1)
    max_tokens: int = Field(256, ge=1, le=2048)
    stream: bool = False


def generate(chat: Chat, streamer: AsyncTextIteratorStreamer) -> str:
    """Runs in a thread, which keeps the permit until it returns. Gives the finish reason."""
    request = current_request()

    def client_left(tokens: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        return torch.full((len(tokens),), request.disconnected)  # asked between tokens

    try:
        messages = [message.model_dump() for message in chat.messages]
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        (tokens,) = model.generate(
            **prompt,
            max_new_tokens=chat.max_tokens,
            stopping_criteria=[client_left],
            streamer=streamer,
        )
    except Exception:
        streamer.end()  # or its reader would wait for ever
        raise
    if tokens[-1] == tokenizer.eos_token_id:
        reason = "stop"
    else:
        reason = "abort" if request.disconnected else "length"
    read = prompt["input_ids"].shape[1]
    request.report(prompt_tokens=read, completion_tokens=len(tokens) - read, finish_reason=reason)
    return reason


@app.post("/v1/chat/completions")
async def chat_completions(chat: Chat) -> Any:
    streamer = AsyncTextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    generation = asyncio.create_task(asyncio.to_thread(generate, chat, streamer))

    async def events() -> AsyncIterator[str]:
        async for text in streamer:
            if text:
                yield event({"delta": {"content": text}})
        yield event({"delta": {}, "finish_reason": await generation})
        yield "data: [DONE]\n\n"

    if chat.stream:
        return StreamingResponse(events(), media_type="text/event-stream")
    message = {"role": "assistant", "content": "".join([text async for text in streamer])}
    choice = {"index": 0, "message": message, "finish_reason": await generation}
    return {"object": "chat.completion", "model": MODEL, "choices": [choice]}


@app.get("/health")
async def health() -> Response:
    return Response()


def event(choice: dict[str, object]) -> str:
    chunk = {"object": "chat.completion.chunk", "model": MODEL, "choices": [{"index": 0, **choice}]}
    return f"data: {json.dumps(chunk)}\n\n"
