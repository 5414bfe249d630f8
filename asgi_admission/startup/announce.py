"""The `started` line, and warnings about settings that will not do what they seem to."""

import contextlib
import functools
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from importlib import metadata

from starlette.types import ASGIApp

from ..config.routes import WELL_KNOWN_INFERENCE, Routes
from ..config.shown import shown
from ..config.warnings import ONLY_OBSERVES, some, without_a_reading, without_effect
from ..engines.link import EngineLink
from ..gate.rules import Rules
from ..host.layers import routes_of
from ..host.workers import declared_workers, litserve_index
from ..stores.opening import without_password
from .checks import Configuration

_SHAREABLE = ("max_concurrent", "token_budget", "tenant_max_concurrent")
_WELL_KNOWN = Routes(WELL_KNOWN_INFERENCE)
_SOUNDS_LIKE_INFERENCE = re.compile(
    "predict|infer|generat|complet|chat|embed|classif|rerank|transcri|translat|summar|detect"
    "|image|video|audio|moderat|segment|caption|speech|txt2|img2|upscal|diffus|invok|invocation"
    "|(?<![a-z])(scor|tts|ocr|v?llm|(ask|run|runsync)(?![a-z]))",
    re.IGNORECASE,
)


def announce(
    configuration: Configuration,
    engine: EngineLink,
    rules: Rules,
    app: ASGIApp,
    routes: tuple[str, ...],
    drains: bool,
) -> None:
    settings, device, log = configuration.settings, configuration.device, configuration.log
    in_force = shown(settings) | {
        "max_concurrent": rules.max_concurrent,
        "token_budget": rules.token_budget,
        "cache_tokens": rules.cache_tokens or "off",
        "policy": rules.policy,
        "routes": routes,
        "drain_on_sigterm": drains,
        "memory": device.name if device else "off",
        "shared": settings.shared and without_password(settings.shared.get_secret_value()),
    }
    sources = {"max_concurrent": "default"}
    sources |= {place[0]: by for place, by in configuration.origins.items() if len(place) == 1}
    sources |= dict.fromkeys(rules.from_engine, "engine")
    if not engine.is_generic and settings.routes is None:
        sources["routes"] = "engine"
    if rules.policy != settings.policy:
        sources["policy"] = "engine"
    if drains != settings.drain_on_sigterm:
        sources["drain_on_sigterm"] = "server"
    scopes = {
        name: "shared" if settings.shared and name not in rules.from_engine else "process"
        for name in _SHAREABLE
        if in_force[name] is not None
    }
    fields = {"settings": in_force, "sources": sources, "limits": scopes}
    message = " ".join([_of_limits(rules, engine, routes, scopes), *_of_cache(rules)])
    heading = {"message": message, "version": installed_version()}
    log.emit("started", {**heading, **fields, "engine": engine.describe()})
    for code, message in _warnings(configuration, engine, rules, scopes):
        log.warn(code, message)
    has_classify = configuration.hooks.classify is not None
    mistakes = without_effect(settings, has_classify, rules)
    for message in (*mistakes, *_about_routes(configuration, engine, app)):
        log.warn("setting_without_effect", message, on_stderr=True)
    if engine.is_generic and settings.routes is None:
        for message in _gated_by_accident(configuration, app):
            log.warn("routes_gated", message, on_stderr=True)


def _of_limits(
    rules: Rules, engine: EngineLink, routes: tuple[str, ...], scopes: dict[str, str]
) -> str:
    where = f"{len(routes)} routes" if len(routes) > 3 else ", ".join(routes)
    where = "every POST route" if routes == ("POST /*",) else where
    if rules.observes:
        return f"Requests to {where} are logged. {ONLY_OBSERVES}"
    if rules.never_waits:
        return f"Requests to {where} are logged, and never wait."
    whose = f" for {engine.engine.name}" if "max_concurrent" in rules.from_engine else ""
    whose += " in all workers together" if scopes["max_concurrent"] == "shared" else ""
    running = f"{rules.max_concurrent} requests run at once{whose}"
    parts = [
        f"At first {running}, and the limit is then found by trying more while requests wait"
        if rules.finds_limit
        else f"Up to {running}",
        f"up to {rules.max_queue} wait in {rules.policy} order",
        rules.handles_overload and "fewer run under overload",
        rules.ttft_target and f"the first token is due in {rules.ttft_target:g} s",
        rules.tpot_target and f"each token is due in {rules.tpot_target * 1000:g} ms",
        rules.classes and f"the classes are {some(list(rules.classes))}",
    ]
    return f"Gated: {where}. " + "; ".join(part for part in parts if isinstance(part, str)) + "."


