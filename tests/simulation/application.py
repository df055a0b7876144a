"""One release of a scenario's application: its nodes, policy, middleware and deps."""

import asyncio
from dataclasses import dataclass
from functools import cache

from attrs import evolve

from olane import Call, Host, LaneNode, Middleware, Node, OlaneError, Policy, tool
from olane.plugins.capabilities.configure import Configurable, Setting
from olane.plugins.prompts import JinjaPromptLoader
from simulation.ledger import BLOCKED, CARD, TOKEN, TROUBLE
from simulation.model import SimulatedModel
from simulation.scenario import Capability
from simulation.steps import flow, job
from simulation.tools import FirstAuditor, SecondAuditor, async_tool, sync_tool

_PLUGINS = [
    *(f"capability.{name}" for name in ("configure", "evaluate", "execute", "learned_paths")),
    *(f"capability.{name}" for name in ("handoff", "multiple_step", "search", "summarize", "time")),
    "schedules",
]
_PROMPTS = JinjaPromptLoader()  # one for all hosts, so that its templates are compiled once


@dataclass
class Verdict:
    """An output whose check is in its code, and not in its schema."""

    text: str

    def __post_init__(self):
        if not self.text.startswith("done"):
            raise ValueError("It must start with 'done'.")


@dataclass
class Deps:
    scope: str
    token: str = TOKEN


def _fail_if_down(what):
    if asyncio.get_running_loop().simulation.is_down(what):
        raise ConnectionError(TROUBLE)


async def build_deps(scope):
    _fail_if_down("deps")
    return Deps(scope)


def instructions(call):
    return f"You are lane {call.lane.id}"


class Rules(Policy):
    name = "rules"

    def __init__(self, denied):
        self._denied = denied

    async def check(self, call):
        _fail_if_down("policy")
        if call.method == self._denied:
            return "deny"
        return "ask" if call.arguments.get("target") == "production" else None


class Redact(Middleware):
    async def tool(self, call, proceed):
        result = await proceed()
        return result.replace(CARD, "[card]") if isinstance(result, str) else result


class Guardrail(Middleware):
    """It judges a lane's own intent, and holds each reply back until it has read it all."""

    async def model(self, request, proceed):
        if BLOCKED in request.lane.intent:
            await asyncio.sleep(0.6)  # as for a moderation service, and time for a cancel or a fork
            raise OlaneError("That is not a thing to ask.")
        for _ in range(2):
            held = []
            reply = await proceed(request.replace(emit=held.append))
            if BLOCKED not in reply.text:
                for delta in held:
                    request.emit(delta)
                return reply
        raise OlaneError("That is not a thing to say.")


class WithPaths:
    def resolve_path(self, path):
        name, _, amount = path.partition("/")
        return (name, {"amount": int(amount)}) if amount else super().resolve_path(path)


class Service(WithPaths, Node):
    pass


class Agent(WithPaths, LaneNode):
    max_cycles = 100
    offer = ["wait", "multiple_step", "handoff"]


class Reports(Configurable):
    settings = {"region": Setting("The region to report on.")}

    @tool(read_only=True)
    async def report(self, call: Call) -> str:
        return f"Sales in the {self.setting('region', call)}."


@cache
def _as_olane_tool(number, spec):
    return tool(
        sync_tool if spec.sync else async_tool,
        name=f"tool_{number}",
        read_only=spec.kind == "read",
        idempotent=spec.kind == "idempotent",
        requires_approval=spec.gated,
        timeout=spec.timeout,
        hidden=spec.hidden,
    )


class Application:
    def __init__(self, scenario, release):
        self._scenario = scenario
        self._release = release
        self.tools = [self._as_released(*each) for each in enumerate(scenario.tools)]
        calls = (call for each in scenario.jobs for turn in each.turns for call in turn.calls)
        self.has_reports = Capability(name="configure") in calls

    def _is(self, number, named):
        return named is not None and named % len(self._scenario.tools) == number

    def _as_released(self, number, spec):
        if self._is(number, self._release.gates):
            spec = evolve(spec, gated=True)
        if self._is(number, self._release.makes_idempotent) and spec.kind == "effect":
            spec = evolve(spec, kind="idempotent")
        return spec

    def denies(self, number):
        return self._release.lacks != "policy" and self._is(number, self._release.denies)

    def needs_approval(self, number, target):
        spec = self.tools[number]
        is_here = spec.node != self._release.lacks and not self._is(number, self._release.drops)
        if spec.gated and is_here:
            return True
        return target == "production" and self._release.lacks != "policy"

    def reach(self, name):
        shared = ["o://bank", "o://reports"] if self.has_reports else ["o://bank"]
        return {
            "default": None,
            "expert": [*shared, "o://expert/intent"],
            "everything": [*shared, "o://expert", "o://admin"],
        }[name]

    def host(self, store):
        release = self._release
        plugins = [FirstAuditor() if release.auditor == "first" else SecondAuditor()]
        if release.lacks != "policy":
            denied = (f"tool_{n}" for n in range(len(self.tools)) if self.denies(n))
            plugins.append(Rules(next(denied, None)))
        if release.lacks != "middleware":
            plugins.append(Redact())
        return Host(
            store=store,
            only=_PLUGINS,
            plugins=plugins,
            prompt_loader=_PROMPTS,
            deps=build_deps,
            max_lanes=self._scenario.max_lanes,
        )

    def nodes(self):
        """The services come first, since a lane's default reach is those that are there."""
        names = ("simulated", "spare") if self._scenario.has_a_spare else ("simulated",)
        window = self._scenario.context_tokens
        model = [SimulatedModel(name, self._release.endpoint, window) for name in names]
        nodes = [Reports("o://reports")] if self.has_reports else []
        if self._release.lacks != "bank":
            nodes.append(Service("o://bank", tools=self._tools_of("bank")))
        options = {"model": model, "instructions": instructions}
        if self._scenario.has_guardrails:
            options["middleware"] = [Guardrail()]
        for name in ("admin", "expert", "desk"):
            tools = [*self._tools_of(name), job, flow]
            nodes.append(Agent(f"o://{name}", tools=tools, **options))
        return nodes

    def _tools_of(self, node):
        return [
            _as_olane_tool(number, spec)
            for number, spec in enumerate(self.tools)
            if spec.node == node and not self._is(number, self._release.drops)
        ]
