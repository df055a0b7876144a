"""One request to a lane's model, with bounded retries."""

import asyncio
import random
from collections.abc import Callable

from olane import Conversation, Delta, ModelError
from olane.kit import Runner, traced
from olane.records import Reply

_TRIES = 5
_LONGEST_PAUSE = 60


async def ask(runner: Runner, conversation: Conversation, emit: Callable[[Delta], None]) -> Reply:
    await runner.commit()
    model, tracer, tries = runner.model, runner.router.tracer, 0
    while True:
        tries += 1
        try:
            asking = model.reply(conversation, emit)
            reply = await (
                traced(tracer.model(runner.lane, conversation), asking) if tracer else asking
            )
        except ModelError as error:
            pause = _pause_after(error, tries)
            emit(Delta(reset=True))
            await asyncio.sleep(pause)
            continue
        if not isinstance(reply, Reply):
            raise ModelError(f"The model {model.name!r} returned {reply!r:.80}, not a Reply.")
        return reply


def _pause_after(error: ModelError, tries: int) -> float:
    if (pause := error.retry_after) is None:
        raise error
    if tries == _TRIES:
        raise ModelError(f"{error} It was tried {tries} times.", error.code) from error
    if pause > _LONGEST_PAUSE:
        raise ModelError(f"{error} It asks for a pause of {pause:.0f} s.", error.code) from error
    return pause or 2.0**tries * random.uniform(0.125, 0.25)