def _of_cache(rules: Rules) -> Iterator[str]:
    if rules.cache_tokens:
        yield f"A prefix cache of {rules.cache_tokens} tokens is mirrored."
    if why := rules.why_cache_holds_nothing:
        yield f"Nothing is held for the prefix cache. {why}"


def _about_routes(configuration: Configuration, engine: EngineLink, app: ASGIApp) -> Iterator[str]:
    served = routes_of(app)
    for route in configuration.settings.routes or () if served else ():
        if not any(_may_overlap(route, method, path) for method, path in served):
            yield f"ADMISSION_ROUTES has {route!r}, which matches none of the app's routes."
    if engine.options.keepalive and not configuration.settings.keepalive:
        yield (
            f"{engine.engine.name}'s keep-alives do not reach requests that wait here. "
            f"Set ADMISSION_KEEPALIVE={engine.options.keepalive:g}."
        )


def _may_overlap(route: str, method: str, path: str) -> bool:
    wanted_method, wanted = route.split()
    if method not in ("*", wanted_method) and (wanted_method != "*" or method == "WS"):
        return False
    # A parameter is a gap, and so is the rest of a mount's path.
    served = re.sub(r"/\{path\}$|\{[^/]*\}", "*", path).rstrip("/") or "/"
    if "*" in wanted and "*" in served:  # each has a gap, which the other may fill
        before, other = wanted.partition("*")[0], served.partition("*")[0]
        if before.startswith(other) or other.startswith(before):
            return True
    # The app may be mounted under a prefix.
    return fnmatchcase(served, wanted) or fnmatchcase(wanted, f"*{served}")


def _gated_by_accident(configuration: Configuration, app: ASGIApp) -> Iterator[str]:
    exempt, served = Routes(configuration.settings.exempt_routes), routes_of(app)
    posts = (path for method, path in served if method == "POST")
    gated = [path for path in posts if not exempt.cover(f"POST {path}")]
    if any(path.endswith("/queue/join") for path in gated):
        yield (
            "Gradio's POST only puts a job in its own queue, so gating it limits nothing. "
            "Use admit() in the function, and list Gradio's routes in ADMISSION_EXEMPT_ROUTES."
        )
        return
    inference = list(filter(_is_inference, gated))
    others = [path for path in gated if path not in inference]
    # A mounted app that does not show its routes may be the model's, so it has to stay gated.
    inference += [path.removesuffix("{path}") + "*" for method, path in served if method == "*"]
    if inference and others and "/*" not in inference:
        yield (
            f"Every POST route is gated, so these also wait behind the model: {some(others)}. "
            f"To leave them out, set ADMISSION_ROUTES='{','.join(inference)}'."
        )
    elif len(others) > 1 or (others and inference):
        yield (
            f"Every POST route is gated, so all of these wait behind the model: {some(others)}. "
            "Name those that run it in ADMISSION_ROUTES, to leave the others out."
        )


def _is_inference(path: str) -> bool:
    return bool(_WELL_KNOWN.cover(f"POST {path}") or _SOUNDS_LIKE_INFERENCE.search(path))


def _warnings(
    configuration: Configuration, engine: EngineLink, rules: Rules, scopes: dict[str, str]
) -> Iterator[tuple[str, str]]:
    settings, hooks = configuration.settings, configuration.hooks
    workers = engine.capacity.api_processes if engine.capacity else declared_workers()
    several = f"{workers} workers" if workers > 1 else litserve_index() and "LitServe's API servers"
    own = scopes.keys() - rules.from_engine
    if several and own and settings.shared is None and not rules.observes:
        yield (
            "limits_not_shared",
            f"Each of {several} finds a limit of its own. To share one, set "
            "ADMISSION_MAX_CONCURRENT and ADMISSION_SHARED."
            if rules.finds_limit and own == {"max_concurrent"}
            else f"Each of {several} has the whole limit. Set ADMISSION_SHARED to share it.",
        )
    if configuration.device is None:
        unused = ["on_memory_pressure"] if hooks.on_memory_pressure else []
        yield from (("memory_not_used", each) for each in without_a_reading(settings, *unused))
    elif not engine.is_generic:
        instead = f"a budget of {rules.token_budget} tokens" if rules.token_budget else "permits"
        yield (
            "memory_not_used",
            f"{engine.engine.name} takes its GPU memory at the start, so requests are admitted "
            f"by {instead}, not by free memory.",
        )
    elif (need := configuration.need) and not (need.fixed or need.cache or hooks.classify):
        yield (
            "memory_not_used",
            "Only HEADROOM is kept free, since nothing says what a request needs. "
            "Set MODEL, KV_BYTES_PER_TOKEN or REQUEST_MEMORY.",
        )


@functools.cache
def installed_version() -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version("asgi-admission")
    return None
