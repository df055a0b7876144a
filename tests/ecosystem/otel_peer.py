"""A second process with a global provider, which writes its spans to a file, one a line."""

import asyncio
import sys
from pathlib import Path

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from olane import Call, Host, LaneNode, tool
from olane.testing import ScriptedModel


@tool(read_only=True)
def weigh(item: str) -> int:
    with trace.get_tracer("application").start_as_current_span("scales"):
        return len(item)


@tool(idempotent=True)
async def investigate(call: Call) -> str:
    await call.use("o://shop", "note")
    return (await call.spawn("Weigh it.", "o://depot")).result


async def main():
    model = ScriptedModel([[("weigh", {"item": "lid"})], "It weighs 3."])
    async with Host(transport="ipc", model=model) as host:
        await host.start(LaneNode("o://depot", tools=[weigh, investigate]))
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    with Path(sys.argv[1]).open("w") as out:
        exporter = ConsoleSpanExporter(out=out, formatter=lambda span: span.to_json(None) + "\n")
        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        asyncio.run(main())
