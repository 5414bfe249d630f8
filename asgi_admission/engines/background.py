"""Notices a response that the engine goes on with in the background, after it has answered."""

import asyncio
from typing import Any

from .base import current_job


def note_background_tasks(app_state: object) -> None:
    """Both engines keep such a response's task in a dictionary, by the response's id."""
    if responses := getattr(app_state, "openai_serving_responses", None):
        responses.background_tasks = _NotingTasks(responses)


class _NotingTasks(dict[str, asyncio.Task[Any]]):
    def __init__(self, responses: Any) -> None:
        super().__init__(responses.background_tasks)
        self._responses = responses

    def __setitem__(self, response_id: str, task: asyncio.Task[Any]) -> None:
        super().__setitem__(response_id, task)
        if (job := current_job.get()) and job.on_background:
            job.on_background(task, lambda: self._responses.cancel_responses(response_id))
