"""The work whose bill is compared: the same instructions, tools and messages for all."""

import asyncio
import json
import sys

MODEL = "claude-sonnet-5-6"
KEY = "sk-ant-test-0123456789abcdef"
_GOODS = ["kettles", "lamps", "chairs", "rugs", "clocks", "vases", "shelves", "mirrors", "pans"]
_FAULTS = {"arrive broken": 60, "arrive late": 14, "differ from their picture": 30}
INSTRUCTIONS = "You work for a shop that sells household goods. These are its rules.\n" + "\n".join(
    f"If {goods} {fault}, the customer may ask for a refund within {days} days of the delivery. "
    "Look the order up first, check the date and the amount that was paid, refund no more than "
    "that, and tell the customer when the money will be back."
    for goods in _GOODS
    for fault, days in _FAULTS.items()
)
CHAT = [
    f"Could you have a look at order A{turn} for me? The parcel came yesterday, and I am not sure "
    "that everything in it is as it should be."
    if turn % 2
    else f"Thank you. I have a question, number {turn}: how long do I have to send something back, "
    "and who pays for the postage if I do?"
    for turn in range(1, 51)
]
ANSWER = (
    "Thank you for your patience. I have checked this against the shop's rules, and here is where "
    "things stand. The delivery is recent, so you are well within the time for a refund. You need "
    "not send anything back before we have confirmed it, and we pay the postage if you do. Money "
    "goes back to the card that you paid with, and takes three to five working days to arrive."
)


def ticket(number):
    return (
        f"Ticket {number}. The customer writes: my order A{number} came on Tuesday, and the lamp "
        "in it was broken at the foot. I would like my money back, and not another lamp."
    )


async def look_up(order: str) -> str:
    """Find an order, with its goods, its dates and what was paid."""
    goods = "; ".join(f"one of our {each}, 24.90 euros, in stock" for each in _GOODS)
    return f"Order {order} was paid by card on 3 March and delivered on 9 March. It has: {goods}."


async def refund(order: str, cents: int) -> str:
    """Pay money back to the card that an order was paid with."""
    return f"Refunded {cents} cents of order {order}."


def main(chat, back_office):
    """Runs the job that the command line names. Each function returns all its answers."""
    job = json.loads(sys.argv[1])
    if job["tickets"]:
        tickets = [ticket(number) for number in range(job["tickets"])]
        answers = asyncio.run(back_office(job["url"], job["settings"], tickets))
    else:
        answers = asyncio.run(chat(job["url"], job["settings"]))
    print(json.dumps({"right": answers.count(ANSWER)}))


async def some_at_a_time(work, things):
    places = asyncio.Semaphore(20)

    async def in_its_place(thing):
        async with places:
            return await work(thing)

    return await asyncio.gather(*map(in_its_place, things))
