"""Our waiters in the engines' own reports of their load."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace as Fields

import pytest
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.routing import Route

from asgi_admission.engines.load import add_to_gauge
from asgi_admission.engines.server_state import ServerState, Waiting
from asgi_admission.engines.sglang import SGLang
from tests.harness import Call, turns, until

from . import sglang_double, vllm_double

pytestmark = pytest.mark.anyio
PAGE = """# HELP vllm:num_requests_waiting Number of requests waiting.
vllm:num_requests_waiting{{engine="0",model_name="a}} \\"b"}} {}
vllm:num_requests_waiting{{engine="1",model_name="a}} \\"b"}} {}
vllm:num_requests_waiting_by_reason{{engine="0",reason="capacity"}} {}
vllm:num_requests_waiting_by_reason{{engine="0",reason="deferred"}} 1.0
vllm:num_requests_waiting_by_reason{{engine="1",reason="capacity"}} {}
vllm:num_requests_running{{engine="0"}} 4.0
"""


def vllm_process(**shape):
    engine = vllm_double.Double(max_concurrent=1, **shape)
    engine.app.routes[:0] = [
        Route("/metrics", PlainTextResponse(PAGE.format(2.0, 0.0, 1.0, 0.0))),
        Route("/load", JSONResponse({"server_load": 1})),
    ]
    return engine


async def test_waiting_sequences_are_spread_over_the_engines_own_series(log):
    engine = vllm_process(engines=2)
    calls = [engine.call(body={"prompt": "Hi", "n": n}) for n in (1, 1, 4)]
    await turns()
    assert (await engine.get("/metrics")).body.decode().startswith(PAGE.format(5.0, 2.0, 4.0, 2.0))
    await engine.finish(*calls)
    assert (await engine.get("/metrics")).body.decode().startswith(PAGE.format(2.0, 0.0, 1.0, 0.0))


async def test_each_api_process_reports_the_waiters_of_all_once(log):
    first, second = (vllm_process(engines=2, processes=2) for _ in range(2))
    calls = [first.call() for _ in range(4)], [second.call() for _ in range(2)]

    async def reports_four(engine):
        page = (await engine.get("/metrics")).body.decode()
        return page.startswith(PAGE.format(4.0, 2.0, 3.0, 2.0))

    await until(lambda: reports_four(first))
    await until(lambda: reports_four(second))
    await first.finish(*calls[0])
    await second.finish(*calls[1])


def test_a_process_that_died_has_no_waiters_and_the_last_one_removes_the_file(tmp_path):
    program = f"""
import os, tempfile
from asgi_admission.engines.server_state import ServerState, Waiting
tempfile.tempdir, os.getppid = {str(tmp_path)!r}, lambda: {os.getppid()}
other = ServerState.shared()
other.set_waiting(Waiting(5, 50))
other.own.progress += 3
print(flush=True)
input()
"""
    ours = ServerState.shared()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as other:
        other.stdout.readline()
        assert ours.all_waiting() == Waiting(5, 50)
        other.kill()
    assert (ours.all_waiting(), ours.all_progress()) == (Waiting(0, 0), 3)
    ours.leave()
    assert list(tmp_path.iterdir()) == []


async def test_without_a_folder_to_share_each_process_reports_its_own(log, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    engine = vllm_process(engines=2, processes=2)
    calls = [engine.call(), engine.call()]
    await turns()
    assert (await engine.get("/metrics")).body.decode().startswith(PAGE.format(3.0, 0.0, 2.0, 0.0))
    assert "temporary folder" in log.only("warning", code="engine_hook_missing")["message"]
    await engine.finish(*calls)


@pytest.mark.parametrize(("is_tracked", "load"), [(True, 12), (False, 1)])
async def test_the_server_load_counts_requests_if_vllm_tracks_it(log, is_tracked, load):
    engine = vllm_process()
    engine.app.state.enable_server_load_tracking = is_tracked
    calls = [engine.call(body={"prompt": "Hi", "n": 2}) for _ in range(12)]
    await turns()
    answer = await engine.get("/load")
    assert json.loads(answer.body) == {"server_load": load}
    assert answer.headers["content-length"] == str(len(answer.body))
    await engine.finish(*calls)


async def test_the_orca_header_is_made_from_figures_with_our_waiters(log, monkeypatch):
    own = [("kv_cache_usage_perc", 0.5), ("num_requests_waiting", 2.0)]
    orca = Fields(get_named_metrics_from_prometheus=lambda: own)
    monkeypatch.setitem(sys.modules, "vllm.entrypoints.serve.utils.orca_metrics", orca)
    engine = vllm_process()
    calls = [engine.call() for _ in range(4)]
    await turns()
    assert orca.get_named_metrics_from_prometheus() == [own[0], ("num_requests_waiting", 5.0)]
    await engine.finish(*calls)


async def test_sglangs_loads_have_our_waiters_and_their_prompts(log, monkeypatch):
    engine = sglang_double.Double(monkeypatch, ranks=2, max_concurrent=1)
    engine.load.num_total_tokens, engine.load.queues = 100, Fields(waiting=0)
    calls = [Call(engine.app, body={"prompt": [7] * 10}) for _ in range(4)]
    await turns()
    for _ in range(2):  # the engine's own record is left as it was
        loads = await engine.get_loads()
        seen = [
            (each.num_waiting_reqs, each.queues.waiting, each.num_total_tokens) for each in loads
        ]
        assert seen == [(2, 2, 115), (1, 1, 115)]
    await engine.finish(*calls)


def test_sglangs_ranks_of_one_engine_agree_and_only_the_total_of_its_priorities_grows():
    page = b"""sglang:num_queue_reqs{dp_rank="0",priority="",tp_rank="0"} %a
sglang:num_queue_reqs{dp_rank="0",priority="",tp_rank="1"} %a
sglang:num_queue_reqs{dp_rank="0",priority="5",tp_rank="0"} 1.0
sglang:num_queue_reqs{dp_rank="1",priority="",tp_rank="2"} %a
"""
    (gauge,) = SGLang.waiting_gauges
    assert add_to_gauge(page % (1.0, 1.0, 0.0), gauge, 5) == page % (4.0, 4.0, 2.0)


async def test_waiters_of_a_paused_class_are_no_load_on_the_engine(log):
    engine = vllm_process(classes={"batch": {"service_tiers": ["flex"], "max_concurrent": 0}})
    call = engine.call(body={"prompt": "Hi", "service_tier": "flex"})
    await turns()
    assert (await engine.get("/metrics")).body.decode().startswith(PAGE.format(2.0, 0.0, 1.0, 0.0))
    call.leave()
    assert (await call).sent == []
