"""`execute`: all the calls of the model's last turn."""

import asyncio
import itertools
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from olane import (
    Capability,
    CapabilityResult,
    CapabilityType,
    ErrorCode,
    OlaneError,
    StoreError,
    hookimpl,
)
from olane.kit import (
    CAPABILITIES,
    CallRequest,
    CallState,
    LaneCall,
    LaneState,
    Runner,
    Schema,
    Suspended,
    Tool,
    did_you_mean,
    from_json,
    load_payload,
    result_text,
    to_json,
)
from olane.plugins.capabilities._excerpts import ALWAYS_SHOWN, allowance, excerpt, read_page
from olane.plugins.capabilities._files import with_text_files
from olane.plugins.capabilities._loaders import prompts_of
from olane.plugins.capabilities._own_tools import (
    FINAL_ANSWER,
    READ_RESULT,
    USE,
    ReadResult,
    Use,
    name_of,
)
from olane.records import Json, Result

_SAME_FAILURES = 4


class Execute(Capability):
    type = CapabilityType.EXECUTE
    orchestrates = control_step = True

    async def run(self, call: LaneCall) -> CapabilityResult:
        runner = call.runner
        state = runner.state
        if type(call.config) is dict and "task" in call.config and not state.unanswered:
            return await _run_task(call)
        # After a resume, the calls may all be answered while this cycle is not yet over.
        turn = state.turn if state.unanswered or (state.steps and state.steps[-1].reply) else []
        try:
            if len(turn) == 1:
                await _answer(runner, turn[0])
            else:
                await _answer_all(runner, turn)
        except Suspended:
            for later in turn:
                has_had_its_turn = later.result or later.attempt or later.key in runner.calls.waits
                if not (has_had_its_turn or runner.closing):
                    with suppress(OlaneError):
                        await runner.calls.request_approval_early(_request(runner, later))
            raise
        return _what_next(runner, turn)


async def _run_task(call: LaneCall) -> CapabilityResult:
    """A call that another capability chose, as `{"task": {address, method, params}}`.

    The method and its params may also stand under `payload`.
    """
    task = call.config["task"]
    if isinstance(task, dict) and isinstance(task.get("payload"), dict):
        task = task.pop("payload") | task
    task = Schema.of(Use).parse(task, "task")
    try:
        return CapabilityResult(
            result=await call.use(task["address"], task["method"], task.get("params"))
        )
    except OlaneError as error:
        return CapabilityResult(error=error.message)


async def _answer_all(runner: Runner, turn: list[CallState]) -> None:
    """Neighbouring read-only calls run side by side. None overtakes a side effect."""
    groups: list[list[CallState]] = []
    for side_by_side, found in itertools.groupby(turn, lambda call: _is_read_only(runner, call)):
        calls = list(found)
        groups += [calls] if side_by_side else [[call] for call in calls]
    for group in groups:
        answers = [_answer(runner, call) for call in group]
        if len(answers) == 1:
            await answers[0]
        else:
            for outcome in await asyncio.gather(*answers, return_exceptions=True):
                if outcome:
                    raise outcome
        if any(call.result and call.result.next == "stop" for call in group):
            return  # the lane's end answers the rest


def _is_read_only(runner: Runner, call: CallState) -> bool:
    try:
        tool: Tool = runner.calls.resolve(_request(runner, call)).tool
        return tool.read_only
    except OlaneError as error:
        # A page is only read. A target that is not known yet may turn out to have side effects.
        return isinstance(error, _NotARoutedCall)


def _request(runner: Runner, call: CallState) -> CallRequest:
    asked = call.request
    if asked and (spec := runner.state.tools.get(asked.name)) and spec.address:
        return CallRequest(call.key, spec.address, spec.method, asked.arguments)
    if call.name == name_of(runner.state, USE):
        use = _arguments(runner, call, Use)
        if use["address"] == CAPABILITIES:  # or one that was not offered could be called
            raise OlaneError(f"{CAPABILITIES} is not a node.", ErrorCode.NOT_FOUND)
        return CallRequest(call.key, use["address"], use["method"], to_json(use.get("params", {})))
    raise _NotARoutedCall(call.name)


class _NotARoutedCall(OlaneError):
    pass


def _arguments(runner: Runner, call: CallState, hint: Any) -> Any:
    try:
        return Schema.of(hint).parse(
            from_json(call.arguments, runner.router.limits.nesting), call.name
        )
    except ValueError as error:
        message = f"{call.name}(): the arguments are not JSON: {error}."
        raise OlaneError(message, ErrorCode.INVALID_PARAMETERS) from error


async def _answer(runner: Runner, call: CallState) -> None:
    if call.result:
        return
    try:
        request = _request(runner, call)
    except OlaneError as error:
        runner.record(await _answer_unrouted(runner, call, error))
    else:
        await runner.calls.call(request, _present)


