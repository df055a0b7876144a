"""Can the simulator fail? `python -m simulation.check` puts each old fault back, and sees."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

import olane
from simulation.faults import FAULTS

_SECONDS = 300
PACKAGE = Path(olane.__file__).parent


def put_back(fault, folder):
    """Make a copy of the package that has the fault."""
    copy = shutil.copytree(PACKAGE, folder / "olane")
    for edit in FAULTS[fault]:
        source = (copy / edit.file).read_text(encoding="utf-8")
        if source.count(edit.right) != 1:
            raise LookupError(f"{edit.file} has changed. Bring {fault!r} up to date.")
        (copy / edit.file).write_text(source.replace(edit.right, edit.wrong), encoding="utf-8")


def simulate(folder, *arguments, timeout=None):
    """Run the simulator's command on the package in a folder."""
    return subprocess.run(
        [sys.executable, "-m", "simulation", *arguments],
        cwd=folder,  # which `-m` puts first on the path
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def find(fault, seed):
    """What the simulator says of a fault. None if it finds nothing in time."""
    with tempfile.TemporaryDirectory() as folder:
        put_back(fault, Path(folder))
        arguments = ("--seed", str(seed), "--lanes", str(10**9), "--no-shrink")
        try:
            lines = simulate(folder, *arguments, timeout=_SECONDS).stdout.splitlines()
        except subprocess.TimeoutExpired:
            return None
    if not lines or not lines[-1].startswith("Replay it with"):
        raise click.ClickException(f"The simulator itself broke on {fault!r}.")
    # A failure that today's code has too would prove nothing.
    if simulate(PACKAGE.parent, *lines[-1].split()[3:], "--no-shrink").returncode:
        raise click.ClickException(f"It fails without the fault too. {lines[-1]}")
    return next(line for line in reversed(lines) if line.startswith("failed after"))


@click.command()
@click.option("--seed", default=0)
@click.argument("words", nargs=-1)
def main(seed, words):
    """Put back each fault, or those with one of WORDS in their names."""
    chosen = [fault for fault in FAULTS if not words or any(word in fault for word in words)]
    found = 0
    for fault in chosen:
        started = time.monotonic()
        report = find(fault, seed)
        found += report is not None
        click.echo(
            f"{time.monotonic() - started:4.0f} s  {fault}\n        {report or 'MISSED':.200}"
        )
    click.echo(f"found {found} of {len(chosen)}")
    sys.exit(found < len(chosen))


if __name__ == "__main__":
    main()
