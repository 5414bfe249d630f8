"""What a log cannot tell, and what a plan takes for granted in its place."""

import math
from collections.abc import Iterator, Sequence

from ..wording import counted, share
from .excerpt import Excerpt, Visit
from .fit import Fit
from .result import Doubt, Reproduction
from .server import Server, Setup

MOST_ERROR = 0.25
_FEWEST_TIMED = 30
_NOTABLE = 0.1  # of the requests, or of their time

WIDE_RANGE = Doubt(
    "wide_range",
    "The load varied too little to tell what more of it would cost. So there are only ranges, and "
    "the runs are on the slowest engine that fits the log. Give it a log with a busier spell.",
)
POOR_REPLAY = Doubt(
    "poor_replay", "The replay is far from the log, so the runs are rough, and none is chosen."
)


def reason_for_no_fit(visits: Sequence[Visit]) -> Doubt | None:
    if (timed := sum(each.is_timed for each in visits)) >= _FEWEST_TIMED:
        return None
    if sum(each.is_served and not each.prompt + each.output for each in visits) >= _FEWEST_TIMED:
        return Doubt(
            "no_tokens",
            "The log has no token counts, so there is no plan. An app whose replies are in a "
            "format of its own can give them with `current_request().report()`.",
        )
    return Doubt(
        "few_requests",
        f"The log has {counted(timed, 'completed request')} with times and token counts, which is "
        f"too few for a plan. It takes {_FEWEST_TIMED}, and some hundreds for a good one.",
    )


def about_the_fit(fit: Reproduction) -> Iterator[Doubt]:
    logged, modelled = fit.logged.all, fit.modelled.all
    times = [each.total_ms.p50 if each.total_ms else math.inf for each in (logged, modelled)]
    if fit.error > MOST_ERROR:
        yield Doubt(
            "poor_fit",
            "The log's times do not follow from its tokens and overlaps, so there is no plan. The "
            "server may run several models, share its GPU, or spend its time on something else.",
        )
    elif not (
        math.isclose(*times, rel_tol=MOST_ERROR)
        and math.isclose(logged.served, modelled.served, rel_tol=_NOTABLE)
    ):
        yield POOR_REPLAY


def about_the_log(excerpt: Excerpt, server: Server, found: Fit) -> Iterator[Doubt]:
    visits, seats = excerpt.visits, found.model.sizes.seats
    if server.assumes(found.model.sizes):
        yield Doubt(
            "seats_assumed",
            f"The log does not say how many the engine can run at once, so {seats} are assumed."
            + f" The ranges allow for as few as the {found.most_running} that it shows."
            * (found.most_running < seats),
        )
    elif not server.knows_seats:
        yield Doubt("seats_inferred", f"By its times, the engine runs {seats} at once.")
    counted_there = max(each.peak_in_flight for each in visits)
    if counted_there and not math.isclose(
        counted_there, found.most_running, rel_tol=0.3, abs_tol=2
    ):
        yield Doubt(
            "not_one_server",
            f"Up to {found.most_running} of the log's requests overlap, but a process counted "
            f"{counted_there}. Unless the lines are all those of one engine, the plan is wrong.",
        )
    if not any(each.first_token for each in visits):
        yield Doubt(
            "no_streams",
            "The log has no streams, so it shows neither first tokens nor the time for a token. "
            "The fit rests on whole replies, and targets are not checked.",
        )
    if (unserved := sum(not each.is_served for each in visits)) > _NOTABLE * len(visits):
        yield Doubt(
            "guessed_sizes",
            f"{share(unserved, len(visits))} of the requests were not served, so their sizes are "
            "taken from others. Those sent again count twice.",
        )
    if sum(min(each.silence, each.patience) < math.inf for each in visits) < len(visits) / 2:
        yield Doubt(
            "no_patience",
            "Most clients neither declared a timeout nor showed one. They are taken to wait for "
            "ever, so an overload shows as long waits, and not as lost requests.",
        )
    ran_on = sum(each.ended - each.left for each in visits if each.left)
    if ran_on > _NOTABLE * sum(each.ended - each.started for each in visits if each.started):
        yield Doubt(
            "overruns", "Much work went on after its client had left. In the runs it stops at once."
        )
    if server.chosen is None or excerpt.was_reloaded:
        yield Doubt(
            "no_settings",
            "The log does not say which settings were in force: "
            + ("they were reloaded." if server.chosen else "give it the `started` line too."),
        )


def about_the_setups(setups: Sequence[Setup], visits: Sequence[Visit]) -> Iterator[Doubt]:
    for setup in setups:
        if empty := setup.settings.classes.keys() - set(map(setup.class_of, visits)):
            yield Doubt(
                "empty_class",
                f"Under {setup.name}, no request is in the class {' or '.join(sorted(empty))}. A "
                "class that goes by headers, tiers or a hook is known only if it was set when the "
                "log was written.",
            )
