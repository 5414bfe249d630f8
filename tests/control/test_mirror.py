import random

import pytest

from asgi_admission.control.cache.mirror import Mirror, Use
from asgi_admission.control.cache.size import CacheSize
from asgi_admission.simulation.prefix_cache import BLOCK, PrefixCache


def chained(words):
    pieces = [0]
    for word in words:
        pieces.append(abs(hash((pieces[-1], word))))
    return pieces[1:]


def use(mirror, pieces, at, most=10**9):
    mirror.start(running := Use(None, pieces, BLOCK, 0))
    mirror.stop(running)
    mirror.keep(Use(None, pieces, BLOCK, 0, ended=at), most)


@pytest.mark.parametrize("seed", range(4))
def test_it_agrees_with_a_cache_of_blocks(seed):
    rng, size = random.Random(seed), 100 * BLOCK
    mirror, cache, prompts = Mirror(), PrefixCache(size), [[1], [2]]
    for at in range(400):
        earlier = rng.choice(prompts[-20:])
        words = earlier[: rng.randint(0, 30)] + [rng.random() for _ in range(rng.randint(0, 9))]
        prompts.append(words)
        pieces = chained(words)
        expected = BLOCK * mirror.cached_pieces(mirror.match(pieces), size)
        assert expected == cache.cached_tokens(pieces)
        use(mirror, pieces, at)
        cache.take(pieces)
        cache.make_room(BLOCK * len(pieces))
        cache.give_back(pieces, BLOCK * len(pieces))


def test_a_shared_beginning_counts_once():
    mirror = Mirror()
    for own in "abc":
        mirror.start(Use(None, chained(["tools", "more tools", own]), 100, 0))
    assert mirror.running_tokens == 500


@pytest.mark.parametrize("length", [0, 1, 50])
def test_its_memory_is_bounded_whatever_is_sent(length):
    mirror, same = Mirror(), chained(range(50))
    for at in range(35_000 if length == 0 else 2000):
        use(mirror, chained([at] * length) if length else same, at, most=1000)
    assert len(mirror) <= 1000
    assert sum(len(batch.uses) for batch in mirror._ended) <= 32_768


def test_emptying_leaves_only_what_runs():
    mirror, ended, running = Mirror(), chained("abc"), chained("xy")
    use(mirror, ended, 0)
    mirror.start(Use(None, running, 10, 0))
    mirror.empty()
    assert (mirror.match(ended), mirror.match(running)[-1].end) == ([], 2)
    assert mirror.tokens_since(0) == 20


def learnt(true_size, rewritten=0.0, deepest=5000):
    rng, size = random.Random(1), CacheSize(1000)
    for now in range(600):
        depth = rng.uniform(0, min(deepest, 1.3 * size.tokens))
        size.observe(depth, depth < true_size and rng.random() >= rewritten, now)
    return size


@pytest.mark.parametrize("rewritten", [0, 0.2])
@pytest.mark.parametrize("true_size", [300, 1000, 4000])
def test_the_size_shrinks_as_readily_as_it_grows(true_size, rewritten):
    size = learnt(true_size, rewritten)
    assert (size.tokens, size.misses_anyway) == (pytest.approx(true_size, rel=0.1), False)


def test_a_stray_miss_under_light_load_shrinks_nothing():
    size = learnt(1000, deepest=200)
    size.observe(250, False, 600)
    assert size.tokens == 1000


@pytest.mark.parametrize(("true_size", "rewritten"), [(0, 0), (1000, 0.95)])
def test_prompts_that_miss_anyway_are_noticed_and_later_forgiven(true_size, rewritten):
    size = learnt(true_size, rewritten)
    assert size.misses_anyway
    size.observe(2000, False, 3000)
    assert (size.misses_anyway, size.tokens) == (False, 1000)
