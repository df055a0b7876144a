"""The simulator, through its command."""

import re

import pytest

from simulation.check import PACKAGE, put_back, simulate
from simulation.faults import FAULTS

QUICKLY_FOUND = "previous= crosses scopes"


def test_a_seeded_minute_breaks_no_promise():
    done = simulate(PACKAGE.parent, "--seed", "0", "--lanes", "6000", "--no-shrink")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr
    counts = {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", done.stdout)}
    assert counts["lanes"] >= 6000
    assert min(counts.values()) > 0, "some kind of thing never happened"


def test_a_failure_shrinks_to_a_short_case_and_its_seed_replays_it(tmp_path, monkeypatch):
    put_back(QUICKLY_FOUND, tmp_path)
    shrunk = simulate(tmp_path, "--seed", "3")
    assert shrunk.returncode == 1
    case = next(line for line in shrunk.stdout.splitlines() if line.startswith("Scenario("))
    assert (case.count("Request("), case.count("Snoop("), "Use(" in case) == (1, 1, False)

    replay = shrunk.stdout.splitlines()[-1].removeprefix("Replay it with ").split()
    stories = []
    for order_of_sets in ("1", "2"):
        monkeypatch.setenv("PYTHONHASHSEED", order_of_sets)
        stories.append(simulate(tmp_path, *replay, "--no-shrink").stdout)
    assert re.search("as (previous|fork), and got", stories[0])
    assert stories[0] == stories[1]


@pytest.mark.parametrize("fault", FAULTS)
def test_each_old_fault_can_still_be_put_back(fault):
    for edit in FAULTS[fault]:
        source = (PACKAGE / edit.file).read_text(encoding="utf-8")
        assert source.count(edit.right) == 1
        compile(source.replace(edit.right, edit.wrong), edit.file, "exec")
