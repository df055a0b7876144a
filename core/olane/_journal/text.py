"""A lane's history as text for people."""

import re

from olane._journal.state import LaneState
from olane._journal.steps import CallState, Step, result_text
from olane._schema.json import to_json

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with terminal escapes and direction overrides spelt out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int = 200) -> str:
    line = printable(" ".join(text[: width * 4].split()))
    return line if len(line) <= width and len(text) <= width * 4 else f"{line[: width - 3]}..."


def agent_history(state: LaneState) -> str:
    return "\n".join(
        f"[Cycle {step.cycle} Begin]\nCycle Intent: {one_line(state.start.intent)}\n"
        f"Cycle Result: {printable(to_json(_told(step)))}\n[Cycle {step.cycle} End]"
        for step in state.steps
    )


def _told(step: Step) -> dict[str, object]:
    told = step.as_json()
    if step.record.value is None:
        del told["result"]
    return {
        key: value for key, value in told.items() if value not in (None, "", []) and key != "cycle"
    }


def execution_trace(state: LaneState) -> str:
    lines = [f"Intent: {one_line(state.start.intent)}"]
    for step in state.steps:
        details = _details(step) or [""]
        lines.append(f"{step.cycle:>3}  {step.type:<8}  {details[0]}".rstrip())
        lines += (f"{'':15}{detail}" for detail in details[1:])
    in_steps = {call.key for step in state.steps for call in step.calls}
    for call in state.calls.values():
        if call.key not in in_steps:
            outcome = one_line(result_text(call.result)) if call.result else "no result yet"
            lines.append(f"{'':15}{_call_line(call)} -> {outcome}")
    error = state.last_status.error
    return "\n".join(
        [*lines, f"Status: {state.status}" + (f". {one_line(error, 1000)}" if error else "")]
    )


def _call_line(call: CallState) -> str:
    line = one_line(f"{call.name} {call.arguments}")
    if call.edited_arguments:
        return f"{line}, edited to {one_line(call.edited_arguments)}"
    return line


def _details(step: Step) -> list[str]:
    details = [one_line(step.reasoning)] if step.reasoning else []
    if step.reply and step.reply.calls:
        details.append(one_line(f"asks for {', '.join(call.name for call in step.reply.calls)}"))
    for call in step.calls:
        assert call.result
        outcome = f"{'error: ' if call.result.error else ''}{one_line(result_text(call.result))}"
        details.append(f"{_call_line(call)} -> {outcome}")
    if step.record.value is not None or step.error:
        details.append(one_line(step.error or step.record.value or ""))
    return details
