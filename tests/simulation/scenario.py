"""A scenario as data: an application, its users' requests, and the trouble that it meets.

Each field's default is its plainest value, and is left out of a printed case. A number that names
a tool, a job, a host or a release counts round its list, so that any part can be shrunk away.
"""

import attrs


def _without_defaults(value):
    given = [
        f"{field.name}={getattr(value, field.name)!r}"
        for field in attrs.fields(type(value))
        if getattr(value, field.name) != field.default
    ]
    return f"{type(value).__name__}({', '.join(given)})"


def part(cls):
    cls.__repr__ = _without_defaults
    return attrs.frozen(cls, repr=False, kw_only=True)


def pick(items, number):
    return items[number % len(items)]


# The application


@part
class Tool:
    kind: str = "effect"  # or "idempotent", or "read"
    node: str = "desk"  # a lane node; or "bank", a shared service; or "expert" or "admin"
    gated: bool = False
    timeout: float | None = None
    sync: bool = False
    hidden: bool = False


@part
class Release:
    """A version of the application's code. Some numbers name a tool."""

    gates: int | None = None
    denies: int | None = None
    makes_idempotent: int | None = None
    drops: int | None = None
    endpoint: str = "first"
    auditor: str = "first"
    lacks: str | None = None  # "policy", "middleware" or "bank"
    inner_code: str = "same"  # or "other amounts", or "skips a step"


# What a model or a tool does


@part
class Use:
    """A call of a tool. An async one then takes `steps` of its own."""

    tool: int = 0
    seconds: float = 0
    # Or "long result", "file", "not JSON", "error", "error at first", "error with a token" or
    # "unknown".
    ending: str = "result"
    names_target: bool = True  # if not, it gets the default, about which the policy asks
    steps: tuple = ()
    manner: str = "in order"  # or "side by side", "swallowing", "with cleanup"
    keyed: bool = False
    by_path: bool = False


@part
class Flow:
    """A workflow. Within another it may be inline, and so only a part of that one's code."""

    steps: tuple = ()
    manner: str = "in order"  # or any of a tool's, or "in a group", or "racing"
    catches: bool = True
    is_inline: bool = False


@part
class Ask:
    pass


@part
class Now:
    pass


@part
class ClientCall:
    pass


@part
class Sleep:
    seconds: float = 0.5


@part
class Spawn:
    """Sub-lanes. A model starts them through `multiple_step`, and a tool through `call.spawn`."""

    jobs: tuple = (0,)
    node: str = "same"  # or "expert"
    chained: bool = False


@part
class Capability:
    name: str = "audit"  # the application's own; or "configure", or "search"


@part
class Turn:
    calls: tuple = ()
    flaw: str | None = None  # "cut", "invalid", "garbled", "paused", "overflow" or "refused"


@part
class Job:
    turns: tuple = ()
    flow: Flow | None = None  # which takes the model's place, wherever a lane can be a workflow
    hands_off: int | None = None  # after its turns, to a specialist with this job
    is_rude: str | None = None  # "sometimes" or "always", in words that a guardrail blocks


# What people do


@part
class Person:
    verdict: str = "yes"  # or "no", "edit", or "both" at once on two hosts
    naming: str = "id"  # or "call", or "nothing"
    delay: float = 0
    stays: bool = False  # to see the lane go on
    repeats_after: float | None = None


@part
class Fork:
    after: float | None = None  # its source's start, or else once that has ended
    step: int | None = None
    regenerates: bool = True  # if its source is a turn of a thread
    edits: bool = False  # then it is a new message in that turn's place, and no fork


@part
class Request:
    at: float = 0
    job: int = 0
    scope: str = "north"
    copies: int = 1
    style: str = "run"  # or "submit", "enqueue" or "stream"
    has_id: bool = True
    repeats_after: float | None = None
    reach: str = "default"  # or "expert", or "everything"
    typed: bool = False
    limit: str | None = None  # "tokens", "dollars", "time" or "cycles"
    follow_ups: tuple = ()  # of jobs
    pause: float = 0  # before each of those
    thread: int | None = None  # both scopes use the same names
    is_patient: bool = True  # if not, it writes to its thread without waiting for an answer
    small_talk: int = 0  # so many more turns, with no calls
    has_files: bool = False
    has_a_client_tool: bool = False
    # `poisons`, `forked` and `cancelled` each name one of its lanes.
    poisons: int | None = None  # with an intent that a guardrail refuses
    forks: tuple = ()  # each of the one before
    forked: int = 0
    cancels_after: float | None = None
    cancelled: int = 0
    leaves_after: float | None = None  # as with Ctrl-C


@part
class Schedule:
    at: float = 0
    job: int = 0
    scope: str = "north"
    every: float = 2


@part
class Cleanup:
    at: float = 0
    how: str = "prune"  # or "delete", or "erase" all of a scope
    scope: str = "north"
    twice: bool = False


@part
class Snoop:
    """A client of one scope, who names a lane of the other."""

    at: float = 0
    how: str = "load"  # or "previous", "fork" or "parent"


# Trouble. Each strikes at `at`, or if it has an `after`, at that many events later.


@part
class Restart:
    at: float = 0
    after: int = 0
    host: int = 0
    release: int = 0
    how: str = "kill"  # or "close", or "rolling": the new host starts before the old one closes
    seconds: float = 0


@part
class Freeze:
    at: float = 0
    after: int = 0
    host: int = 0
    seconds: float = 1


@part
class PowerCut:
    """The store loses what it had not synced. A database server can do so while its hosts live."""

    at: float = 0
    after: int = 0
    hosts_survive: bool = False


@part
class Outage:
    at: float = 0
    after: int = 0
    # Or "first model" (not its spare), "stream", "store", "disk" (full), "policy" or "deps".
    what: str = "model"
    seconds: float = 1
    share: float = 1  # of the requests that fail


@part
class ClockJump:
    at: float = 0
    after: int = 0
    by: float = 60
    lasts: float | None = None


@part
class Scenario:
    luck: int = 0  # seeds every delay and every choice that is left to chance
    hosts: int = 1
    max_lanes: int = 100
    context_tokens: int = 200_000
    has_a_spare: bool = False  # a second model to fall back on
    tools: tuple = (Tool(),)
    releases: tuple = (Release(),)
    jobs: tuple = (Job(),)
    people: tuple = (Person(),)
    requests: tuple = ()
    chores: tuple = ()  # schedules, cleanups and snoops
    troubles: tuple = ()

    @property
    def has_guardrails(self):
        is_rude = any(job.is_rude for job in self.jobs)
        return is_rude or any(request.poisons is not None for request in self.requests)
