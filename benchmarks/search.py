"""Finding one tool among all of BFCL's, beside the rank-bm25 library."""

import asyncio
import json
import re
import statistics
import time

from msgspec import to_builtins
from rank_bm25 import BM25Okapi

import catalogue
from harness import Targets
from olane import Host, LaneNode
from olane.testing import FunctionModel

CATEGORIES = ["simple_python", "multiple", "live_simple", "live_multiple"]


def plain_words(text):
    return re.findall(r"[a-z0-9]+", text.lower())


async def with_olane(host, asked):
    """One lane a hundred questions, each timed from the model's call to the model's next turn."""
    seconds, names = [], []
    agent = await host.start(LaneNode("o://agent"))
    for start in range(0, len(asked), 100):
        pending, began = [question for question, _ in asked[start : start + 100]], [0.0]

        def search(conversation, pending=pending, began=began):
            if began[0]:
                seconds.append(time.perf_counter() - began[0])
            began[0] = time.perf_counter()
            return [("search", {"query": pending.pop(0)})] if pending else "Done."

        model = FunctionModel(search)
        model.context_tokens = 10**7
        lane = await agent.run("Find tools.", model=model, max_cycles=201)
        found = (step.result[0]["tools"] for step in lane.sequence if step.type == "execute")
        names += [[each["method"] for each in tools] for tools in found]
    first = json.dumps([to_builtins(lane.state.setup), lane.state.conversation.messages[0].text])
    return names, seconds, len(first.encode())


def with_bm25(tools, asked, text_of):
    index = BM25Okapi([plain_words(text_of(each)) for each in tools])
    names = [each["name"] for each in tools]
    return [index.get_top_n(plain_words(question), names, 5) for question, _ in asked]


async def main():
    asked = catalogue.questions(CATEGORIES)
    async with Host(store="memory:") as host:
        tools = await catalogue.start(host)
        ours, seconds, prompt_bytes = await with_olane(host, asked)
    rankings = {
        "Olane": ours,
        "rank-bm25, name and description": with_bm25(
            tools, asked, lambda t: f"{t['name']} {t['description']}"
        ),
        "rank-bm25, the whole definition": with_bm25(tools, asked, json.dumps),
    }
    rates = {}
    for label, ranked in rankings.items():
        rates[label] = statistics.mean(
            right in top for (_, right), top in zip(asked, ranked, strict=True)
        )
        print(f"{label:<34}{rates[label]:.1%} of {len(asked):,} questions in the top five")
    milliseconds = [each * 1e3 for each in seconds]
    median, slow = statistics.median(milliseconds), statistics.quantiles(milliseconds, n=100)[94]
    print(
        f"{len(tools):,} tools. A search: {median:.1f} ms, "
        f"95th percentile {slow:.1f}, the first {milliseconds[0]:.0f}"
    )
    targets = Targets()
    targets.at_least(
        "Hits, against the better plain BM25", rates.pop("Olane") / max(rates.values()), 1
    )
    targets.at_most("A search in ms, 95th percentile", slow, 10)
    targets.at_most(
        "The first prompt in bytes, which no count of tokens exceeds", prompt_bytes, 4000
    )
    targets.finish()


asyncio.run(main())
