"""Model calls on repeated intents among all of BFCL's tools, with and without learned paths.

By default the model is simulated. `--model local` measures a real one, on fewer intents.
"""

import argparse
import asyncio
import json
import random

import catalogue
from harness import Targets
from olane import Host, LaneFailedError, LaneNode, Node, tool
from olane.testing import FunctionModel

REPEATS = 5


def simulated(needed, *, searches_ahead):
    """It calls its tools in order, and searches for each that is not listed.

    With `searches_ahead` it makes all its searches in one turn, as a careful model might.
    """

    def turns(listed):
        absent = [each for each in needed if each["name"] not in listed]
        if searches_ahead and absent:
            yield [("search", {"query": each["description"]}) for each in absent]
        for each in needed:
            if each in absent and not searches_ahead:
                yield [("search", {"query": each["description"]})]
            by_use = ("use", {"address": "o://n0", "method": each["name"]})
            yield [by_use if each in absent else (listed[each["name"]], {})]
        yield "Done."

    def respond(conversation):
        listed = {spec.method: spec.name for spec in conversation.tools}
        return next(conversation.cache.setdefault("turns", turns(listed)))

    return FunctionModel(respond)


async def simulated_calls(disable, searches_ahead):
    async with Host(store="memory:", disable=disable) as host:
        tools = {each["name"]: each for each in reversed(await catalogue.start(host))}
        simple = [each for each in tools.values() if not each["parameters"].get("required")]
        agent, chance, calls = await host.start(LaneNode("o://agent")), random.Random(1), 0
        tasks = [chance.sample(simple, chance.randint(1, 4)) for _ in range(20)]
        for number in range(REPEATS + 1):
            for needed in tasks:
                intent = (
                    f"Ticket {chance.randrange(10**6)}: {' '.join(each['name'] for each in needed)}"
                )
                lane = await agent.run(
                    intent, model=simulated(needed, searches_ahead=searches_ahead)
                )
                if any(call.result.error for call in lane.state.calls.values()):
                    raise SystemExit(lane.get_execution_trace())
                calls += lane.state.turns * bool(number)  # the first of each kind teaches
        return calls


@tool(read_only=True)
def get_shelf(book_id: str) -> str:
    """Say on which shelf of the library a book stands."""
    return f"shelf {book_id[::-1]}"


@tool(read_only=True)
def get_locker_code(locker_id: str) -> str:
    """Give the code that opens a locker."""
    return f"code {locker_id[::-1]}"


async def real_calls(disable, model):
    kinds = ["On which shelf of the library is book {}?", "What code opens locker {}?"]
    async with Host(store="memory:", disable=disable, model=model) as host:
        await catalogue.start(host)
        await host.start(Node("o://campus", tools=[get_shelf, get_locker_code]))
        agent, calls, right = await host.start(LaneNode("o://agent")), 0, 0
        for number, key in enumerate(["4172", "9035", "6628"]):
            for kind in kinds:
                try:
                    lane = await agent.run(kind.format(key), max_cycles=9)
                except LaneFailedError as error:
                    lane = error.lane
                print(
                    json.dumps(
                        [
                            lane.intent,
                            [call.name for call in lane.state.calls.values()],
                            lane.result,
                        ]
                    ),
                    flush=True,
                )
                calls += lane.state.turns * bool(number)
                right += bool(number) and key[::-1] in (lane.result or "")
        return calls, right


async def main(model):
    without = ["capability.learned_paths"]
    if model:
        for label, disable in (("with", []), ("without", without)):
            print(
                label,
                "learned paths: {} model calls, {} of 4 right".format(
                    *await real_calls(disable, model)
                ),
            )
        return
    savings = []
    for ahead in (False, True):
        before, after = await simulated_calls(without, ahead), await simulated_calls([], ahead)
        savings.append(1 - after / before)
        way = "All searches in one turn" if ahead else "A search before each tool"
        print(f"{way}: {before} calls, then {after}: {savings[-1]:.0%} saved")
    targets = Targets()
    targets.at_least("The share of model calls saved", savings[0], 0.3)
    targets.finish()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model")
asyncio.run(main(parser.parse_args().model))
