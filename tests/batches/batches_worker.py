"""A host for a test to kill: `batches_worker.py FOLDER LANES SECONDS [first]`.

Each refund is one line in a file, which no kill can take back. SECONDS is the time for an upload.
"""

import asyncio
import os
import sys
from pathlib import Path

from batches_support import look_up

from olane import Host, LaneNode
from olane.plugins.models.anthropic_batch import AnthropicBatchModel, _sending

FOLDER = Path(sys.argv[1])
LANES = int(sys.argv[2])
_sending.UPLOAD_SECONDS = float(sys.argv[3])
_sending.MARGIN_SECONDS = float(sys.argv[3]) / 2


def refund(order: str) -> str:
    """Refund an order. It is not safe to repeat."""
    descriptor = os.open(FOLDER / "refunds", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, f"{order}\n".encode())
    os.close(descriptor)
    return "Refunded."


async def settle_unknown_outcomes(host):
    """As a person would, from the bank's statement."""
    for info in await host.lanes.list(status="waiting", limit=None):
        if info.due is None and not info.signalled:
            lane = await host.lanes.load(info.id)
            for wait in [each for each in lane.waiting_on if each.kind == "outcome"]:
                if lane.intent in (FOLDER / "refunds").read_text().split():
                    await lane.resolve(wait.id, result="Refunded.")
                else:
                    await lane.resolve(wait.id, retry=True)


async def main():
    model = AnthropicBatchModel(gather_seconds=0.2, poll_seconds=0.2)
    async with Host(store=f"sqlite:///{FOLDER / 'lanes.db'}") as host:
        node = await host.start(LaneNode("o://office", tools=[look_up, refund], model=model))
        while True:
            lanes = await host.lanes.list(limit=None)
            if all(info.status.ended for info in lanes) and len(lanes) == LANES:
                return
            if len(sys.argv) > 4:  # one host's job
                await settle_unknown_outcomes(host)
                for order in sorted({f"A{n}" for n in range(LANES)} - {x.id for x in lanes}):
                    await host.lanes.submit(order, node, id=order)
            await asyncio.sleep(0.5)


asyncio.run(main())
