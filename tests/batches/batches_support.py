import asyncio
from contextlib import asynccontextmanager

from billing_server import text, turns_taken, use
from olane import Host, LaneNode, tool
from olane.plugins.models.anthropic_batch import AnthropicBatchModel, _sending


def intent_of(request):
    return request["messages"][0]["content"][-1]["text"]


def three_turns(request):
    order = intent_of(request)
    turns = [use("look_up", order=order), use("refund", order=order), text(f"Refunded {order}.")]
    return [turns[turns_taken(request)]]


def answer_at_once(request):
    return [text(f"Done: {intent_of(request)}")]


def quick_model(**settings):
    return AnthropicBatchModel(**{"gather_seconds": 0.1, "poll_seconds": 0.05, **settings})


def model_with_batches_of(size, monkeypatch):
    """So that no test depends on how soon one lane follows another."""
    monkeypatch.setattr(_sending, "MOST_REQUESTS", size)
    return quick_model(gather_seconds=60)


@tool(read_only=True)
def look_up(order: str) -> str:
    """Find an order."""
    return f"{order} is broken."


@asynccontextmanager
async def office(store, *, refunds=None, tools=(), host_options=None, **defaults):
    """Yields a host and its node, whose model is a batch model."""

    def refund(order: str) -> str:
        """Refund an order."""
        (refunds if refunds is not None else []).append(order)
        return "Refunded."

    defaults.setdefault("model", quick_model())
    async with Host(store=store, **host_options or {}) as host:
        node = LaneNode("o://office", tools=[look_up, refund, *tools], **defaults)
        yield host, await host.start(node)


async def ended(lane):
    async with asyncio.timeout(60):
        async for _ in lane.events(lane.position, through_waits=True):
            pass
    return lane


async def finished(host, lane):
    """A lane of an earlier host, once this one has taken it to its end."""
    return await ended(await host.lanes.load(lane.id))


async def eventually(check):
    async with asyncio.timeout(60):
        while not await check():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


def once(action, failure):
    """For a server's `before` or `after`."""
    left = [failure]

    def hook(name):
        if name == action and left:
            raise left.pop()

    return hook


def billed_tokens(server):
    return sum(charge.tokens.total() for charge in server.charges)
