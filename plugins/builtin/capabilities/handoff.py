"""`handoff`: another node takes the conversation over, and its answer is the lane's."""

from collections.abc import Iterable
from typing import Any, TypedDict

from olane import (
    Answer,
    Capability,
    CapabilityResult,
    Event,
    Middleware,
    OlaneError,
    StoreError,
    UnknownOutcomeError,
    hookimpl,
)
from olane.kit import Draft, LaneCall, Runner, client_tools_of, describe, did_you_mean, result_text
from olane.plugins.capabilities._chat import as_chat
from olane.plugins.capabilities._effects import own_effects
from olane.plugins.capabilities._history import history_of
from olane.plugins.capabilities._loaders import prompts_of


class Target(TypedDict):
    to: str


class Handoff(Capability):
    type = "handoff"
    description = "Hand the conversation over to another node."
    parameters = Target
    orchestrates = True

    async def prepare(self, call: LaneCall, draft: Draft) -> bool:
        runner = call.runner
        if not runner.was_asked_for(self):
            return False
        targets = _targets(runner)
        if not targets or runner.state.start.depth >= runner.router.limits.lane_depth:
            return False
        for address in targets:
            draft.tools.pop((address, "intent"), None)
        draft.instructions.append(await prompts_of(runner).message("handoff", nodes=targets))
        return True

    async def run(self, call: LaneCall) -> CapabilityResult:
        runner = call.runner
        target = call.config["to"]
        has_started = call.key in runner.state.inner_calls  # its node may be down just now
        if not has_started and target not in (targets := _targets(runner)):
            known = ", ".join(targets) or "none"
            hint = did_you_mean(target, targets) or f" The lane nodes in reach are: {known}."
            return _refused(runner, f"The conversation cannot go to {target!r:.100}.{hint}")

        def relay(event: Event) -> None:
            if event.type == "delta":
                runner.emit(event.data)

        options: dict[str, Any] = {"handoff": True, "on_chunk": relay}
        options["chat_history"] = await _conversation_before(call)
        # They are in that conversation already, but a summary keeps only a lane's own.
        options["files"] = [describe(each) for each in runner.state.start.files]
        options["middleware"] = _middleware_of_the_request(runner) or None
        for name in {"extra_instructions", "max_cycles"} & set(runner.state.definition.given):
            options[name] = getattr(runner.state.start, name)
        if await _was_forked_to_change_the_model(runner):
            options["model"] = runner.model
        options["client_tools"] = client_tools_of(runner.state.start)
        if runner.output:
            options["output"] = runner.output.schema
        try:
            lane = await call.spawn(runner.state.start.intent, target, **options)
        except (StoreError, UnknownOutcomeError):
            raise
        except OlaneError as error:
            return _refused(runner, error.message)
        if lane.error:
            config: dict[str, Any] = {"reason": lane.state.last_status.reason}
            if lane.state.was_turned_away and not own_effects(runner.state):
                config["turned_away"] = True
            return CapabilityResult("stop", error=lane.error, config=config)
        return _as_the_answer(runner, lane.as_json()["result"])


def _refused(runner: Runner, why: str) -> CapabilityResult:
    """A model that chose the handoff can choose again. It must not answer for a fork's node."""
    return CapabilityResult("evaluate" if runner.state.reply else "stop", error=why)


def _targets(runner: Runner) -> dict[str, str]:
    catalog = runner.reach.catalog
    return {
        address: node.description[:300]
        for address, node in catalog.nodes.items()
        if (address, "intent") in catalog.tools and address != runner.state.start.node
    }


async def _conversation_before(call: LaneCall) -> list[dict[str, Any]]:
    """With the calls of this turn that have ended, which the next model must not make again."""
    runner = call.runner
    messages = (await history_of(runner)).messages
    if not runner.state.unanswered:  # another capability chose it, and not the model
        return await as_chat(runner, messages)
    answers = tuple(
        Answer(each.request, result.shown or result_text(result), result.error is not None)
        for each in runner.state.turn
        if each.request and (result := each.result)
    )
    return await as_chat(runner, [*messages, answers] if answers else messages[:-1])


def _middleware_of_the_request(runner: Runner) -> list[Middleware]:
    """That of its node guards that node's model, and that of its host is there already."""
    node = runner.router.registry.nodes[runner.state.start.node]
    standing = [*runner.services.middleware, *node.olane_defaults.get("middleware", ())]
    return [each for each in runner.middleware if each not in standing]


async def _was_forked_to_change_the_model(runner: Runner) -> bool:
    """Only if the fork itself went back to the other node, so that its own model is not asked."""
    state = runner.state
    if state.reply or not (state.previous and state.previous.position):
        return False
    source = await runner.other_lanes.state_at(state.previous)
    return "model" in state.definition.given and state.model != source.model


def _as_the_answer(runner: Runner, result: Any) -> CapabilityResult:
    try:
        if runner.output:
            runner.output.parse(result, "output")
    except OlaneError as error:
        return CapabilityResult("stop", error=error.message, config={"reason": "untyped"})
    return CapabilityResult("stop", result)


@hookimpl
def olane_capabilities() -> Iterable[Capability]:
    return [Handoff()]
