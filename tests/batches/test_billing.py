"""The rules by which the benchmark bills, on the examples of Anthropic's page on caching."""

from collections import Counter
from decimal import Decimal

import pytest

from billing import MODEL, PromptCache, Refused, dollars

MARK = {"type": "ephemeral"}
HOUR = {"type": "ephemeral", "ttl": "1h"}


def request(blocks, marks=None, **fields):
    """Each block has 500 tokens. `marks` are by the block's number, from 1."""
    content = [{"type": "text", "text": f"{number:2000}"} for number in range(1, blocks + 1)]
    for number, mark in (marks or {}).items():
        content[number - 1]["cache_control"] = mark
    return {"model": MODEL, "messages": [{"role": "user", "content": content}], **fields}


def charged(cache, asked, now=0, **options):
    """In blocks."""
    return {kind: count // 500 for kind, count in (+cache.charge(asked, now, **options)).items()}


def test_a_read_looks_back_over_twenty_positions():
    cache = PromptCache()
    assert charged(cache, request(10, {10: MARK})) == {"write 5m": 10}
    assert charged(cache, request(15, {15: MARK})) == {"read": 10, "write 5m": 5}
    assert charged(cache, request(35, {35: MARK})) == {"write 5m": 35}
    assert charged(cache, request(34, {34: MARK})) == {"read": 15, "write 5m": 19}


def test_only_a_mark_writes_and_only_a_mark_reads():
    cache = PromptCache()
    charged(cache, request(10, cache_control=MARK))
    assert charged(cache, request(9, cache_control=MARK)) == {"write 5m": 9}
    assert charged(cache, request(10)) == {"input": 10}
    assert charged(cache, request(10, {10: MARK}), may_hit=False) == {"write 5m": 10}


def test_a_short_prompt_is_not_cached():
    assert charged(PromptCache(), request(2, {2: MARK})) == {"input": 2}


@pytest.mark.parametrize(("mark", "seconds"), [(MARK, 300), (HOUR, 3600)])
def test_an_entry_lasts_from_its_last_use(mark, seconds):
    cache = PromptCache()
    times = [0, seconds - 1, 2 * seconds - 2, 3 * seconds]
    reads = [cache.charge(request(4, {4: mark}), now)["read"] for now in times]
    assert reads == [0, 2000, 2000, 0]


def test_mixed_lifetimes_are_billed_by_position_and_the_longer_must_come_first():
    mixed = request(10, {4: HOUR, 7: MARK})
    assert charged(PromptCache(), mixed) == {"write 1h": 4, "write 5m": 3, "input": 3}
    for marks in ({4: MARK, 7: HOUR}, dict.fromkeys(range(1, 6), MARK)):
        with pytest.raises(Refused):
            PromptCache().charge(request(10, marks), 0)


def test_a_batch_halves_every_price():
    tokens = Counter(dict.fromkeys(["input", "write 5m", "write 1h", "read", "output"], 10**6))
    assert dollars(tokens, in_a_batch=False) == Decimal("18.6")
    assert dollars(tokens, in_a_batch=True) == Decimal("9.3")
