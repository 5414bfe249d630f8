"""What a task has under way, read from its coroutines' frames and from private fields.

Starlette offers no handle on a response's generator, nor on the task in which a BaseHTTPMiddleware
runs the endpoint, and anyio tells only a task itself whether it is shielded. Stopping an app needs
all three. A disconnect under `ON_DISCONNECT=auto` needs none. If a release hides them, nothing is
found, and tests/host/test_frames.py fails.
"""

import asyncio
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from starlette.concurrency import iterate_in_threadpool
from starlette.middleware.base import BaseHTTPMiddleware

NO_RESPONSE = "No response returned."  # what BaseHTTPMiddleware raises


def chain_of_base_http(task: asyncio.Task[Any]) -> list[Any]:
    """The task, and those that each BaseHTTPMiddleware within it has started: the app's last."""
    for frame in _frames_of(task):
        if frame.f_code is BaseHTTPMiddleware.__call__.__code__:
            # anyio has no public list of a group's tasks. Without one, the chain ends here.
            group = frame.f_locals.get("task_group")
            members = getattr(group, "_tasks", None)
            members = members or getattr(getattr(group, "cancel_scope", None), "_tasks", ())
            for child in members:
                if child.get_name().endswith("call_next.<locals>.coro") and child is not task:
                    return [*{task, *members} - {child}, *chain_of_base_http(child)]
    return [task]


def is_shielded(task: asyncio.Task[Any]) -> bool:
    """By an anyio cancel scope."""
    return any(scope.shield for scope in _scopes_of(task))


def groups_around_the_shield(task: asyncio.Task[Any]) -> Iterator[Any]:
    """The cancel scopes of its own anyio task groups that have children, outside any shield."""
    for scope in reversed(list(_scopes_of(task))):
        if scope.shield:
            return
        inner = getattr(scope, "_child_scopes", ())
        members = {*getattr(scope, "_tasks", ()), *map(_host_of, inner)}
        if _host_of(scope) is task and members - {task}:
            yield scope


def awaited_by(task: asyncio.Task[Any]) -> asyncio.Future[Any] | None:
    """None while it is ready to run."""
    return getattr(task, "_fut_waiter", None)


def generator_of(task: asyncio.Task[Any]) -> Any:
    """That of the streaming response which this task awaits."""
    return next(_generators_in(_frames_of(task)), None)


def generator_being_sent() -> Any:
    """By the streaming response that has called us. It is parked at its `yield`."""
    callers = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(filter(is_parked, _generators_in(callers)), None)


def plain_generator_in(generator: Any) -> Any:
    """Starlette steps a plain generator in threads, from within an async one."""
    if generator and generator.ag_frame and generator.ag_code is iterate_in_threadpool.__code__:
        inner = generator.ag_frame.f_locals.get("iterator")
        return inner if inspect.isgenerator(inner) else None
    return None


def is_parked(generator: Any) -> bool:
    """At a `yield`."""
    return bool(generator and generator.ag_frame and not generator.ag_running)


def _scopes_of(task: asyncio.Task[Any]) -> Iterator[Any]:
    """anyio's cancel scopes, from the innermost, on through those of the task's own group."""
    states = getattr(sys.modules.get("anyio._backends._asyncio"), "_task_states", {})
    scope = getattr(states.get(task), "cancel_scope", None)
    while scope is not None:
        yield scope
        scope = getattr(scope, "_parent_scope", None)


def _host_of(scope: Any) -> Any:
    return getattr(scope, "_host_task", None)


def _generators_in(frames: Iterable[FrameType]) -> Iterator[Any]:
    bodies = (getattr(frame.f_locals.get("self"), "body_iterator", None) for frame in frames)
    return filter(inspect.isasyncgen, bodies)


def _frames_of(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    awaited: Any = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        yield frame
        awaited = awaited.cr_await
