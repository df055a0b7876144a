"""Real hosts, killed at random. `python tests/durability/random_kills --help` has the options."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("random_kills")


@pytest.fixture
def random_kills(store_url, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def random_kills(*options):
        command = [sys.executable, PROGRAM, "--store", store_url, *map(str, options)]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        print(done.stdout)
        closing_line = done.stdout.splitlines()[-1].replace(",", "")
        counts = re.findall(r"(\d+) ([a-z -]*?[a-z])(?= \d| \(|[:;)]|$)", closing_line)
        return done.returncode, done.stdout, {what: int(number) for number, what in counts}

    return random_kills


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "kills",
    [pytest.param(100, marks=pytest.mark.outside), pytest.param(5000, marks=pytest.mark.soak)],
)
def test_random_kills_repeat_no_effect_and_lose_nothing(random_kills, kills):
    status, _, counts = random_kills("--kills", kills)
    assert (status, counts["kills"]) == (0, kills)
    assert counts["in the midst of work"] > kills * 2 / 3
    for what in ("in a tool", "had worked", "had not run", "sub-lanes", "follow-ups", "answers"):
        assert counts[what] > 0


@pytest.mark.outside
def test_random_kills_find_an_effect_that_is_not_written_first(random_kills):
    status, _, counts = random_kills("--kills", 60, "--fault", "act-first")
    assert (status, counts["repeated"] > 0) == (1, True)


@pytest.mark.outside
def test_random_kills_find_an_answer_that_is_acknowledged_first(random_kills):
    status, output, _ = random_kills("--kills", 60, "--fault", "acknowledge-first")
    assert (status, "An acknowledged answer was lost" in output) == (1, True)
