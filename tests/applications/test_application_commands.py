"""Workflows, threads, files, forks and handoffs through the `olane` command, as real processes."""

import json
import re
import shlex
import time

import pytest
from applications_support import PNG

from olane import Host, LaneNode
from olane.testing import ScriptedModel
from terminal import Terminal, olane

WAITING = 3
WORKFLOWS = """
import pathlib
from olane import Call, OlaneError, tool, workflow

HERE = pathlib.Path(__file__).parent

def note(word):
    with (HERE / "effects").open("a") as file:
        print(word, file=file)

@tool
async def reserve(order: str) -> int:
    note("reserve")
    return 500

@tool(requires_approval=True)
async def refund(cents: int) -> str:
    note(cents)
    return f"refunded {cents}"

@tool
async def mail() -> str:
    if (HERE / "down").exists():
        raise OlaneError("The mail is down.")
    return "mailed"

@workflow
async def refund_order(order: str, call: Call) -> str:
    cents = await call.tool(reserve, order=order)
    return await call.tool(refund, cents=cents)

@workflow
async def notify(call: Call) -> str:
    await call.now()
    await call.tool(reserve, order="A17")
    return await call.tool(mail)

@workflow
async def sizes(call: Call) -> dict:
    return {file.name: len(file.data) for file in await call.files()}
"""
AGENTS = """
import pathlib
from olane import LaneNode, UnknownOutcomeError, hookimpl, tool
from olane.records import Notice, Reply, Usage
from olane.testing import FunctionModel

SCRIPTS = {
    "loop": [[("pay", {"cents": number})] for number in range(3)],
    "refund": [[("refund", {})]],
    "stall": [[("stall", {})]],
    "money": [[("handoff", {"to": "o://billing"})]],
}

def parrot(name):
    def turn(conversation):
        asked = [each for each in conversation.messages if isinstance(each, Notice)]
        since = conversation.messages[conversation.messages.index(asked[-1]):]
        script = SCRIPTS.get(asked[-1].text, []) if name != "billing" else []
        played = sum(isinstance(each, Reply) for each in since)
        if played < len(script):
            return script[played]
        texts = " + ".join(each.text for each in asked)
        rude = " (rudely)" if "Be rude." in conversation.system else ""
        return Reply(f"{name}{rude}: {texts}", usage=Usage(7, 3))
    return FunctionModel(turn, name=name)

@hookimpl
def olane_models():
    return {"other": lambda _: parrot("other")}

def pay(cents: int) -> str:
    with (pathlib.Path(__file__).parent / "effects").open("a") as file:
        print(cents, file=file)
    return "paid"

def stall() -> None:
    raise UnknownOutcomeError("The bank hung up.")

desk = LaneNode(
    "o://desk",
    tools=[pay, stall, tool(lambda: "refunded", name="refund", requires_approval=True)],
    model=parrot("desk"),
    reach=["o://billing/intent"],
    offer=["handoff"],
)
billing = LaneNode("o://billing", model=parrot("billing"))
"""
TYPED = """
from olane import LaneNode
from olane.testing import ScriptedModel

model = ScriptedModel([[("final_answer", {"items": "two teapots", "cents": 5})]])
desk = LaneNode("o://desk", model=model, output={"type": "object"})
"""
FLOWS = ("--tools", "flows.py")
DESK = ("--tools", "agents.py", "--node", "o://desk")
REFUND = ("run", "--workflow", "refund_order", "--params", '{"order": "A17"}', *FLOWS)


