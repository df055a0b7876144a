"""What a model needs if its replies come much later, so that its lane can wait with no process."""

import asyncio
from contextvars import ContextVar
from typing import Any

from attrs import Factory, define
from msgspec.structs import replace

from olane._engine.lane_call import LaneCall
from olane._engine.waits import last_wait, new_wait
from olane._values import world

_LOOK_SECONDS = 1


@define(eq=False)
class ModelTurn:
    """One try at a turn of a lane's model, through all its middleware.

    The call's key and `number` name the turn within its lane, and are the same after a wait.
    """

    call: LaneCall
    number: int
    model_in_a_list: str = ""
    """The name of the one that is being asked, which is asked first again after a wait."""
    locals: dict[Any, Any] = Factory(dict)
    """What models keep for the length of this try."""

    async def wait_for_reply(self, why: str, until: int) -> None:
        """Make the lane wait until it is signalled, or until this time. The turn then starts again.

        In a call that cannot run again, it returns after a moment, for the model to look again.
        """
        runner = self.call.runner
        key = self.call.key
        if not self.call.may_suspend:
            runner.bill.stayed_for[self] = self.model_in_a_list
            await asyncio.sleep(min(_LOOK_SECONDS, (until - world.now_ms()) / 1000))
            return
        wait = last_wait(runner.state, "reply", key) or new_wait(runner.state, "reply", key)
        wait = replace(wait, method=self.model_in_a_list, question=why, until=until)
        runner.calls.suspend(wait, True)


# Not an argument of `Model.reply`, so that no middleware or wrapper of a model can lose it.
current_turn: ContextVar[ModelTurn | None] = ContextVar("olane_model_turn", default=None)


def model_turn() -> ModelTurn | None:
    """For `Model.reply`: the turn that it is asked for. None if no lane asks."""
    return current_turn.get()
