"""Checks each real service for which the user has set variables: `nox -s real_services`.

OLANE_CHECK_<LABEL> is a model's name. OLANE_CHECK_<LABEL>__<VARIABLE> reaches that model's
processes as <VARIABLE>. They get no other key, and no home folder in which to find one.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from olane.testing._models_suite import _red_square

PREFIX = "OLANE_CHECK_"
USUAL_LABELS = ("ANTHROPIC", "BEDROCK", "VERTEX", "FOUNDRY", "BATCH", "OPENAI", "AZURE")
USUAL_LABELS += ("PYDANTIC_AI",)
BATCH_SECONDS = 24 * 3600
INTENT = (
    "Call order_paint once, with the colour of the attached image as one lower-case word. "
    "Then tell me the order number."
)
FOLLOW_UP = "What was the order number? Call no tool."
ORDER_NUMBER = "7351"
TOOLS = f'''
from olane import tool


@tool(requires_approval=True)
def order_paint(colour: str) -> str:
    """Order a tin of paint."""
    with open("orders.txt", "a") as orders:
        print(colour, file=orders)
    return "The order number is {ORDER_NUMBER}."
'''


class CheckFailed(Exception):
    pass


def require(condition, problem):
    if not condition:
        raise CheckFailed(problem)


class Terminal:
    """Each command is a new process, so each is a restart."""

    def __init__(self, folder, variables):
        self._folder = folder
        self._environment = {
            **{name: os.environ[name] for name in ("PATH", "SYSTEMROOT") if name in os.environ},
            **dict.fromkeys(("HOME", "USERPROFILE", "APPDATA", "OLANE_HOME"), str(folder)),
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_GCE_CHECK": "true",
            **variables,
        }

    def olane(self, *arguments):
        command = [sys.executable, "-m", "olane.plugins.cli", *arguments, "--json"]
        done = subprocess.run(
            command,
            cwd=self._folder,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        said = f"{done.stdout[-1000:]} {done.stderr[-1000:]}"
        require(done.returncode in (0, 3), f"olane {arguments[0]} failed: {said}")
        return json.loads(done.stdout)

    def lane(self, *arguments):
        """Runs the command, and sits through the waits for a batch."""
        lane = self.olane(*arguments, "--tools", "paint.py")
        deadline = time.monotonic() + BATCH_SECONDS
        pause = 0.1
        while [wait["kind"] for wait in lane["waiting_on"]] == ["reply"]:
            require(time.monotonic() < deadline, "Its batch did not end.")
            time.sleep(pause)
            pause = min(pause * 2, 30)
            lane = self.olane("resume", lane["id"], "--tools", "paint.py")
        return lane


def check(model, variables, folder):
    """A tool, a file, an approval, a restart and a follow-up."""
    (folder / "paint.py").write_text(TOOLS)
    (folder / "sample.png").write_bytes(_red_square().data)
    orders = folder / "orders.txt"
    terminal = Terminal(folder, variables)

    lane = terminal.lane("run", INTENT, "--model", model, "--file", "sample.png")
    kinds = [wait["kind"] for wait in lane["waiting_on"]]
    require(kinds == ["approval"], f"It did not wait for an approval: {lane['waiting_on']}")
    require(not orders.exists(), "The tool ran before it was approved.")

    terminal.olane("approve", lane["id"], "--by", "check")
    lane = terminal.lane("resume", lane["id"])
    require(ORDER_NUMBER in str(lane["result"]), f"It missed the tool's result: {lane['result']}")

    lane = terminal.lane("run", FOLLOW_UP, "--previous", lane["id"])
    require(ORDER_NUMBER in str(lane["result"]), f"The follow-up forgot it: {lane['result']}")
    ordered = orders.read_text().lower().split()
    require(ordered == ["red"], f"It was to order red once, and ordered {ordered}.")


def main(environment):
    ours = {
        name.removeprefix(PREFIX): value
        for name, value in environment.items()
        if name.startswith(PREFIX) and value
    }
    has_failed = False
    for label in dict.fromkeys([*USUAL_LABELS, *(name.partition("__")[0] for name in ours)]):
        if label not in ours:
            print(f"{label}: skipped, since {PREFIX}{label} is not set")
            continue
        variables = {
            name.removeprefix(f"{label}__"): value
            for name, value in ours.items()
            if name.startswith(f"{label}__")
        }
        try:
            with tempfile.TemporaryDirectory() as folder:
                check(ours[label], variables, Path(folder))
        except CheckFailed as failure:
            has_failed = True
            print(f"{label}: FAILED. {failure}", flush=True)
        else:
            print(f"{label}: passed", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main(os.environ))
