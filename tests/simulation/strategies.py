"""Hypothesis strategies for scenarios. The first of each choice is the one that it shrinks to."""

from hypothesis import strategies as st

from simulation.scenario import (
    Ask,
    Capability,
    Cleanup,
    ClientCall,
    ClockJump,
    Flow,
    Fork,
    Freeze,
    Job,
    Now,
    Outage,
    Person,
    PowerCut,
    Release,
    Request,
    Restart,
    Scenario,
    Schedule,
    Sleep,
    Snoop,
    Spawn,
    Tool,
    Turn,
    Use,
)


def any_of(*values):
    return st.sampled_from(values)


def mostly(usual, *others, times=3):
    """The usual value is `times` as likely as all the others together."""
    return st.sampled_from([usual] * (times * len(others)) + list(others))


def several(elements, fewest, most):
    return st.lists(elements, min_size=fewest, max_size=most).map(tuple)


def weighted(*pairs):
    """`st.one_of` would drop a strategy that it is given twice."""
    choices = [strategy for weight, strategy in pairs for _ in range(weight)]
    return st.integers(0, len(choices) - 1).flatmap(choices.__getitem__)


NUMBER = st.integers(0, 11)
TIME = any_of(0, 0.01, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.5, 2, 3, 4)
DELAY = any_of(0, 0.003, 0.02, 0.1, 0.5, 2)
SOMETIMES = any_of(False, False, False, True)
SCOPE = any_of("north", "south")


def rarely(strategy, times=4):
    return weighted((times, st.none()), (1, strategy))


TOOLS = st.builds(
    Tool,
    kind=any_of("effect", "effect", "idempotent", "idempotent", "read"),
    node=any_of(*["desk"] * 6, *["bank"] * 6, "expert", "admin"),
    gated=SOMETIMES,
    timeout=mostly(None, 0.2, 5),
    sync=SOMETIMES,
    hidden=mostly(False, True, times=11),
)
RELEASES = st.builds(
    Release,
    gates=rarely(NUMBER, 2),
    denies=rarely(NUMBER),
    makes_idempotent=rarely(NUMBER),
    drops=rarely(NUMBER, 7),
    endpoint=mostly("first", "second", times=4),
    auditor=mostly("first", "second", times=4),
    lacks=mostly(None, "policy", "middleware", "bank"),
    inner_code=mostly("same", "other amounts", "skips a step", times=2),
)
SLEEPS = st.builds(Sleep, seconds=any_of(0.5, 0.01, 2, 3600))
SPAWNS = st.builds(
    Spawn, jobs=several(NUMBER, 1, 3), node=mostly("same", "expert"), chained=SOMETIMES
)
_ENDINGS = ("long result", "file", "not JSON", "unknown")
_ENDINGS += ("error", "error at first", "error with a token")


def uses(**more):
    return st.builds(
        Use,
        tool=NUMBER,
        seconds=any_of(0, 0, 0, 0, 0.005, 0.005, 0.05, 0.05, 0.3, 0.3, 1, 12),
        ending=mostly("result", *_ENDINGS, times=2),
        names_target=mostly(True, False, times=6),
        by_path=SOMETIMES,
        **more,
    )


def uses_with(steps):
    manner = any_of("in order", "in order", "side by side", "swallowing", "with cleanup")
    return uses(steps=several(steps, 1, 3), manner=manner, keyed=SOMETIMES)


def flows_with(steps, most):
    manner = any_of(
        *["in order"] * 3, "side by side", "racing", "in a group", "swallowing", "with cleanup"
    )
    return st.builds(
        Flow,
        steps=several(steps, 2, most),
        manner=manner,
        catches=any_of(True, False),
        is_inline=mostly(True, False),
    )


INNERMOST = weighted(
    (5, uses()), (2, st.just(Ask())), (1, st.just(Now())), (1, SLEEPS), (2, SPAWNS)
)
INNER = weighted((10, INNERMOST), (2, uses_with(INNERMOST)), (1, flows_with(INNERMOST, 2)))
FLOWS = flows_with(weighted((2, INNER), (1, flows_with(INNER, 3))), 4)
CAPABILITIES = st.builds(Capability, name=any_of("audit", "audit", "configure", "search"))
CALLS = weighted(
    (6, uses()),
    (4, uses_with(INNER)),
    (2, SPAWNS),
    (1, SLEEPS),
    (1, CAPABILITIES),
    (1, FLOWS),
    (1, st.just(ClientCall())),
)
TURNS = st.builds(
    Turn,
    calls=several(CALLS, 1, 2),
    flaw=mostly(None, "cut", "invalid", "garbled", "paused", "overflow", "overflow", "refused"),
)
JOBS = st.builds(
    Job,
    turns=several(TURNS, 0, 3),
    flow=rarely(FLOWS, 2),
    hands_off=rarely(NUMBER, 3),
    is_rude=mostly(None, "sometimes", "always", times=9),
)

