"""Asking a lane's model, and waiting out an outage."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from olane._engine.bill import Request
from olane._engine.lane_call import LaneCall
from olane._engine.middleware import ModelRequest, NotAReplyError, reply_through
from olane._engine.waits import last_wait, new_wait
from olane._journal.state import LaneState
from olane._nodes.tracer import traced
from olane._values import world
from olane._values.errors import (
    ErrorCode,
    ModelError,
    OlaneError,
    StoreError,
    TransientError,
    is_transient,
)
from olane._values.model import Conversation, Delta, Model
from olane._values.secrets import redacted_message
from olane.records import NO_USAGE, Reply

if TYPE_CHECKING:
    from olane._engine.runner import Runner

# A blip is sat out on the spot. Past these, the lane waits, and frees its slot.
_QUICK_TRIES = 5
_QUICK_SECONDS = 2
_LONGEST_PAUSE_SECONDS = 300
_GIVE_UP_SECONDS = 24 * 3600
# The key, the credit and the model. Each has worked for a lane with steps, and can be put back.
_TAKEN_AWAY = (ErrorCode.INVALID_CREDENTIALS, ErrorCode.NOT_AUTHORIZED, ErrorCode.NOT_FOUND)
_NO_REFUSALS = (ModelError, StoreError, TransientError, NotAReplyError)


async def ask(
    runner: "Runner", call: LaneCall, conversation: Conversation, emit: Callable[[Delta], None]
) -> Reply:
    await runner.commit()
    state = runner.state
    since = state.outage_since
    tries = 0
    while True:
        tries += 1
        try:
            if runner.middleware:
                request = ModelRequest(runner.lane, runner.model, conversation, emit, runner.deps)
                return await _through_middleware(runner, request)
            return await _ask_once(runner, runner.model, conversation, emit)
        except ModelError as error:
            if not _is_worth_waiting_for(error, state):
                raise
            failure = error
        except Exception as error:
            if isinstance(error, OlaneError) or not is_transient(error):
                raise
            failure = ModelError(redacted_message(error, runner.deps), retry_after=0)
        emit(Delta(reset=True))
        now = world.now_ms()
        since = since or now
        down_for = (now - since) / 1000
        if down_for >= _GIVE_UP_SECONDS:
            raise ModelError(f"{failure} It was tried for a day.", failure.code) from failure
        asked_for = min(failure.retry_after or 0, _GIVE_UP_SECONDS)
        pause = asked_for or 2.0 ** min(tries, _QUICK_TRIES) * world.current.uniform(0.125, 0.25)
        if state.outage_since or tries >= _QUICK_TRIES or down_for + pause > _QUICK_SECONDS:
            pause = max(asked_for, _backoff(down_for))
            if call.may_suspend:
                _wait(runner, call.key, now + int(pause * 1000), failure)
        await asyncio.sleep(pause)


def _is_worth_waiting_for(error: ModelError, state: LaneState) -> bool:
    return error.retry_after is not None or (error.code in _TAKEN_AWAY and bool(state.steps))


def _backoff(down_for: float) -> float:
    return min(max(down_for / 3, 1), _LONGEST_PAUSE_SECONDS) * world.current.uniform(0.75, 1.25)


def _wait(runner: "Runner", key: str, until: int, error: ModelError) -> None:
    wait = last_wait(runner.state, "model", key) or new_wait(runner.state, "model", key)
    runner.calls.suspend(replace(wait, question=redacted_message(error), until=until), True)


async def _through_middleware(runner: "Runner", request: ModelRequest) -> Reply:
    usage = NO_USAGE
    errors_of_models: list[OlaneError] = []

    async def ask_the_model(request: ModelRequest) -> Reply:
        nonlocal usage
        try:
            reply = await _ask_once(runner, request.model, request.conversation, request.emit)
        except OlaneError as error:
            errors_of_models.append(error)
            raise
        usage += reply.usage
        return reply

    try:
        reply = await reply_through(runner.middleware, request, ask_the_model)
    except OlaneError as error:
        if not (isinstance(error, _NO_REFUSALS) or error in errors_of_models):
            runner.refusal = error
        raise
    # Replies that a layer threw away were paid for too.
    return reply if usage is NO_USAGE else replace(reply, usage=usage)


async def _ask_once(
    runner: "Runner", model: Model, conversation: Conversation, emit: Callable[[Delta], None]
) -> Reply:
    request = Request(emit)
    runner.requests.append(request)
    asking = model.reply(conversation, request.emit)
    if tracer := runner.router.tracer:
        asking = traced(tracer.model(runner.lane, conversation), asking)
    reply = _checked(await asking, model)
    request.usage = reply.usage
    return reply


def _checked(reply: Reply, model: Model) -> Reply:
    if not isinstance(reply, Reply):
        raise ModelError(f"The model {model.name!r} returned {reply!r:.80}, not a Reply.")
    return reply if reply.model else replace(reply, model=str(model.name))