@pytest.fixture(autouse=True)
def effects(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flows.py").write_text(WORKFLOWS)
    (tmp_path / "agents.py").write_text(AGENTS)
    (tmp_path / "effects").touch()
    return lambda: (tmp_path / "effects").read_text().split()


def data(*words, status=0):
    return json.loads(olane(*words, "--json", status=status).stdout)


def advice(done, command):
    """The words of the command that another one has printed."""
    return shlex.split(re.search(rf"olane ({command} .*)", done.stderr)[1])


def test_a_workflow_needs_no_model_and_goes_on_by_the_printed_commands(effects):
    waiting = olane(*REFUND, status=WAITING)
    approve = advice(waiting, "approve")
    shown = olane("show", approve[1]).stdout
    assert re.search(r"Workflow +refund_order\nParams +{\"order\":\"A17\"}", shown)
    assert '1  reserve {"order":"A17"} -> 500\n  2  refund {"cents":500} -> no result yet' in shown
    olane(*approve, "--arguments", '{"cents": 300}')
    assert olane(*advice(waiting, "resume")).stdout == "refunded 300\n"
    assert effects() == ["reserve", "300"]


@pytest.mark.parametrize(("answer", "status"), [("yes", 0), ("no", 1)])
def test_a_workflow_asks_at_the_terminal_and_shows_only_calls_that_ran(answer, status):
    with Terminal(*REFUND) as terminal:
        terminal.expect('> reserve {"order":"A17"}\n  500\n')
        terminal.expect("Approve?")
        terminal.type(f"{answer}\n")
        assert terminal.status() == status
    assert ("> refund" in terminal.text) == (answer == "yes")
    assert "> refund_order" not in terminal.text


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "either an INTENT or --workflow"),
        (["Go.", "--params", "{}"], 2, "--params goes with"),
        (["--workflow", "notfy"], 1, "Did you mean"),
        (["--workflow", "mail"], 1, "That is a tool"),
        (["--workflow", "refund_order", "--params", "[]"], 1, "must be a JSON object"),
        (["--workflow", "refund_order", "--params", '{"order": 1}'], 1, "'order' must be"),
        (["--workflow", "notify", "--thread", "t"], 1, "cannot be a turn"),
        (["--workflow", "sizes", "--file", "gone.pdf"], 1, "'gone.pdf' cannot be read"),
    ],
)
def test_a_bad_start_names_its_cause(words, status, message):
    assert message in olane("run", *words, *FLOWS, status=status).stderr


def test_a_workflow_is_found_on_its_node(tmp_path):
    nodes = "\nfrom olane import LaneNode\n" + "".join(
        f"{name} = LaneNode('o://{name}', tools=[reserve, refund, mail, {tools}])\n"
        for name, tools in [("one", "notify, sizes"), ("two", "sizes, refund_order")]
    )
    (tmp_path / "flows.py").write_text(WORKFLOWS + nodes)
    assert olane("run", "--workflow", "notify", *FLOWS).stdout == "mailed\n"
    sizes = ("run", "--workflow", "sizes", *FLOWS)
    assert "Choose with --node" in olane(*sizes, status=1).stderr
    lane = data(*sizes, "--node", "o://two", "--file", "agents.py")
    assert lane["result"] == {"agents.py": len(AGENTS)}
    assert "1  files -> 1 file\n" in olane("show", lane["id"]).stdout


def test_a_failed_workflow_goes_on_in_a_fork_that_repeats_no_call(effects, tmp_path):
    (tmp_path / "down").touch()
    fork = advice(olane("run", "--workflow", "notify", *FLOWS, status=1), "fork")
    (tmp_path / "down").unlink()
    with Terminal(*fork) as terminal:
        assert terminal.status() == 0
    assert "reserve (kept): 500\n> mail {}\n  mailed\n" in terminal.text
    assert effects() == ["reserve"]
    shown = olane("show", data("lanes")[0]["id"]).stdout
    assert re.search(f"Fork of +{fork[1]}", shown)
    assert '2  reserve {"order":"A17"} -> kept: 500' in shown
    assert (data(*fork, "--step", 1)["result"], effects()) == ("mailed", ["reserve"] * 2)


def test_files_go_with_an_intent_and_are_shown(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "rows.CSV").write_bytes(b"\xef\xbb\xbfa;b\r\n1;2")
    lane = data("run", "read", "--file", "a.png", "--file", "rows.CSV", "--thread", "t", *DESK)
    assert '<file name="rows.CSV">\na;b\n1;2' in lane["result"]
    assert re.search(r"File +a.png \(image/png, 14 bytes\)", olane("show", lane["id"]).stdout)
    assert "File: rows.CSV (text/csv, 11 bytes)" in olane("messages", "t").stdout


def test_a_thread_goes_on_past_an_approval_and_only_in_its_scope():
    thread = ("--thread", "chat", "--scope", '"ann"')
    olane("run", "hello", *thread, *DESK)
    olane("run", "refund", *thread, *DESK, status=WAITING)
    assert olane("run", "bye", *thread, *DESK).stdout == "desk: hello + refund + bye\n"
    assert olane("run", "hi", "--thread", "other", *DESK).stdout == "desk: hi\n"
    statuses = [each["status"] for each in data("lanes", "--thread", "chat")]
    assert statuses == ["completed", "cancelled", "completed"]
    text = olane("messages", *thread[1:]).stdout
    assert text.startswith("user:\n  hello\n\no://desk:\n  desk: hello\n\nuser:\n  refund\n")
    assert "> refund {} -> error:" in text
    assert [each["role"] for each in data("messages", *thread[1:], "--turns", 1)] == [
        "user",
        "assistant",
    ]
    assert 'The scope "ann" has one' in olane("messages", "chat", status=1).stderr


