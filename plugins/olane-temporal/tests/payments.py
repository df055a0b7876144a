"""The tools and the model of the workers that `test_chaos.py` kills."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

from olane import Call, LaneNode, hookimpl, tool
from olane.testing import ScriptedModel


class Payments(LaneNode):
    """Each effect is a line in a file, which no kill and no restart takes back."""

    @tool(read_only=True)
    async def look_up(self) -> str:
        return "found"

    @tool
    async def pay(self, step: int, call: Call) -> str:
        with Path("effects").open("a") as effects:  # noqa: ASYNC230
            effects.write(f"{call.lane.id} {step}\n")
        if _is_chosen_to_hang():
            await asyncio.Event().wait()
        await asyncio.sleep(0.1)
        return "paid"


def _is_chosen_to_hang():
    """One payment takes the file, so that its worker can be killed in the middle of it."""
    with suppress(FileNotFoundError):
        Path("hang").rename(f"hanging-{os.getpid()}")
        return True
    return False


payments = Payments("o://payments")
MODEL = ScriptedModel(
    [[("look_up", {})], [("pay", {"step": 1})], [("pay", {"step": 2})], "Paid twice."], latency=0.1
)


@hookimpl
def olane_models():
    return {"scripted": lambda _: MODEL}
