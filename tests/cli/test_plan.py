"""`plan`, on the middleware's own logs of a modelled engine whose costs it is not told."""

import functools
import json
import random
import sys
from dataclasses import replace
from pathlib import Path
from statistics import mean

import pytest

from asgi_admission.cli import main
from asgi_admission.cli.plan.excerpt import read_excerpt
from asgi_admission.cli.plan.gaps import fill_gaps
from asgi_admission.cli.plan.server import Server
from asgi_admission.cli.plan.traffic import Traffic
from asgi_admission.cli.reading import Logs
from asgi_admission.simulation.batch import Batch, StepCosts
from asgi_admission.simulation.replay import replay
from asgi_admission.simulation.traffic import Request, Turn, agent

from .logs import abandoned, as_log, refused, request, started
from .modelled_logs import log_of

CARD, SEATS = StepCosts((30, 1.5, 0.0002), (30, 0.3, 0.000004)), 8
RELEASED = Path(__file__).parent / "released"
TENANT = {"tenant_header": "x-tenant"}


def chats(load, count=120, seed=1, **fields):
    """At that share of the capacity, which is about 4 requests a second."""
    rng, at = random.Random(seed), 0
    for place in range(count):
        at += rng.expovariate(4 * load)
        tenant = {"x-tenant": "bulk" if place % 2 else "<b>chat"}
        yield Request(at, rng.randint(50, 750), rng.randint(4, 36), headers=tenant, **fields)


@functools.cache
def true_capacity():
    sizes = [(each.prompt, each.output) for each in chats(1)]
    sent = replay(Batch(CARD, SEATS), None, [[Request(0, *each)] for each in sizes * 5])
    return 5 * sum(map(sum, sizes)) / max(each.ended_at for each in sent)


@functools.cache
def observed(load=0.5, stream=True, tells_sizes=True, **fields):
    clients = [[each] for each in chats(load, stream=stream, **fields)]
    return log_of(Batch(CARD, SEATS), clients, tells_sizes=tells_sizes, observe=True, **TENANT)[0]


class Planner:
    def __init__(self, folder, capture):
        self._folder, self._capture = folder, capture

    def file(self, text, name="admission.log"):
        (self._folder / name).write_text(text if isinstance(text, str) else as_log(text))
        return str(self._folder / name)

    def run(self, log, *options):
        return main(["plan", self.file(log), *options]), *self._capture.readouterr()

    def text(self, log, *options):
        status, out, err = self.run(log, *options)
        assert (status, err) == (0, "")
        return out

    def json(self, log, *options):
        found = json.loads(self.text(log, *options, "--json"))
        found["runs"] = {each["name"]: each for each in found["runs"]}
        return found | {"doubts": {each["code"] for each in found["doubts"]}}

    def excerpt(self, log):
        return read_excerpt(Logs([self.file(log)]))