PEOPLE = st.builds(
    Person,
    verdict=any_of("yes", "yes", "yes", "no", "edit", "both"),
    naming=any_of("id", "call", "nothing"),
    delay=DELAY,
    stays=SOMETIMES,
    repeats_after=rarely(DELAY, 1),
)
FORKS = st.builds(
    Fork,
    after=rarely(DELAY, 1),
    step=rarely(st.integers(1, 4), 1),
    regenerates=mostly(True, False),
    edits=SOMETIMES,
)
REQUESTS = st.builds(
    Request,
    at=TIME,
    job=NUMBER,
    scope=SCOPE,
    copies=any_of(1, 2, 3, 5),
    style=any_of("run", "submit", "enqueue", "stream"),
    has_id=mostly(True, False),
    repeats_after=rarely(DELAY),
    reach=any_of("default", "default", "expert", "expert", "everything"),
    typed=mostly(False, True, times=6),
    limit=mostly(None, "tokens", "dollars", "time", "cycles", times=5),
    follow_ups=several(NUMBER, 0, 2),
    pause=DELAY,
    thread=rarely(st.integers(0, 1), 2),
    is_patient=st.booleans(),
    small_talk=mostly(0, 18, times=4),
    has_files=SOMETIMES,
    has_a_client_tool=st.booleans(),
    poisons=rarely(NUMBER, 7),
    forks=weighted((2, st.just(())), (1, several(FORKS, 1, 2))),
    forked=NUMBER,
    cancels_after=rarely(DELAY, 4),
    cancelled=NUMBER,
    leaves_after=rarely(DELAY, 9),
)
CHORES = st.one_of(
    st.builds(
        Cleanup,
        at=TIME,
        how=any_of("prune", "prune", "delete", "erase"),
        scope=SCOPE,
        twice=SOMETIMES,
    ),
    st.builds(Snoop, at=TIME, how=any_of("load", "previous", "fork", "parent")),
    st.builds(Schedule, at=TIME, job=NUMBER, scope=SCOPE, every=any_of(2, 1, 5)),
)


def trouble(kind, **fields):
    return st.builds(kind, at=TIME, after=st.integers(0, 40), **fields)


RESTARTS = trouble(
    Restart, host=NUMBER, release=NUMBER, how=any_of("kill", "close", "rolling"), seconds=DELAY
)
OUTAGES = trouble(
    Outage,
    what=any_of(
        "model", "first model", "stream", "store", "store", "disk", "disk", "policy", "deps"
    ),
    seconds=any_of(1, 0.005, 0.05, 0.3, 1, 4, 15, 70),
    share=any_of(1, 0.5, 0.1),
)
FREEZES = trouble(Freeze, host=NUMBER, seconds=any_of(1, 0.05, 4, 15))
POWER_CUTS = trouble(PowerCut, hosts_survive=st.booleans())
CLOCK_JUMPS = trouble(ClockJump, by=any_of(60, -60, 3, -3, 3600, -3600), lasts=rarely(DELAY, 1))
TROUBLES = weighted((5, RESTARTS), (4, OUTAGES), (1, FREEZES), (2, POWER_CUTS), (1, CLOCK_JUMPS))

SCENARIOS = st.builds(
    Scenario,
    luck=st.integers(0, 2**16 - 1),
    hosts=any_of(1, 2, 2, 3),
    max_lanes=any_of(100, 100, 5, 1),
    context_tokens=mostly(200_000, 1500),
    has_a_spare=st.booleans(),
    tools=several(TOOLS, 1, 6),
    releases=several(RELEASES, 1, 3),
    jobs=several(JOBS, 1, 5),
    people=several(PEOPLE, 1, 3),
    requests=several(REQUESTS, 1, 8),
    chores=several(CHORES, 0, 3),
    troubles=several(TROUBLES, 0, 8),
)
