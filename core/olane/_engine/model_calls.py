"""Asking a lane's model, and waiting out an outage."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from olane._engine.lane_call import LaneCall
from olane._engine.middleware import ModelRequest, NotAReplyError, reply_through
from olane._engine.model_turn import ModelTurn, current_turn
from olane._engine.waits import last_wait, new_wait
from olane._journal.state import LaneState
from olane._nodes.tracer import traced
from olane._values import world
from olane._values.errors import (
    ModelError,
    OlaneError,
    StoreError,
    TransientError,
)
from olane._values.fallback import TAKEN_AWAY, FallbackModel, as_model_error
from olane._values.model import Conversation, Delta, Model
from olane._values.secrets import redacted_message
from olane.records import Reply

if TYPE_CHECKING:
    from olane._engine.runner import Runner

# A blip is sat out on the spot. Past these, the lane waits, and frees its slot.
_QUICK_TRIES = 5
_QUICK_SECONDS = 2
_LONGEST_PAUSE_SECONDS = 300
_GIVE_UP_SECONDS = 24 * 3600
_NO_REFUSALS = (ModelError, StoreError, TransientError, NotAReplyError)


async def ask(
    runner: "Runner", call: LaneCall, conversation: Conversation, emit: Callable[[Delta], None]
) -> Reply:
    await runner.commit()
    state = runner.state
    since = state.outage_since
    call.model_turns += 1
    turn_number = call.model_turns
    tries = 0
    while True:
        tries += 1
        turn = ModelTurn(call, turn_number)
        outer_turn = current_turn.set(turn)
        try:
            if isinstance(runner.model, FallbackModel):
                return await _ask_in_order(runner, turn, runner.model, conversation, emit)
            if runner.middleware:
                return await _through_middleware(runner, runner.model, conversation, emit, [])
            return await _ask_once(runner, runner.model, conversation, emit)
        except ModelError as error:
            if not _is_worth_waiting_for(error, state):
                raise
            failure = error
        except Exception as error:
            if (transient := as_model_error(error, runner.deps)) is None:
                raise
            failure = transient
        finally:
            current_turn.reset(outer_turn)
            runner.bill.stayed_for.pop(turn, None)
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
            # A call that waits runs again, and would pay again for its earlier turns.
            if call.may_suspend and turn_number == 1:
                _wait(runner, call.key, now + int(pause * 1000), failure)
        await asyncio.sleep(pause)


def _is_worth_waiting_for(error: ModelError, state: LaneState) -> bool:
    """A key or a model that has worked for this lane may be put back."""
    return error.retry_after is not None or (error.code in TAKEN_AWAY and bool(state.steps))


def _backoff(down_for: float) -> float:
    return min(max(down_for / 3, 1), _LONGEST_PAUSE_SECONDS) * world.current.uniform(0.75, 1.25)


def _wait(runner: "Runner", key: str, until: int, error: ModelError) -> None:
    wait = last_wait(runner.state, "model", key) or new_wait(runner.state, "model", key)
    runner.calls.suspend(replace(wait, question=redacted_message(error), until=until), True)


async def _ask_in_order(
    runner: "Runner",
    turn: ModelTurn,
    models: FallbackModel,
    conversation: Conversation,
    emit: Callable[[Delta], None],
) -> Reply:
    """Middleware wraps each try, so that it knows which model gets the conversation."""
    failures: list[tuple[Model, OlaneError]] = []

    async def ask_one(model: Model, shown: Conversation) -> Reply:
        turn.model_in_a_list = model.name
        return await _through_middleware(runner, model, shown, emit, failures)

    def is_from(model: Model, error: ModelError) -> bool:
        causes = (error, error.__cause__, error.__context__)
        return any(each is model and failure in causes for each, failure in failures)

    awaited = last_wait(runner.state, "reply", turn.call.key)
    owing = awaited.method if awaited else ""
    return await models.take_turn(conversation, emit, ask_one, is_from, owing)


async def _through_middleware(
    runner: "Runner",
    model: Model,
    conversation: Conversation,
    emit: Callable[[Delta], None],
    failures: list[tuple[Model, OlaneError]],
) -> Reply:
    """Adds the models' own errors to `failures`."""

    async def ask_the_model(request: ModelRequest) -> Reply:
        ask_one = partial(_ask_once, runner, emit=request.emit)
        try:
            if isinstance(request.model, FallbackModel):  # a layer has put a list in its place
                return await request.model.take_turn(request.conversation, request.emit, ask_one)
            return await ask_one(request.model, request.conversation)
        except OlaneError as error:
            failures.append((request.model, error))
            raise

    request = ModelRequest(runner.lane, model, conversation, emit, runner.deps)
    try:
        return await reply_through(runner.middleware, request, ask_the_model)
    except OlaneError as error:
        if not (isinstance(error, _NO_REFUSALS) or any(error is each for _, each in failures)):
            runner.refusal = error
        raise


async def _ask_once(
    runner: "Runner", model: Model, conversation: Conversation, emit: Callable[[Delta], None]
) -> Reply:
    if runner.state.start.cost_budget:
        runner.services.prices.check_known(model)  # a middleware may have chosen it
    request = runner.bill.open(model, emit)
    try:
        asking = model.reply(conversation, request.emit)
        if tracer := runner.router.tracer:
            asking = traced(tracer.named_model(runner.lane, conversation, model.name), asking)
        reply = await asking
    except Exception as error:
        if transient := as_model_error(error, runner.deps):
            raise transient from error
        raise
    finally:
        request.is_over = True
    if not isinstance(reply, Reply):
        raise ModelError(f"The model {model.name!r} returned {reply!r:.80}, not a Reply.")
    return runner.bill.answer(request, reply)