async def _answer_unrouted(runner: Runner, call: CallState, error: OlaneError) -> Result:
    """A call to one of the lane's own tools, or to none at all."""
    if isinstance(error, _NotARoutedCall):
        try:
            return Result(call.key, to_json(await _own_tool(runner, call)))
        except StoreError:
            raise
        except OlaneError as refusal:
            error = refusal
    failed = Result(call.key, error=error.message, code=int(error.code))
    return await _as_shown(runner, failed)


async def _own_tool(runner: Runner, call: CallState) -> str:
    state = runner.state
    prompts = prompts_of(runner)
    if call.name == name_of(state, READ_RESULT):
        size = await allowance(runner, len(state.turn))
        return await read_page(runner, _arguments(runner, call, ReadResult), size)
    if call.name == name_of(state, FINAL_ANSWER):
        raise OlaneError(
            await prompts.message("unusable", problem="early", answer_tool=FINAL_ANSWER)
        )
    near = did_you_mean(call.name, state.tools)
    names = list(state.tools) if len(state.tools) <= 30 else []
    told = await prompts.message(
        "unknown_tool", name=call.name[:200], near=near, names=names, use_tool=name_of(state, USE)
    )
    raise OlaneError(told, ErrorCode.NOT_FOUND)


def _present(runner: Runner, result: Result) -> Awaitable[Result] | None:
    is_short = len(result.value or "") <= ALWAYS_SHOWN and not result.files
    return None if is_short and not (result.error or runner.signals) else _as_shown(runner, result)


async def _as_shown(runner: Runner, result: Result) -> Result:
    call = runner.state.calls[result.call]
    edited = _edited_calls(runner, call)
    if not (result.error or edited or result.files or len(result.value or "") > ALWAYS_SHOWN):
        return result
    files = runner.calls.files.get(result.call, ()) if result.files else ()
    whole = text = await with_text_files(runner, result_text(result), files)
    size = await allowance(runner, len(runner.state.turn))
    if len(text) > size or (not text.isascii() and len(text.encode(errors="replace")) > size):
        text = await excerpt(runner, text, size, call.key)
    if result.error and (count := _failures(runner, call, result)) > 1:
        text = await prompts_of(runner).message(
            "repeat", text=text, count=count, limit=_SAME_FAILURES
        )
    if edited:
        text = await prompts_of(runner).message("edited", text=text, calls=edited)
    return result if text is whole else replace(result, shown=text)


def _edited_calls(runner: Runner, call: CallState) -> list[tuple[str, Json]]:
    """The names and new arguments of this call, and of those inside it, that a person edited."""
    state = runner.state
    edited = []
    for key in state.waits_by_key:
        if f"{key}.".startswith(f"{call.key}.") and (edit := _edit_of(state, key)):
            edited.append(edit)
    return edited


def _edit_of(state: LaneState, key: str) -> tuple[str, Json] | None:
    made = state.calls[key].attempt if key in state.calls else None
    if made:
        return (made.method, made.arguments) if made.requested else None
    # A sub-lane has no attempt, and nor has an edit that was then denied.
    for wait in reversed(state.waits_of(key, "approval")):
        answer = load_payload(state.signals[wait.id].value) if wait.id in state.signals else {}
        if "arguments" in answer:
            return wait.method, to_json(answer["arguments"])
    return None


def _failures(runner: Runner, call: CallState, result: Result) -> int:
    """In how many turns this very call has failed in this way, since a side effect last worked."""
    turns = {call.key.partition(".")[0]}
    for earlier in itertools.islice(reversed(runner.state.calls.values()), 200):
        if not (earlier.request and earlier.result):
            continue
        if earlier.result.error is None and not _is_read_only(runner, earlier):
            break
        same_call = (earlier.name, earlier.arguments) == (call.name, call.arguments)
        if same_call and earlier.result.error is None:
            break
        if same_call and earlier.result.code == result.code:
            turns.add(earlier.key.partition(".")[0])
    return len(turns)


def _what_next(runner: Runner, turn: list[CallState]) -> CapabilityResult:
    for call in turn:
        result = call.result
        if result and result.next == "stop":
            value = load_payload(result.value)
            return CapabilityResult("stop", value, load_payload(result.config), result.error)
    for call in turn:
        result = call.result
        assert result
        if result.next not in (None, "evaluate"):
            return CapabilityResult(result.next, config=load_payload(result.config))
        if result.error and _failures(runner, call, result) >= _SAME_FAILURES:
            what = f"{call.name[:200]}(). {result.error[:500]}"
            error = f"The model repeated one failing call {_SAME_FAILURES} times: {what}"
            return CapabilityResult("stop", error=error, config={"reason": "repeated_failure"})
    return CapabilityResult("evaluate")


@hookimpl
def olane_capabilities() -> Iterable[Capability]:
    return [Execute()]
