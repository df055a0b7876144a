"""Kill real hosts at random, and check that no effect is repeated and nothing is lost.

    python tests/durability/random_kills --store sqlite --kills 5000 --seed 1
    python tests/durability/random_kills --store postgres --kills 5000 --seed 1

The seed fixes the lanes' plans and the victims' lifetimes. The system decides the exact moments.
`postgres` starts a server of its own, from `initdb` and `postgres` on PATH.
"""

import argparse
import asyncio
import os
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from judge import Judge
from killer import Killer
from ledger import Ledger
from plans import Plans
from victim import Activity, Victim

from olane import Host
from olane.kit import Runner


def act_before_the_write(_store_class):
    commit = Runner.commit
    Runner.commit = lambda self, sync=False: asyncio.sleep(0) if sync else commit(self)


def acknowledge_before_the_write(store_class):
    signal = store_class.signal

    async def signal_later(store, lane, answer):
        loop = asyncio.get_running_loop()
        loop.call_later(0.05, lambda: loop.create_task(signal(store, lane, answer)))
        return answer

    store_class.signal = signal_later


FAULTS = {"act-first": act_before_the_write, "acknowledge-first": acknowledge_before_the_write}


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--store", default="sqlite", help="sqlite, postgres or an empty one's URL")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--victims", type=int, default=6, help="how many live at once")
    parser.add_argument("--fault", choices=FAULTS, help="break Olane, to see that this notices")
    return parser.parse_args()


def store_url(given, folder, stack):
    if given == "sqlite":
        return f"sqlite:///{folder}/lanes.db"
    if given == "postgres":
        from olane_store_postgres.testing import PostgresServer

        return stack.enter_context(PostgresServer()).new_database()
    return given


async def warm_up(store, folder):
    """Do here, once, the imports and the compiling that each victim would otherwise repeat."""
    folder.mkdir()
    jobs = (f"job-{number}" for number in range(12))
    victim = Victim("memory:", Ledger(folder), Plans("warm-up"))
    await victim.work(lambda _: next(jobs, None), Activity(), 0)
    async with Host(store=store, adopt=False) as host:
        if await host.lanes.list(limit=1):
            sys.exit("The store has lanes already. Give an empty one.")
        return type(host.store)


def closing_line(counts, faults):
    return (
        "{kills:,} kills ({in work:,} in the midst of work: {in a tool:,} in a tool, "
        "{in a write:,} in a write, {in a model call:,} in a model call); "
        "{lanes:,} lanes ({sub-lanes:,} sub-lanes, {follow-ups:,} follow-ups), "
        "{effects:,} effects, {idempotent reruns:,} idempotent reruns, {answered:,} answers; "
        "unknown outcomes: {had worked:,} had worked, {had not run:,} had not run; "
    ).format_map(counts) + ", ".join(
        f"{len(faults[kind])} {kind}" for kind in ("repeated", "lost", "unapproved", "other")
    )


def main():
    options = parse_arguments()
    folder = Path(tempfile.mkdtemp(prefix="olane-kills-"))
    os.environ["OLANE_HOME"] = str(folder / "home")
    ledger = Ledger(folder)
    plans = Plans(options.seed)
    judge = Judge(ledger, plans)
    started = time.monotonic()
    with ExitStack() as stack:
        store = store_url(options.store, folder, stack)
        store_class = asyncio.run(warm_up(store, folder / "warm-up"))
        if options.fault:
            FAULTS[options.fault](store_class)
        killer = Killer(store, ledger, plans, seed=options.seed, victims=options.victims)
        killer.run(options.kills)
        killer.finish()
        asyncio.run(judge.examine(store))
        cpu = sum(os.times()[:4])  # a server's time is added only when it has ended
    for kind, faults in judge.faults.items():
        for fault in faults[:10]:
            print(f"{kind}: {fault}")
    if has_failed := any(judge.faults.values()):
        print(f"The ledger is in {folder}.")
    else:
        shutil.rmtree(folder)
    print(
        f"{time.monotonic() - started:.0f} s, with {cpu:.0f} s of CPU in Olane's processes and "
        f"{sum(os.times()[:4]) - cpu:.0f} s in the server's."
    )
    print(closing_line(killer.counts + judge.counts, judge.faults))
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
