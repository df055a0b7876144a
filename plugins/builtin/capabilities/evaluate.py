"""`evaluate`: one turn of the model."""

import itertools
from collections.abc import Iterable

from olane import (
    Capability,
    CapabilityResult,
    CapabilityType,
    Delta,
    OlaneError,
    Step,
    StoreError,
    hookimpl,
)
from olane.kit import (
    LaneCall,
    LaneState,
    Runner,
    TransientError,
    characters_of,
    child_id,
    from_json,
    result_text,
    to_json,
)
from olane.plugins.capabilities._excerpts import allowance, excerpt
from olane.plugins.capabilities._growing_output import GrowingOutput
from olane.plugins.capabilities._history import History, history_of
from olane.plugins.capabilities._loaders import prompts_of
from olane.plugins.capabilities._own_tools import FINAL_ANSWER, answer_schema
from olane.plugins.capabilities._past import past_of, record_a_recap_if_due
from olane.plugins.capabilities._prompt import first_prompt
from olane.records import Notice, Reply, Result

_FULL = 0.8
_UNUSABLE_REPLIES = 3
_FATAL = {
    "refused": "The model refused to go on.",
    "overflow": "The conversation no longer fits the model's context window.",
}
_PROBLEMS = {
    "cut": "The model's reply was cut off at its output limit (max_tokens).",
    "invalid": "The model's reply did not meet the tools' schemas.",
    "empty": "The model's reply was empty.",
    "untyped": "The model did not answer in the form of the output.",
}


class Evaluate(Capability):
    type = CapabilityType.EVALUATE
    orchestrates = control_step = True

    async def run(self, call: LaneCall) -> CapabilityResult:
        runner = call.runner
        state = runner.state
        if state.conversation is None:
            runner.record(await first_prompt(call))
            if state.previous:
                record_a_recap_if_due(runner, await past_of(runner))
        if state.start.fork_of and not state.steps and (node := await _handed_over_to(runner)):
            return CapabilityResult("handoff", config={"to": node})
        if state.unanswered:
            for skipped in [each for each in state.turn if not each.result]:
                runner.record(
                    Result(skipped.key, error=await prompts_of(runner).message("skipped"))
                )
        for step in _unseen_steps(state):
            runner.record(Notice(await _report(runner, step)))
        history = await history_of(runner)
        if history.tokens > _FULL * runner.model.context_tokens and _is_worth_a_summary(
            runner, history
        ):
            return CapabilityResult("summarize")
        stream = GrowingOutput(runner).emit if runner.output else True
        reply = await runner.ask_model(call, await history.conversation(), stream=stream)
        if reply.stop == "end" and reply.calls and not (runner.output and _is_answer(reply)):
            runner.record(reply)
            return CapabilityResult("execute")
        return await _judge(runner, reply)


async def _handed_over_to(runner: Runner) -> str | None:
    """A fork goes on with the node that had the conversation, and so under its guardrails."""
    link = runner.state.previous
    if not (link and link.position and "handoff" in runner.capabilities) or runner.state.reply:
        return None
    source = await runner.other_lanes.state_at(link)
    key = source.handoff
    if key is None or not await runner.other_lanes.is_stored(child_id(source, key)):
        return None
    return source.inner_calls[key.rpartition(".")[0]][key].address


def _unseen_steps(state: LaneState) -> list[Step]:
    """The steps since the model's last turn that have something to tell it."""
    unseen: list[Step] = []
    for step in reversed(state.steps):
        if step.reply:
            break
        if step.record.value is not None or step.record.error:
            unseen.insert(0, step)
    return unseen


async def _report(runner: Runner, step: Step) -> str:
    done = step.record
    size = await allowance(runner, 1)
    text = result_text(Result("", done.value, done.error))
    if len(text) > size:
        text = await excerpt(runner, text, size, step.calls[0].key if step.calls else None)
    return await prompts_of(runner).message(
        "step", type=done.type, failed=bool(done.error), text=text
    )


