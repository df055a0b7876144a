"""`multiple_step`: sub-intents as sub-lanes, side by side where they do not need each other."""

import asyncio
import graphlib
from collections.abc import Iterable
from typing import Any, NotRequired, TypedDict

from olane import (
    Capability,
    CapabilityResult,
    CapabilityType,
    OlaneError,
    UnknownOutcomeError,
    hookimpl,
)
from olane.kit import Draft, LaneCall, Runner, did_you_mean, to_json
from olane.plugins.capabilities._loaders import prompts_of

_MOST_STEPS = 50
_FEW_TOOLS = 10


class PlanStep(TypedDict):
    id: str
    intent: str
    needs: NotRequired[list[str]]
    node: NotRequired[str]


class Plan(TypedDict):
    steps: list[PlanStep]


class MultipleStep(Capability):
    type = CapabilityType.MULTIPLE_STEP
    description = "Split a large task into steps."
    parameters = Plan
    orchestrates = True

    async def prepare(self, call: LaneCall, draft: Draft) -> bool:
        runner = call.runner
        start = runner.state.start
        if start.depth >= runner.router.limits.lane_depth:
            return False
        offer = runner.state.definition.offer
        only_hands_over = "handoff" in offer and self.type not in offer
        specialists = [] if only_hands_over else _specialists(runner)
        if specialists:
            draft.notes.append(
                await prompts_of(runner).message("specialists", nodes=specialists[:30])
            )
        has_many_tools = len(draft.tools) > _FEW_TOOLS and not start.depth
        return bool(specialists) or has_many_tools or runner.was_asked_for(self)

    async def run(self, call: LaneCall) -> CapabilityResult:
        steps = {step["id"]: step for step in call.config["steps"]}
        if fault := _fault(steps, len(call.config["steps"])):
            return CapabilityResult(error=f"{fault} No step ran.")
        tasks: dict[str, asyncio.Task[dict[str, Any]]] = {}
        for name, step in steps.items():
            tasks[name] = asyncio.create_task(_run_step(call.branch(), step, tasks))
        # A step that waits for a person does not stop those that can go on without it.
        outcomes = await asyncio.gather(*tasks.values(), return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return CapabilityResult(result=dict(zip(tasks, outcomes, strict=True)))


def _specialists(runner: Runner) -> list[tuple[str, str]]:
    """The other nodes that take intents and say what they are for."""
    start, catalog = runner.state.start, runner.reach.catalog
    return [
        (address, node.description[:300])
        for address, node in catalog.nodes.items()
        if node.description
        and (address, "intent") in catalog.tools
        and address not in (start.node, start.caller)
    ]


def _fault(steps: dict[str, PlanStep], given: int) -> str | None:
    if not 0 < given <= _MOST_STEPS:
        return f"A plan has 1 to {_MOST_STEPS} steps, not {given}."
    if len(steps) < given:
        return "Two steps have one id."
    for name, step in steps.items():
        if (need := min(set(step.get("needs", ())) - steps.keys(), default=None)) is not None:
            return f"Step {name!r} needs {need!r}, which is no step.{did_you_mean(need, steps)}"
    try:
        graphlib.TopologicalSorter(
            {name: step.get("needs", ()) for name, step in steps.items()}
        ).prepare()
    except graphlib.CycleError as error:
        return f"The plan has a cycle: {' needs '.join(reversed(error.args[1]))}."
    return None


async def _run_step(
    call: LaneCall, step: PlanStep, tasks: dict[str, asyncio.Task[dict[str, Any]]]
) -> dict[str, Any]:
    needed = {name: await tasks[name] for name in step.get("needs", ())}
    if failed := [name for name, outcome in needed.items() if "error" in outcome]:
        return {"error": f"It did not run, since it needs {', '.join(failed)}."}
    start = call.runner.state.start
    results = {
        name: each["result"] if isinstance(each["result"], str) else to_json(each["result"])
        for name, each in needed.items()
    }
    context = results and await prompts_of(call.runner).message("needed_results", results=results)
    try:
        # The rules that the user set for the whole task hold for each part of it.
        lane = await call.spawn(
            step["intent"],
            step.get("node"),
            key=step["id"],
            context=context or "",
            extra_instructions=start.extra_instructions or None,
        )
    except UnknownOutcomeError:
        raise
    except OlaneError as error:
        return {"error": error.message}
    return {"error": lane.error} if lane.error else {"result": lane.as_json()["result"]}


@hookimpl
def olane_capabilities() -> Iterable[Capability]:
    return [MultipleStep()]
