"""The settings and the URLs of the project that the Django recipe serves."""

import asyncio
import json

from django.http import StreamingHttpResponse
from django.urls import path
from model import generate

SECRET_KEY = "for a test"
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = __name__


async def chat(request):
    async def events(blocking):
        while event := await asyncio.to_thread(next, blocking, None):
            yield event

    stream = events(generate(json.loads(request.body)))
    return StreamingHttpResponse(stream, content_type="text/event-stream")


urlpatterns = [path("v1/chat/completions", chat)]
