"""What `asgi-admission run` does in a process that serves: it wraps the app that uvicorn loaded."""

import gc
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from starlette.middleware import Middleware

from ..host import workers
from ..middleware import AdmissionMiddleware
from ..telemetry.log import tell_operator


def gate(config: Any) -> None:
    loaded = config.loaded_app
    workers.declare(getattr(config, "workers", None) or 1)
    if has_middleware(loaded):
        tell_operator("the app has the middleware already, so `run` adds none.")
    elif type(loaded).__name__ == "ProxyHeadersMiddleware":
        loaded.app = AdmissionMiddleware(loaded.app)  # inside it, to see the client and not a proxy
    else:
        config.loaded_app = AdmissionMiddleware(loaded)


def has_middleware(app: object) -> bool:
    """Built or only declared, at any depth. ASGI has no one name for the app inside a wrapper or
    a mount, so this follows whatever can be called. It runs none of the app's code."""
    seen, left = {id(app): app}, [app]
    while left:
        part = left.pop()
        is_class = issubclass(type(part), type)
        kind: Any = part if is_class else type(part)
        if issubclass(kind, AdmissionMiddleware):
            return True
        for inner in () if is_class else _inside(part):
            may_lead_on = callable(inner) or type(inner) in (list, tuple, dict, Middleware)
            if may_lead_on and id(inner) not in seen:
                seen[id(inner)] = inner
                left.append(inner)
    return False


def _inside(part: object) -> Iterable[object]:
    if type(part) is FunctionType:
        found = gc.get_referents(*part.__closure__ or ())
        if part.__code__.co_argcount == 3:  # scope, receive, send
            found += map(part.__globals__.get, part.__code__.co_names)
        # Code that only names the class may never use it.
        return (value for value in found if not issubclass(type(value), type))
    found = gc.get_referents(part)
    return found + [value for each in found if type(each) is dict for value in each.values()]
