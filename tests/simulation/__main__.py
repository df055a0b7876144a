"""`python -m simulation --seed S --lanes N`, with `tests` on the path."""

import os
import sys
import time

import click

from simulation.search import Search, next_seed

_COUNTS = ("scenarios", "lanes", "completed", "failed", "cancelled", "erased")
_COUNTS += ("workflows", "turns", "forks", "handoffs")
_COUNTS += ("effects", "waits", "blocked", "cancels", "troubles")


@click.command()
@click.option("--seed", default=0, help="That of the first scenario. Each gives the next.")
@click.option("--lanes", default=10_000, help="Stop once this many have run.")
@click.option("--shrink/--no-shrink", default=True, help="Look for a shorter case of a failure.")
def main(seed, lanes, shrink):
    """Run simulated applications until one breaks a promise."""
    os.environ["OLANE_HOME"] = os.devnull  # or the policy of whoever runs it would apply
    search = Search()
    started = reported = time.monotonic()
    while search.counts["lanes"] < lanes:
        if not search.passes(seed):
            _report(search, seed, shrink)
            sys.exit(1)
        seed = next_seed(seed)
        if time.monotonic() - reported > 30:
            reported = time.monotonic()
            click.echo(f"{search.counts['lanes']:,} lanes so far. Next seed: {seed}", err=True)
    counts = " ".join(f"{name}={search.counts[name]}" for name in _COUNTS)
    click.echo(f"passed: {counts} seconds={time.monotonic() - started:.0f}")


def _report(search, seed, shrink):
    summary = (
        f"failed after {search.counts['lanes']} lanes: {search.failure.scheduler.violation}\n"
        f"Replay it with --seed {seed} --lanes 1"
    )
    if shrink:
        click.echo(f"{summary}\nShrinking it, for up to five minutes.")
        search.shrink()
    failure = search.failure
    click.echo("\n".join(failure.story.lines()))
    click.echo(f"\n{failure.scenario!r}\n{failure.scheduler.violation}\n\n{summary}")


main()