def _is_worth_a_summary(runner: Runner, history: History) -> bool:
    """A summary repeats the first message, so it gains nothing where that fills the window."""
    start = runner.state.start
    kept = len(start.intent) + len(start.context) + len(start.chat_history)
    rest = history.characters - kept - characters_of(start.files)
    if runner.state.summarized:  # the next summary would be as long as this one
        first = history.messages[0]
        rest = history.characters - characters_of(start.files)
        rest -= len(first.text) if isinstance(first, Notice) else 0
    return rest // 3 > runner.model.context_tokens // 10 and _can_summarize(runner, history)


def _can_summarize(runner: Runner, history: History) -> bool:
    """Not if a summary is all that there is, or there is nothing to summarize."""
    if "summarize" not in runner.capabilities:
        return False
    # An earlier turn that was too long to get any reply would be too long for every later one.
    if history.past.parts and not runner.state.summarized:
        return True
    return any(type(each) is Reply and each.stop != "overflow" for each in history.messages)


def _is_answer(reply: Reply) -> bool:
    return len(reply.calls) == 1 and reply.calls[0].name == FINAL_ANSWER


async def _judge(runner: Runner, reply: Reply) -> CapabilityResult:
    """Any reply but the usual one, which asks for tools."""
    if reply.stop in _FATAL:
        _record(runner, reply, _FATAL[reply.stop])
        if reply.stop == "overflow" and _can_summarize(runner, await history_of(runner)):
            return CapabilityResult("summarize")
        return _failure(reply.stop, f"{_FATAL[reply.stop]} {reply.text[:500]}".rstrip())
    if reply.stop == "paused":
        runner.record(reply)
        return CapabilityResult("execute" if reply.calls else "evaluate")
    if reply.stop != "end":
        return await _try_again(runner, reply, reply.stop)
    if runner.output:
        return await _typed_answer(runner, reply)
    text = "".join(_paused_text(runner)) + reply.text
    if not text.strip():
        return await _try_again(runner, reply, "empty")
    runner.record(reply)
    return CapabilityResult("stop", text)


def _paused_text(runner: Runner) -> Iterable[str]:
    replies = (step.reply for step in reversed(runner.state.steps))
    paused = itertools.takewhile(lambda reply: reply and reply.stop == "paused", replies)
    return reversed([reply.text for reply in paused if reply])


async def _typed_answer(runner: Runner, reply: Reply) -> CapabilityResult:
    assert runner.output
    if not reply.calls:
        return await _try_again(runner, reply, "untyped")
    try:
        arguments = from_json(reply.calls[0].arguments, runner.router.limits.nesting)
        schema = answer_schema(runner.output)
        value = schema.parse(arguments, FINAL_ANSWER)
        if runner.middleware:
            value = schema.parse(await runner.check_answer(FINAL_ANSWER, arguments), FINAL_ANSWER)
    except (StoreError, TransientError):
        raise
    except (OlaneError, ValueError) as error:
        return await _try_again(runner, reply, "untyped", str(error))
    runner.record(reply)
    runner.record(Result(runner.state.turn[0].key, to_json("ok")))
    return CapabilityResult("stop", value)


async def _try_again(
    runner: Runner, reply: Reply, problem: str, detail: str = ""
) -> CapabilityResult:
    # The words come first: a reply and its answers are recorded with no pause between them.
    told = detail or await prompts_of(runner).message(
        "unusable", problem=problem, answer_tool=FINAL_ANSWER
    )
    if runner.output and reply.calls:
        runner.emit(Delta(reset=True))
    _record(runner, reply, told)
    if not reply.calls:
        runner.record(Notice(told))
    error = f"{_PROBLEMS[problem]} {detail}".rstrip()
    recent = runner.state.steps[1 - _UNUSABLE_REPLIES :]
    if sum(bool(step.reply and step.error) for step in recent) + 1 < _UNUSABLE_REPLIES:
        return CapabilityResult("evaluate", error=error)
    return _failure(problem, f"{error} That makes {_UNUSABLE_REPLIES} unusable replies in a row.")


def _record(runner: Runner, reply: Reply, why_not_run: str) -> None:
    runner.record(reply)
    for call in runner.state.turn:
        runner.record(Result(call.key, error=why_not_run))


def _failure(reason: str, error: str) -> CapabilityResult:
    return CapabilityResult("stop", error=error, config={"reason": reason})


@hookimpl
def olane_capabilities() -> Iterable[Capability]:
    return [Evaluate()]
