"""What a recorded lane got from outside, besides its model's turns and people's answers."""

from collections.abc import Awaitable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from olane import Call, Host, Lane
from olane.kit import LaneCall, load_payload, with_files


async def request_of(lane: Lane) -> dict[str, Any]:
    """The options that say what it was asked."""
    state = lane.state
    start = state.start
    if start.previous_position:  # a fork, which takes them from its source
        return {"fork": start.fork_step or True, "thread": lane.thread}
    files = await lane.files()
    by_attachment = {file.attachment: file for file in files}
    request: dict[str, Any] = {
        "thread": lane.thread,
        "context": start.context,
        "chat_history": start.chat_history,
        "files": [by_attachment[each] for each in start.files],
        "client_tools": [
            {
                "name": spec.name,
                "description": spec.description,
                "parameters": load_payload(spec.schema),
            }
            for spec in start.client_tools
        ],
    }
    if state.given_messages:
        request["chat_history"] = with_files(load_payload(state.given_messages.messages), files)
    if start.workflow:
        request |= {"workflow": start.workflow, "params": load_payload(start.params)}
    return request


def keep_recorded_times(host: Host, recorded: Mapping[str, Lane]) -> None:
    """Have `call.now()` give what it gave then, or every value made from it would differ."""
    invoke = host.router.invoke

    def invoke_at_that_time(bound: Any, call: Call, **options: Any) -> Awaitable[Any]:
        if isinstance(call, LaneCall) and (then := recorded.get(call.lane.id)):
            inner = then.state.inner_calls.get(call.key, {}).values()
            if times := [each.outcome for each in inner if each.action == "now" and each.outcome]:
                _set_the_clock(call, [load_payload(each) for each in times])
        return invoke(bound, call, **options)

    host.router.invoke = invoke_at_that_time  # type: ignore[method-assign]


def _set_the_clock(call: LaneCall, milliseconds: list[int]) -> None:
    times = (datetime.fromtimestamp(each / 1000, UTC) for each in milliseconds)
    real_now = call.now
    real_wait_until = call.wait_until

    async def now(*, key: str | None = None) -> datetime:
        return next(times, await real_now(key=key))

    async def wait_until(time: datetime, *, key: str | None = None) -> None:
        # By the real clock that time has passed, and would beat the answer that came before it.
        await real_wait_until(datetime.now(UTC) + timedelta(days=1), key=key)

    call.now = now  # type: ignore[method-assign]
    if call.may_suspend:
        call.wait_until = wait_until  # type: ignore[method-assign]
