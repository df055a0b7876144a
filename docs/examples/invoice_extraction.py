"""Read an invoice from a PDF or a photo, into a typed result whose sums are checked.

python invoice_extraction.py invoice.pdf    # needs ANTHROPIC_API_KEY
"""

import asyncio
import datetime
import sys
from dataclasses import dataclass

from olane import File, Host, LaneNode


@dataclass
class Line:
    description: str
    cents: int


@dataclass
class Invoice:
    number: str
    date: datetime.date
    lines: list[Line]
    total_cents: int

    def __post_init__(self) -> None:
        # The model gets this error, and reads the invoice again.
        added = sum(line.cents for line in self.lines)
        if added != self.total_cents:
            raise ValueError(f"The lines add up to {added}, and the total is {self.total_cents}.")


class Clerk(LaneNode):
    instructions = "You copy invoices exactly. Tax and shipping are lines too."
    output = Invoice


async def main(path: str) -> None:
    async with Host(model="anthropic") as host:
        clerk = await host.start(Clerk("o://clerk"))
        scan = File(path)
        # With the file's CID in the id, an invoice that comes twice is read once.
        lane = await clerk.submit("Read this invoice.", files=[scan], id=f"invoice-{scan.cid}")
        async for event in lane:
            if event.type == "delta" and event.data.output:
                print(f"So far: {event.data.output}", file=sys.stderr)
        print(lane.error or lane.result)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