@pytest.fixture
def plan(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Planner(tmp_path, capfd)


@pytest.mark.parametrize("stream", [True, False])
def test_it_finds_the_capacity_and_reproduces_the_log(plan, stream):
    found = plan.json(observed(stream=stream))
    assert found["capacity_tokens_per_second"] == pytest.approx(true_capacity(), rel=0.05)
    assert found["capacity_range"][0] < true_capacity() < found["capacity_range"][1]
    assert found["peak_share"] == pytest.approx(0.5, abs=0.1)
    logged, modelled = (found["fit"][each]["all"] for each in ("logged", "modelled"))
    assert modelled["total_ms"] == pytest.approx(logged["total_ms"], rel=0.05)
    assert found["replicas"] == 1
    assert found["doubts"] == {"no_patience"} | (set() if stream else {"no_streams"})
    assert (found["runs"]["bare"]["all"]["first_token_ms"] is not None) == stream


@pytest.mark.parametrize("stream", [True, False])
def test_seats_that_the_log_does_not_name_show_in_its_times(plan, stream):
    found = plan.json(observed(0.9, stream, tells_sizes=False))
    assert (found["fit"]["seats"], "seats_inferred" in found["doubts"]) == (SEATS, True)


def test_seats_that_never_filled_are_an_assumption_that_the_range_allows_for(plan):
    found = plan.json(observed(0.25, tells_sizes=False))
    assert "seats_assumed" in found["doubts"]
    assert found["capacity_range"][0] < true_capacity()


def test_it_predicts_what_more_load_does(plan):
    impatient = {"declares": 5, "patience": 5}
    found = plan.json(observed(stream=False, **impatient), "--load", "4")
    clients = [[[each] for each in chats(2, 480, seed, **impatient)] for seed in range(8)]
    really = mean(sum(r.was_served for r in replay(Batch(CARD, SEATS), None, c)) for c in clients)
    bare, gated = (found["runs"][name]["all"] for name in ("bare", "defaults"))
    assert bare["requests"] == gated["requests"] == 480
    assert bare["served"] == pytest.approx(really, rel=0.25)
    assert gated["served"] > 1.5 * bare["served"]
    assert found["replicas"] in (2, 3)
    assert found["chosen"]["based_on"] == "defaults"


def test_a_config_splits_all_runs_by_its_classes_and_holds_them_to_its_targets(plan, monkeypatch):
    log = observed()
    monkeypatch.setenv("ADMISSION_MAX_CONCURRENT", "1")  # the shell's settings are not the file's
    config = "observe = true\nttft_target = 2\n[classes.batch]\ntenants = ['bulk']\npriority = 10\n"
    config += "[classes.unseen]\nheaders = { x-kind = 'other' }"
    plan.file(config, "two.toml")
    found = plan.json(log, "--load", "2.5", "--config", "two.toml")
    bare, ours = (found["runs"][name]["classes"] for name in ("bare", "two.toml"))
    assert [each["class"] for each in bare] == [each["class"] for each in ours]
    assert [(each["class"], each["with_target"] > 0) for each in bare] == [
        ("batch", False),
        ("default", True),
    ]
    assert ours[1]["within_target"] > 0.9 * ours[1]["requests"] > 2 * bare[1]["within_target"]
    assert found["chosen"]["based_on"] == "two.toml"
    assert "empty_class" in found["doubts"]


@pytest.mark.parametrize(("target", "enough"), [("45ms", range(2, 9)), ("1ms", [None])])
def test_a_target_takes_more_replicas_unless_none_can_meet_it(plan, target, enough):
    found = plan.json(observed(), "--config", plan.file(f"tpot_target = '{target}'", "a.toml"))
    assert found["replicas"] in enough


def test_it_chooses_a_limit_where_that_clearly_serves_more(plan):
    plan.file("max_concurrent = 1", "one.toml")
    found = plan.json(observed(), "--config", "one.toml")
    assert found["runs"]["one.toml"]["all"]["total_ms"]["p90"] > 10_000
    assert "max_concurrent" not in found["chosen"]["settings"]


def test_a_gated_log_is_replayed_under_its_own_settings(plan):
    clients = [[each] for each in chats(0.8, stream=True)]
    log, sent = log_of(Batch(CARD, SEATS), clients, max_concurrent=3, max_queue=2)
    found = plan.json(log)
    logged, modelled = (found["fit"][each]["all"] for each in ("logged", "modelled"))
    assert logged["refused"] == sum(each.status == 503 for each in sent) > 20
    assert modelled["refused"] == pytest.approx(logged["refused"], rel=0.25)
    assert found["runs"]["logged settings"]["settings"] == {"max_concurrent": 3, "max_queue": 2}


def test_conversations_that_outgrow_the_cache_at_more_load(plan):
    turns = [Turn(0, 2, 3000 + 200 * turn, 2800 + 200 * turn, 8) for turn in range(12)]
    clients = [agent({number: turns}, stream=True) for number in range(1, 5)]
    batch = Batch(CARD, SEATS, 24_000)
    log, _ = log_of(batch, clients, tells_sizes=True, observe=True, cache_tokens=24_000)
    found = plan.json(log, "--load", "3")
    logged, modelled = (found["fit"][each]["all"] for each in ("logged", "modelled"))
    assert modelled["cached_share"] == pytest.approx(logged["cached_share"], abs=0.02)
    bare = found["runs"]["bare"]["all"]
    assert bare["cached_share"] < 0.3 < 0.8 < logged["cached_share"]
    assert bare["requests"] < 3 * logged["requests"] / 2  # each turn waits for the one before


def test_a_load_that_never_varied_gives_only_ranges(plan):
    one_by_one = [[replace(each, at=0) for each in chats(1, 40, stream=True)]]
    found = plan.json(log_of(Batch(CARD, SEATS), one_by_one, tells_sizes=True, observe=True)[0])
    assert "wide_range" in found["doubts"]
    assert [found[key] for key in ("capacity_tokens_per_second", "replicas", "chosen")] == [
        None
    ] * 3
    assert found["capacity_range"][0] < true_capacity() < found["capacity_range"][1]


def test_times_that_do_not_follow_from_tokens_give_no_plan(plan):
    rng = random.Random(1)
    log = [request(30 * at, total_ms=10 ** rng.uniform(2, 4), ttft_ms=None) for at in range(60)]
    found = plan.json(log)
    assert "poor_fit" in found["doubts"]
    assert (found["capacity_range"], found["runs"]) == (None, {})


@pytest.mark.parametrize(
    ("log", "doubt"),
    [
        ([], "few_requests"),
        ([request(at) for at in range(29)], "few_requests"),
        ([refused("queue_full", at=at) for at in range(50)], "few_requests"),
        (
            [request(at, prompt_tokens=None, completion_tokens=None) for at in range(50)],
            "no_tokens",
        ),
    ],
)
def test_too_little_gives_nothing_and_says_why(plan, tmp_path, log, doubt):
    found = plan.json(log)
    assert (found["doubts"], found["fit"], found["replicas"]) == ({doubt}, None, None)
    assert "No plan" in plan.text(log)


def test_lines_of_several_servers_are_doubted(plan):
    assert "not_one_server" in plan.json(observed() * 3)["doubts"]


@pytest.mark.parametrize("release", ["first.jsonl", "second.jsonl"])
def test_a_log_of_an_earlier_release(plan, release):
    first, *lines = map(json.loads, (RELEASED / release).read_text().splitlines())
    today = map(json.loads, observed(0.25, tells_sizes=False).splitlines())
    old = [{name: each[name] for name in lines[-1]} for each in today if each["event"] == "request"]
    found = plan.json([first | {"time": old[0]["time"]}, *old])
    assert found["fit"]["error"] < 0.02
    assert found["runs"]["logged settings"]["settings"] == {"max_concurrent": 1, "max_queue": 1}


@pytest.mark.parametrize(
    "fields",
    [{"settings": {"classes": 3}}, {"settings": {"policy": []}}, {"engine": {"batch_size": -1}}],
)
def test_a_damaged_started_line_counts_as_unknown(plan, fields):
    server = Server(plan.excerpt([started() | fields, request()]).started)
    assert not server.knows_seats
    assert (server.chosen is None) == ("settings" in fields)


def test_of_a_long_log_it_takes_the_busiest_hour(plan):
    night = [request(at) for at in range(0, 86_400, 120)]
    rush = [request(50_000 + at, completion_tokens=50) for at in range(300)]
    excerpt = plan.excerpt([*rush, *night])
    assert excerpt.of_requests == 1020
    assert sum(each.output == 50 for each in excerpt.visits) == 300
    assert excerpt.visits[-1].arrived - excerpt.visits[0].arrived <= 3600


@pytest.mark.parametrize("load", [0.25, 1, 2.5])
def test_a_load_is_that_many_times_the_requests_in_the_same_time(plan, load):
    traffic = Traffic(plan.excerpt([request(at) for at in range(100)]).visits, load, 1000)
    times = [each.at for client in traffic.clients(lambda: 0) for each in client]
    assert len(set(times)) == len(times) == 100 * load
    assert 0 <= min(times) <= max(times) <= 99


def test_a_timeout_that_some_clients_show_is_given_to_the_others(plan):
    log = [request(at) for at in range(100)]
    log += [abandoned(at=at, total_ms=30_100.0) for at in range(50)]
    visits = plan.excerpt(log).visits
    fill_gaps(visits)
    assert sum(each.patience == pytest.approx(30, abs=0.01) for each in visits) > 140
    assert min(each.output for each in visits if each.left) > 500  # as much as 30 s make


def test_a_few_who_press_stop_do_not_make_the_others_impatient(plan):
    log = [request(at) for at in range(100)]
    log += [abandoned(at=at, total_ms=200.0 + 50 * at) for at in range(10)]
    visits = plan.excerpt(log).visits
    fill_gaps(visits)
    assert sum(each.patience < 1000 for each in visits) == 10


def test_the_terminal_and_the_page_show_it_all_and_keep_names_as_text(plan, tmp_path):
    options = ("--config", plan.file("max_queue = 5", "<i>\x1b.toml"))
    text = plan.text(observed(), *options)
    assert plan.text(observed(), *options, "--html", "plan.html") == ""
    page = (tmp_path / "plan.html").read_text().partition("<script>")[0]
    for shown in (text, page):
        parts = ("The log, replayed", "Capacity", "At 1x the load", "Replicas")
        assert all(part in shown for part in parts)
        assert "\x1b" not in shown
    assert text.index("modelled") < text.index("Capacity") < text.index(r"<i>\x1b.toml")
    assert "<i>" not in page
    assert page.count("data-figure") == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--config", "absent.toml"], "absent.toml"),
        (["--config", "typo.toml"], "The nearest is max_concurrent"),
        (["--config", ""], "needs the name of a file"),
        (["--html", "admission.log"], "would overwrite"),
        (["--html", "absent/plan.html"], "cannot write"),
        (["absent.log"], "cannot read absent.log"),
    ],
)
def test_bad_input_is_named(plan, options, message):
    plan.file("max_concurent = 4", "typo.toml")
    status, out, err = plan.run([request()], *options)
    assert (status, out, message in err) == (2, "", True)


@pytest.mark.parametrize("load", ["0", "-1", "nan", "inf", "1e9", "twice", "1,5"])
def test_a_bad_load_is_named(plan, capfd, load):
    with pytest.raises(SystemExit):
        plan.run([], f"--load={load}")
    assert "from 0.01 to 100" in capfd.readouterr().err


def test_a_missing_extra_is_named(plan, monkeypatch):
    for name in list(sys.modules):
        if name.startswith(("scipy", "asgi_admission.cli.plan.")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "scipy", None)
    status, _, err = plan.run([])
    assert (status, "needs scipy" in err, "[plan]" in err) == (2, True, True)
