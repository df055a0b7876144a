"""On the default store a program takes up only its own lanes. `resume` can take any."""

import sys

import pytest
from rules_support import REFUND, Shop, Watched, command, delegating, process, running, say_yes

from olane import OlaneError
from olane.plugins.schedules import schedule, schedules

PROGRAM = '''
import asyncio, sys
from datetime import timedelta
from pathlib import Path

from olane import Host, LaneNode, hookimpl, tool
from olane.plugins.schedules import schedule
from rules_support import Watched, until_ended

NAME = Path(__file__).stem
DAILY = timedelta(days=1)

def note(what):
    with Path(__file__).with_name("effects").open("a") as effects:
        print(NAME, what, file=effects)

@tool(requires_approval=True)
async def send() -> None:
    note("sends")

@tool(read_only=True)
async def read() -> None:
    note("reads")

model = Watched(send=[[("send", {})]], read=[[("read", {})]])

@hookimpl
def olane_models():
    return {"watched": lambda _: model}

async def idle(host):
    """Until the host has found work of its own, which is younger than any that it may not take."""
    await host.lanes.enqueue("nothing", "o://agent", id=NAME)
    await schedule(host, f"z-{NAME}", "nothing", "o://agent", every=DAILY)
    await until_ended(host, NAME)
    await until_ended(host, f"z-{NAME}:1")
    await asyncio.gather(*(lane.wait() for lane in host.lanes.active_lanes))

async def main(job):
    async with Host(model=model, adopt=job == "idle") as host:
        agent = await host.start(LaneNode("o://agent", tools=[send, read]))
        match job:
            case "approval":
                await agent.run("send", id="job")
            case "queue":
                await host.lanes.enqueue("read", agent)
            case "schedule":
                await schedule(host, "daily", "read", "o://agent", every=DAILY)
            case "rerun":
                await agent.run("read", rerun_on_start=True)
            case "resume":
                await host.lanes.resume("job")
            case "idle":
                await idle(host)

if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
'''


class Programs:
    """Two scripts, each with an `o://agent` and tools of the same names."""

    def __init__(self, folder):
        self._folder = folder
        self._effects = folder / "effects"
        self._effects.touch()
        for name in ("payroll", "newsletter"):
            self.path(name).write_text(PROGRAM)

    def path(self, name):
        return self._folder / f"{name}.py"

    def run(self, name, job):
        """The effects that this run had."""
        self._effects.write_text("")
        done = process(sys.executable, self.path(name), job)
        assert done.returncode == 0, done.stderr
        return self.effects

    @property
    def effects(self):
        return self._effects.read_text().splitlines()


@pytest.fixture
def programs(tmp_path):
    return Programs(tmp_path)


@pytest.fixture
async def approved(programs):
    programs.run("payroll", "approval")
    await say_yes("job")


@pytest.mark.usefixtures("approved")
async def test_an_approved_call_is_left_for_the_program_that_asked(programs):
    assert programs.run("newsletter", "idle") == []
    async with running() as host:
        assert str(programs.path("payroll").resolve()) in (await host.lanes.info("job")).blocked
    assert programs.run("payroll", "idle") == ["payroll sends"]


@pytest.mark.parametrize("job", ["queue", "schedule", "rerun"])
def test_work_that_nobody_attends_is_left_for_its_own_program(programs, job):
    programs.run("payroll", job)
    assert programs.run("newsletter", "idle") == []
    assert programs.run("payroll", "idle") == ["payroll reads"]


@pytest.mark.usefixtures("approved")
def test_resume_takes_the_lane_of_any_program(programs):
    assert programs.run("newsletter", "resume") == ["newsletter sends"]


@pytest.mark.usefixtures("approved")
def test_the_command_resumes_the_lane_of_any_program(programs):
    tools = programs.path("newsletter")
    assert command("resume", "job", "--tools", tools).stdout == "watched\n"
    assert programs.effects == ["newsletter sends"]


def test_programs_that_name_a_store_share_its_lanes(programs, tmp_path, monkeypatch):
    monkeypatch.setenv("OLANE_STORE", f"sqlite:///{tmp_path / 'team.db'}")
    programs.run("payroll", "queue")
    assert programs.run("newsletter", "idle") == ["newsletter reads"]


async def test_resuming_another_programs_lane_takes_its_sub_lanes_too():
    def shop_of(program):
        node = shop.node(model=Watched(job=[delegating("part")], part=[REFUND]))
        node.olane_program = program
        return node

    shop = Shop()
    async with running(shop_of("start.py")) as host:
        await host.lanes.run("job", "o://shop", id="job")
    await say_yes("job")
    async with running(shop_of("operator.py")) as host:
        assert (await host.lanes.resume("job")).status == "completed"
    assert shop.done == ["refund 5"]


def test_a_program_does_not_replace_anothers_schedule_of_the_same_name(programs):
    programs.run("payroll", "schedule")
    programs.run("payroll", "schedule")
    newsletter = programs.path("newsletter")
    newsletter.write_text(f"import sys; sys.tracebacklimit = 0\n{PROGRAM}")
    done = process(sys.executable, newsletter, "schedule")
    assert "is taken by a schedule of the program" in done.stderr


async def test_on_the_default_store_a_schedule_needs_its_node_and_so_has_a_program():
    async with running() as host:
        with pytest.raises(OlaneError, match="Start o://agent before you schedule for it"):
            await schedule(host, "daily", "read", "o://agent", cron="@daily")
        assert not await schedules(host)


async def test_a_schedule_that_the_command_replaces_keeps_its_program(programs):
    programs.run("payroll", "schedule")
    command("schedules", "add", "daily", "Other.", "--node", "o://agent", "--every", "1h")
    async with running() as host:
        (made,) = await schedules(host)
    assert (made.intent, made.program) == ("Other.", str(programs.path("payroll").resolve()))


SETTINGS = """
import sys
import olane
from olane.plugins.capabilities.configure import Configurable, Setting
from olane.testing import ScriptedModel

class Reports(Configurable):
    settings = {"region": Setting("The region.")}

supply = ("configure", {"address": "o://reports", "values": {"region": "north"}})
lane = olane.run("Go.", tools=[Reports("o://reports")], model=ScriptedModel([[supply], "Done."]))
print("configure" in lane.state.tools)
"""


def test_a_program_is_not_given_the_settings_of_anothers_node(tmp_path):
    for name in ("payroll.py", "newsletter.py"):
        (tmp_path / name).write_text(SETTINGS)
    runs = ("payroll.py", "payroll.py", "newsletter.py")
    was_asked = [process(sys.executable, tmp_path / name).stdout.strip() for name in runs]
    assert was_asked == ["True", "False", "True"]
