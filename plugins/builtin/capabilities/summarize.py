"""`summarize`: when the context window fills, the lane goes on from a recorded summary."""

from collections.abc import AsyncIterator, Iterable, Iterator

from olane import Capability, CapabilityResult, Conversation, OlaneError, hookimpl
from olane.kit import CallState, LaneCall, LaneState, Runner
from olane.plugins.capabilities._effects import handed_to, state_or_none
from olane.plugins.capabilities._history import history_of
from olane.plugins.capabilities._loaders import prompts_of
from olane.plugins.capabilities._own_tools import READ_RESULT, name_of
from olane.records import NO_USAGE, Notice, Prompt, Reply

_EFFECTS_LISTED = 30
_LANES_READ = 50


class Summarize(Capability):
    type = "summarize"
    orchestrates = control_step = True

    async def run(self, call: LaneCall) -> CapabilityResult:
        runner = call.runner
        state, prompts, start = runner.state, prompts_of(runner), runner.state.start
        assert state.setup
        lanes = await _recent_lanes(runner)
        calls = [call for lane in reversed(lanes) for call in lane.calls.values()]
        transcript = await _transcript(runner, calls)
        system, summary, usage = await prompts.for_type("summarize"), "", NO_USAGE
        # In parts, and without the tools, since the whole may already be too much for the model.
        for part in _parts(transcript, runner.model.context_tokens):
            request = await prompts.message(
                "summary_request", intent=start.intent[:2000], summary=summary, part=part
            )
            aside = Conversation(system, (), [Notice(request)], aside=True)
            try:
                reply = await runner.ask_model(call, aside, stream=False)
            except OlaneError as error:
                if error is not runner.refusal:
                    raise
                # Every later turn would need the same summary. This text has passed the guardrail.
                summary = transcript[-runner.model.context_tokens // 2 :]
                break
            if reply.stop not in ("end", "cut") or not reply.text.strip():
                why = f"The context window is full, and the model wrote no summary ({reply.stop})."
                return CapabilityResult("stop", error=why, config={"reason": "overflow"})
            summary = reply.text
            usage += reply.usage
        given = {name: _background(runner, lanes, name) for name in ("context", "chat_history")}
        given["intent"] = start.intent
        text = await prompts.message(
            "after_summary",
            opening=await prompts.message("intent", notes=[], **given),
            summary=summary,
            effects=_effects(calls, runner.model.context_tokens),
            read_tool=name_of(state, READ_RESULT),
        )
        runner.record(Prompt(state.setup, text, usage, files=start.files))
        return CapabilityResult()


async def _recent_lanes(runner: Runner) -> list[LaneState]:
    """Newest first. Of those before them, only the summary tells."""
    lanes: list[LaneState] = []
    await _add_lanes(runner, (await history_of(runner)).lanes(runner.state), lanes)
    first = lanes[-1].start
    # A handoff was given the conversation as text, and its effects are in the lanes that had it.
    if first.handoff and first.parent and (parent := await state_or_none(runner, first.parent)):
        await _add_lanes(runner, (await history_of(runner)).lanes(parent), lanes)
    return lanes


async def _add_lanes(
    runner: Runner, states: AsyncIterator[LaneState], lanes: list[LaneState]
) -> None:
    async for state in states:
        if len(lanes) >= _LANES_READ:
            return
        speakers = [state]
        while (child := await handed_to(runner, speakers[0])) and child is not runner.state:
            if child.start.depth <= speakers[0].start.depth:
                break
            speakers.insert(0, child)
        lanes += speakers


def _background(runner: Runner, lanes: list[LaneState], name: str) -> str:
    """The lane's own, and that of earlier lanes as far as it fits a tenth of the window."""
    kept = [getattr(runner.state.start, name)]
    room = runner.model.context_tokens * 3 // 10 - len(kept[0])
    for text in dict.fromkeys(getattr(lane.start, name) for lane in lanes):
        if text != kept[0] and len(text) <= room:
            kept.append(text)
            room -= len(text)
    return "\n".join(filter(None, reversed(kept)))


async def _transcript(runner: Runner, calls: list[CallState]) -> str:
    keys = {call.request: call.key for call in calls}
    lines: list[tuple[str, str, str]] = []
    for message in (await (await history_of(runner)).conversation()).messages:
        if isinstance(message, (Notice, Reply)):
            if message.text:
                lines.append(("user" if isinstance(message, Notice) else "model", "", message.text))
            continue
        for answer in message:
            called = f"{keys.get(answer.call, '')} {answer.call.name} {answer.call.arguments}"
            lines.append(("error" if answer.is_error else "result", called, answer.text))
    return await prompts_of(runner).message("transcript", lines=lines)


def _parts(text: str, window: int) -> Iterator[str]:
    """Pieces of at most one and a half bytes for each token of the window."""
    size = max(1, len(text) * (window * 3 // 2) // len(text.encode(errors="replace")))
    return (text[at : at + size] for at in range(0, len(text), size))


def _effects(calls: list[CallState], window: int) -> list[str]:
    """From the journal, so that a poor summary cannot make the model repeat a side effect."""
    done = [
        f"{call.key} {call.attempt.method} {call.attempt.arguments[:200]}"
        for call in calls
        if call.attempt and not call.attempt.repeatable and call.result and not call.result.error
    ]
    return done[-min(_EFFECTS_LISTED, window // 1000 + 1) :]


@hookimpl
def olane_capabilities() -> Iterable[Capability]:
    return [Summarize()]
