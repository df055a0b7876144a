"""A round through the pydantic-ai adapter, after 10 rounds and after 1,000.

The whole is the CPU of this process: Olane, pydantic-ai and the provider's SDK. Olane's part is the
same round with a stub in place of the call to pydantic-ai. The servers run in another process.
"""

import asyncio
import multiprocessing
import statistics
import sys
import time
from pathlib import Path

from harness import Targets
from olane import Answer, Conversation
from olane.plugins.models.pydantic_ai import PydanticAIModel
from olane.records import Notice, ToolSpec

sys.path.append(str(Path(__file__).parents[1] / "tests" / "ecosystem"))
from fake_providers import PROVIDERS

TOOL = ToolSpec("add", "Add.", '{"type": "object", "properties": {"a": {"type": "integer"}}}')
ROUNDS = 9


def serve(provider, urls):
    server = PROVIDERS[provider][1]()
    server.script = lambda _: [("add", {"a": 1})]
    urls.put(server.url)
    server.serve_forever()


async def take_round(model, conversation):
    began = time.process_time()
    reply = await model.reply(conversation, lambda _: None)
    spent = time.process_time() - began
    conversation.messages += [reply, (Answer(reply.calls[0], "The sum is 2.", False),)]
    return spent * 1000


async def median_round(model, past, rounds):
    conversation = Conversation("Be brief.", (TOOL,), [Notice("Count."), *past * rounds])
    await take_round(model, conversation)
    return statistics.median([await take_round(model, conversation) for _ in range(ROUNDS)])


async def measure(provider, url):
    model = PydanticAIModel(PROVIDERS[provider][2](url))
    first = Conversation("Be brief.", (TOOL,), [Notice("Count.")])
    await take_round(model, first)
    past = first.messages[1:]
    whole = [await median_round(model, past, rounds) for rounds in (10, 1000)]

    async def stub(*_):
        return past[0]

    model._ask = stub
    ours = [await median_round(model, past, rounds) for rounds in (10, 1000)]
    await model.close()
    return whole, ours


def main():
    targets = Targets()
    for provider in ("gemini", "bedrock", "mistral"):
        urls = multiprocessing.Queue()
        server = multiprocessing.Process(target=serve, args=(provider, urls), daemon=True)
        server.start()
        try:
            whole, ours = asyncio.run(measure(provider, urls.get()))
        finally:
            server.terminate()
        print(
            f"{provider}: {whole[0]:.1f} ms after 10 rounds, {whole[1]:.0f} ms after 1,000. "
            f"Olane's part: {ours[0]:.3f} and {ours[1]:.3f} ms."
        )
        targets.at_most(f"{provider}, Olane's percentage after 1,000", 100 * ours[1] / whole[1], 1)
    targets.finish()


if __name__ == "__main__":
    main()