def test_a_thread_is_exported_deleted_and_put_back():
    thread = ("chat", "--scope", '"ann"')
    olane("run", "hello", "--thread", *thread, *DESK)
    last = data("run", "bye", "--thread", *thread, *DESK)
    before = data("messages", *thread)
    olane("export", last["id"], "chat.car")
    assert 'The scope "ann" has one' in olane("delete", "--thread", "chat", status=1).stderr
    assert len(data("delete", "--thread", *thread)["deleted"]) == 2
    assert data("lanes") == []
    olane("import", "chat.car", "--threads")
    assert data("messages", *thread) == before


def test_a_turn_says_what_it_queues_behind_and_goes_on_after_it():
    first = data("run", "stall", "--thread", "t", *DESK, status=WAITING)
    with Terminal("run", "hello", "--thread", "t", *DESK) as terminal:
        assert terminal.status() == WAITING
    assert f"its turn in its thread. The turn before it, lane {first['id']}" in terminal.text
    assert "Did it work" not in terminal.text
    olane("cancel", first["id"])
    resume = shlex.split(re.search(r"olane (resume .*)", terminal.text)[1])
    assert olane(*resume).stdout == "desk: stall + hello\n"


def test_a_typed_answer_that_streams_is_printed_once(tmp_path):
    (tmp_path / "typed.py").write_text(TYPED)
    with Terminal("run", "Total?", "--tools", "typed.py") as terminal:
        assert terminal.status() == 0
    assert terminal.text.count("two teapots") == 1


def test_a_lane_that_ran_out_of_cycles_goes_on_by_the_printed_fork_in_its_thread(effects):
    failed = olane("run", "loop", "--max-cycles", 3, "--thread", "t", *DESK, status=1)
    assert "await lane.fork(max_cycles=9, thread=lane.thread)" in failed.stderr
    assert olane(*advice(failed, "fork")).stdout == "desk: loop\n"
    assert effects() == ["0", "1", "2"]
    assert data("messages", "t")[-1]["content"] == "desk: loop"


def test_a_fork_takes_another_model_and_instructions_and_needs_its_tools(effects):
    fork = ("fork", data("run", "loop", *DESK)["id"], "--tools", "agents.py")
    changed = olane(*fork, "--model", "other", "--instructions", "Be rude.", "--step", 4)
    assert changed.stdout.startswith("other (rudely): loop + An earlier try went on from here")
    assert (changed.stdout.count("- pay"), effects()) == (1, ["0", "1", "2"])
    assert "no step 99" in olane(*fork, "--step", 99, status=1).stderr
    assert "Give the --tools" in olane(*fork[:2], "--model", "other", status=1).stderr


def test_a_handoff_is_typed_once_and_shown_and_its_tokens_count_once():
    with Terminal("run", "money", *DESK) as terminal:
        assert terminal.status() == 0
    assert terminal.text.count("\nbilling: money\n") == 1
    child, parent = data("lanes")
    assert data("show", parent["id"])["handoff"] == {"node": "o://billing", "lane": child["id"]}
    assert re.search("Handed to +o://billing", olane("show", parent["id"]).stdout)
    assert data("lanes", "--stats")["tokens"] == child["tokens"] + parent["tokens"] == 10


async def test_a_client_tool_is_answered_by_the_printed_command():
    model = ScriptedModel([[("locate", {})], "Done."])
    async with Host(model=model, adopt=False) as host:
        await host.start(LaneNode("o://desk"))
        lane = await host.lanes.run("Go.", "o://desk", client_tools=[{"name": "locate"}])
        shown = olane("show", lane.id).stdout
        assert "waits for its client's result: locate() with {}" in shown
        words = shlex.split(re.search(r"olane (resolve .* --result) JSON", shown)[1])
        olane(*words, '"Oslo"')
        assert (await host.lanes.resume(lane.id)).sequence[1].result == ["Oslo"]


def test_a_scheduled_workflow_has_its_params_checked_and_runs_where_its_file_is_served(effects):
    add = ("schedules", "add", "nightly", "--every", "1d", "--workflow")
    assert "Give --tools" in olane(*add, "notify", "--node", "o://agent", status=1).stderr
    assert "'order'" in olane(*add, "refund_order", *FLOWS, status=1).stderr
    assert data("schedules", "list") == []
    assert "serves o://flows" in olane(*add, "notify", *FLOWS).stdout
    with Terminal("serve", "flows.py"):
        deadline = time.monotonic() + 60
        while not data("lanes", "--status", "completed"):
            assert time.monotonic() < deadline
    assert effects() == ["reserve"]
