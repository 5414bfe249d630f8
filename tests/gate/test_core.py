"""What the gate tells its caller, and what it keeps count of."""

from asgi_admission.gate.memory import Memory, Reading
from asgi_admission.gate.rules import ClassRules, TenantRules
from asgi_admission.gate.sharing import Sharing
from asgi_admission.gate.ticket import Served, Ticket, TicketState

from .driver import Driver
from .test_classes import RUNNING, WAITING, batch, resize, states, with_batch


def test_each_refusal_is_returned_once_for_the_caller_to_wake():
    driver = Driver(max_queue=1, queue_timeout=5)
    _, waiter, extra = driver.arrive(), driver.arrive(), Ticket()
    assert driver.gate.arrive(extra, 0) == [extra]
    assert driver.gate.decide(5) == [waiter]
    assert driver.gate.decide(6) == []
    assert (extra.refusal, waiter.refusal) == ("queue_full", "queue_timeout")


def test_a_gate_that_never_waits_starts_past_its_limit():
    driver = Driver(never_waits=True)
    assert states([driver.arrive(), driver.arrive()]) == [RUNNING, RUNNING]


def test_a_class_that_is_not_listed_means_the_default():
    assert with_batch().arrive(request_class="bulk").request_class == "default"


def test_a_waiter_is_said_to_have_waited_for_what_held_it_last():
    driver = Driver(2, token_budget=100)
    small, large, waiter = (driver.arrive(tokens=tokens) for tokens in (10, 80, 50))
    assert waiter.waited_for == "permit"
    driver.leave(small)
    driver.leave(large)
    assert (waiter.state, waiter.waited_for) == (RUNNING, "tokens")


def test_one_that_is_preempted_during_a_drain_does_not_run_again():
    driver = with_batch(preemptible=True)
    (job,) = batch(driver)
    driver.gate.drain(0)
    assert driver.gate.requeue(job, 0) == [job]
    assert (job.state, job.refusal) == (TicketState.REFUSED, "draining")


def test_the_limit_that_is_shown_is_the_lowest():
    limits = Driver(8).limits
    limits.overload.size = 3
    assert limits.limit(0) == (3, "overload")
    limits.overload.size = 9
    assert limits.limit(0) == (8, "max_concurrent")


def test_a_limit_that_is_no_longer_set_still_gets_its_claims_back():
    driver = Driver(2)
    resize(driver, token_budget=1000)
    ticket = driver.arrive(tokens=600)
    resize(driver, token_budget=None)
    driver.leave(ticket)
    resize(driver, token_budget=1000)
    assert driver.limits.tokens.taken == 0


def test_each_holder_knows_the_peak_since_its_own_start():
    driver = Driver(8)
    first, *others = (driver.arrive() for _ in range(3))
    for other in others:
        driver.leave(other)
    last = driver.arrive()
    assert [driver.gate.permits.peak_since(each) for each in (first, last)] == [3, 2]
    assert driver.gate.permits.peak_since(others[0]) is None


def test_a_reserved_permit_is_kept_free_again_once_its_class_has_used_it():
    driver = with_batch(2, ClassRules(reserved=1))
    driver.leave(driver.arrive(), Served("completed"))
    assert states(batch(driver, 2)) == [RUNNING, WAITING]


def test_only_a_quotas_refusal_says_when_the_quota_will_cover_it():
    driver = Driver(max_queue=0, tenants={"default": TenantRules(tokens_per_minute=600)})
    driver.arrive(tokens=100)
    full, spent = driver.arrive(tokens=400), driver.arrive(tokens=600)
    assert (full.refusal, full.retry_after) == ("queue_full", 0)
    assert (spent.refusal, spent.retry_after) == ("quota", 10)


def test_of_equal_classes_the_longer_queue_gives_way_only_while_it_stays_the_longer():
    driver = with_batch(rules={"max_queue": 3}, priority=0)
    driver.arrive()
    jobs, chats = batch(driver, 3), [driver.arrive(), driver.arrive()]
    assert [each.refusal for each in jobs] == [None, None, "displaced"]
    assert [each.refusal for each in chats] == [None, "queue_full"]


def test_a_tenant_that_is_held_for_other_workers_is_passed_until_the_hold_is_lifted():
    driver = Driver()
    running, held, other = (driver.arrive(tenant=name) for name in "xab")
    driver.gate.lines.hold(held.line.tenant)
    driver.leave(running)
    driver.leave(other)
    assert driver.started == [running, other]
    driver.gate.lines.lift_holds()
    assert driver.gate.decide(0) == [held]


def test_classes_of_one_priority_take_turns_while_the_newest_go_first():
    driver = with_batch(priority=0)
    driver.arrive()
    jobs, chats = batch(driver, 2), [driver.arrive(), driver.arrive()]
    driver.gate.lines.put_newest_first(True)
    assert driver.serve_all() == [jobs[1], chats[1], jobs[0], chats[0]]


def test_a_waiter_counts_as_starved_only_while_it_goes_before_another():
    driver = with_batch()
    driver.arrive()
    (job,) = batch(driver)
    driver.advance(130)
    chat = driver.arrive()
    assert job.is_starved
    driver.leave(chat)
    assert not job.is_starved


def test_a_waiter_past_its_last_moment_is_refused_and_not_started():
    driver = Driver()
    running, late = driver.arrive(), driver.arrive(timeout=5)
    driver.now = 6  # the loop was busy, so no tick has come
    driver.leave(running)
    assert late.refusal == "deadline"


def with_memory(sharing=None):
    driver = Driver(memory=Memory(0, lambda ticket: 1), sharing=sharing)
    driver.read_memory(Reading(8, 8, 0))
    return driver


def test_no_memory_is_kept_for_a_waiter_that_lacks_a_permit():
    driver = with_memory()
    driver.arrive()
    assert driver.arrive().state is WAITING
    assert driver.limits.memory.short_of_memory() == []


def test_a_lease_that_fits_here_is_asked_of_the_store():
    driver = with_memory(sharing := Sharing())
    driver.read_memory(Reading(8, 1, 0))
    lease = driver.arrive(lease="render", declared_memory=4, timeout=30)
    driver.advance(1)
    driver.read_memory(Reading(8, 8, 0))
    assert sharing.asks() == [lease]
