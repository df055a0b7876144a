"""Score a model through real lanes: `python benchmarks/local_model.py fresh bfcl --model local`."""

import argparse
import asyncio
import functools
import json
import os
import random
import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import bfcl
from local_model_tasks import FRESH, TUNING, Task
from olane import Host, Lane, LaneFailedError, LaneNode, tool

SEED = 1
BFCL_CASES = {"simple_python": 15, "multiple": 15, "live_simple": 10, "irrelevance": 10}

Made = list[tuple[str, dict[str, Any]]]
Outcomes = AsyncIterator[tuple[str, bool, str]]


async def run(host: Host, intent: str, tools: Sequence[Any], **options: Any) -> Lane:
    node = await host.start(LaneNode("o://benchmark", tools=tools))
    try:
        return await node.run(intent, **options)
    except LaneFailedError as error:
        return error.lane
    finally:
        await host.stop(node)


async def small_tasks(host: Host, tasks: Sequence[Task]) -> Outcomes:
    for task in tasks:
        made: Made = []
        tools = [_watched(function, made) for function in task.tools]
        lane = await run(host, task.intent, tools, max_cycles=12)
        solved = task.solved([name for name, _ in made], lane.result or "")
        yield task.kind, solved, f"{task.intent} {made} {lane.result or lane.error!r}"


def _watched(function: Callable[..., Any], made: Made) -> Callable[..., Any]:
    @functools.wraps(function)
    def watched(**arguments: Any) -> Any:
        made.append((function.__name__, arguments))
        return function(**arguments)

    return watched


async def bfcl_cases(host: Host) -> Outcomes:
    """Two cycles are one turn of the model and its calls, which is what BFCL scores."""
    for category, count in BFCL_CASES.items():
        for case in random.Random(SEED).sample(bfcl.load_cases(category), count):
            made: Made = []
            tools = [_recorder(each, made) for each in case["tools"]]
            *earlier, question = (message["content"] for message in case["messages"])
            lane = await run(host, question, tools, context=earlier, max_cycles=2)
            right = (
                _called(made, case["expected"])
                if case["expected"]
                else lane.cycles == 1 and bool(lane.result)
            )
            yield category, right, f"{case['id']} {json.dumps(made)}"


def _recorder(spec: dict[str, Any], made: Made) -> Callable[..., Any]:
    def record(**arguments: Any) -> str:
        made.append((spec["name"], arguments))
        return "done"

    name, description = spec["name"], spec["description"]
    return tool(record, name=name, description=description, schema=spec["parameters"])


def _called(made: Made, expected: list[dict[str, Any]]) -> bool:
    [(name, accepted)] = expected[0].items()
    return len(made) == 1 and made[0][0] == name and _matches(made[0][1], accepted)


def _matches(value: Any, accepted: Any) -> bool:
    """BFCL's rules: each key lists its accepted values, and text is compared loosely."""
    if isinstance(accepted, dict):
        return isinstance(value, dict) and all(
            any(_matches(value.get(key, ""), option) for option in accepted.get(key, ()))
            for key in value.keys() | accepted.keys()
        )
    if isinstance(accepted, list):
        same_size = isinstance(value, list) and len(value) == len(accepted)
        return same_size and all(map(_matches, value, accepted))
    if isinstance(accepted, str):
        return isinstance(value, str) and _loose(value) == _loose(accepted)
    return bool(value == accepted) and isinstance(value, bool) == isinstance(accepted, bool)


def _loose(text: str) -> str:
    return re.sub(r"[ ,./\-_*^]", "", text).lower().replace("'", '"')


SUITES: dict[str, Callable[[Host], Outcomes]] = {
    "tuning": lambda host: small_tasks(host, TUNING),
    "fresh": lambda host: small_tasks(host, FRESH),
    "bfcl": bfcl_cases,
}


async def measure(suite: str, model: str) -> None:
    scores: dict[str, list[bool]] = defaultdict(list)
    started, cpu = time.monotonic(), sum(os.times()[:4])
    async with Host(model=model, store="memory:") as host:
        async for kind, right, detail in SUITES[suite](host):
            scores[kind].append(right)
            print("right" if right else "WRONG", detail, flush=True)
    # The CPU time of the model's process is counted once the host has closed it.
    seconds, cpu = time.monotonic() - started, sum(os.times()[:4]) - cpu
    scores["all"] = [right for each in scores.values() for right in each]
    count = len(scores["all"])
    print(f"{model} on {suite}:", *(f"{k} {sum(v)}/{len(v)};" for k, v in scores.items()))
    print(f"{seconds / count:.1f} s and {cpu / count:.1f} CPU s a task, with loading", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--model", default="local")
    arguments = parser.parse_args()
    for name in arguments.suites:
        asyncio.run(measure(name, arguments.model))
