"""The `olane` command, as real processes."""

import json
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from fake_anthropic import text, turn, use
from terminal import COMMAND, Terminal, olane

SHOP = Path(__file__).parents[1] / "docs" / "examples" / "shop.py"
TOOLS = '''
import json, pathlib, time
from olane import Call, hookimpl, tool
from olane.testing import FunctionModel

def play(conversation):
    """The intent is the script."""
    turns = [*json.loads(conversation.messages[0].text), "Done."]
    return turns[sum(type(message).__name__ == "Reply" for message in conversation.messages)]

@hookimpl
def olane_models():
    return {"script": lambda _: FunctionModel(play, name="script")}

@tool(read_only=True)
def say(words: str):
    print("a tool's own noise\\n", end="")  # in one write, so that nothing splits the line
    return words

@tool(requires_approval=True)
def pay(cents: int):
    with open(pathlib.Path(__file__).with_name("paid"), "a") as file:
        file.write(f"{cents} ")

@tool(read_only=True)
async def ask(question: str, call: Call):
    return await call.ask(question)

@tool(timeout=0.05)
def stall():
    time.sleep(0.2)

@tool
def block():
    time.sleep(600)
'''
PAY = ["pay", {"cents": 5}]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The words that run a script of turns over the tools above."""
    monkeypatch.setenv("OLANE_MODEL", "script")
    (path := tmp_path / "my tools.py").write_text(TOOLS)
    return lambda *turns: ["run", json.dumps(turns), "--tools", path]


def test_run_answers_through_the_sdk_and_show_prints_the_lane_by_any_reference(api):
    api.script = [
        turn(use("get_order", {"order_id": "A17"})),
        turn(use("track_parcel", {"tracking_number": "ZX-4081"})),
        turn(text("In Rotterdam.")),
    ]
    done = olane("run", "Where is A17?", "--tools", SHOP, "--context", "Be quick.")
    assert done.stdout == "In Rotterdam.\n"
    assert "Be quick." in api.told(0)[0]["text"]

    cid = re.search(r"olane show (\S+)", done.stderr)[1]
    shown = olane("show", cid).stdout
    assert (
        '4  execute   track_parcel {"tracking_number": "ZX-4081"} -> {"city":"Rotterdam"' in shown
    )
    (listed,) = json.loads(olane("lanes", "--json").stdout)
    assert (listed["cid"], listed["status"]) == (cid, "completed")
    assert olane("show", listed["id"][:6]).stdout == olane("show", cid[:20].upper()).stdout == shown
    assert listed["id"][:13] in olane("lanes").stdout
    assert olane("replay", cid).stdout == "In Rotterdam.\n"


def test_json_is_one_object_whatever_a_tool_prints_and_a_failed_lane_is_not_status_zero(run):
    saying = [["say", {"words": "hi"}]]
    printed = json.loads(olane(*run(saying), "--json").stdout)
    assert list(printed) == [
        "id",
        "status",
        "result",
        "error",
        "waiting_on",
        "cycles",
        "cid",
        "sequence",
        "usage",
        "cost",
    ]
    assert printed["sequence"][1]["result"] == ["hi"]

    failed = json.loads(olane(*run(saying), "--json", "--max-cycles", 2, status=1).stdout)
    assert (failed["status"], "reached max iterations" in failed["error"]) == ("failed", True)
    assert "could be any of" in olane("show", "bafyrei", status=1).stderr
    assert json.loads(olane("show", "nothing", "--json", status=1).stdout)["code"] == 4002


def test_previous_carries_a_conversation_on(run):
    first = json.loads(olane(*run("One.", "Two."), "--json").stdout)
    assert olane("run", "More.", *run()[2:], "--previous", first["id"][:8]).stdout == "Two.\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "There is no file"),
        (b"def add(a, b): ...", "has no tools. Mark its functions with @olane.tool"),
        (b"\n\nimport not_installed", "tools.py, line 3: ModuleNotFoundError"),
        (b"def (", "SyntaxError"),
        ("x = 1".encode("utf-16"), "Save it as UTF-8"),
        (b"import olane\n@olane.tool\ndef f(a: type): ...", "f() cannot be a tool"),
    ],
)
def test_a_tools_file_that_does_not_work_is_named(tmp_path, source, message):
    if source:
        (tmp_path / "tools.py").write_bytes(source)
    assert message in olane("run", "Go.", "--tools", tmp_path / "tools.py", status=1).stderr


def test_a_tools_file_works_as_windows_saves_it(run, tmp_path):
    (path := tmp_path / "TOOLS.PY").write_bytes(
        b"\xef\xbb\xbf" + TOOLS.replace("\n", "\r\n").encode()
    )
    assert olane(*run([["say", {"words": "hi"}]])[:3], path).stdout == "Done.\n"


def test_plugins_lists_the_built_ins_and_a_mistyped_command_gets_a_suggestion():
    plugins = {each["name"]: each for each in json.loads(olane("plugins", "--json").stdout)}
    assert plugins["store.sqlite"]["hooks"] == ["olane_defaults", "olane_stores"]
    assert not [name for name, each in plugins.items() if each["error"]]
    assert "Did you mean lanes?" in olane("lane", status=2).stderr


def test_at_a_terminal_steps_and_text_show_as_they_come_and_escapes_stay_text(run):
    sly = "\x1b]0;owned\x07\x1b[2J"
    with Terminal(*run([["say", {"words": sly}]], f"All {sly} done.")) as terminal:
        assert terminal.status() == 0
    call, result, answer, summary = terminal.text.replace("a tool's own noise\n", "").splitlines()
    assert (call[:6], summary[:19]) == ("> say ", "completed, 3 cycles")
    assert answer == f"All {result.strip()} done." == "All \\x1b]0;owned\\x07\\x1b[2J done."
    assert b"\x1b]" not in terminal.raw

    lane = json.loads(olane("lanes", "--json").stdout)[0]["id"]
    assert (
        "\x1b"
        not in olane("show", lane).stdout + olane("lanes").stdout + olane("replay", lane).stdout
    )


def test_ctrl_c_during_streamed_text_cancels_the_lane(api):
    api.script = [turn(text("Once upon"), fault="hang")]
    with Terminal("run", "Tell a story.") as terminal:
        terminal.expect("Once upon")
        terminal.type("\x03")
        assert terminal.status() == 130
    assert json.loads(olane("lanes", "--json").stdout)[0]["status"] == "cancelled"


def test_ctrl_c_during_a_blocked_tool_stores_the_lane_and_a_second_one_quits(run):
    with Terminal(*run([["block", {}], PAY])) as terminal:
        terminal.expect("> block")
        terminal.type("\x03")
        terminal.expect("cancelled, 1 cycle")
        terminal.expect("Ctrl-C again")
        terminal.type("\x03")
        assert terminal.status() == -signal.SIGINT


def test_at_a_terminal_waits_are_asked_on_the_spot_and_only_a_clear_yes_approves(run, tmp_path):
    with Terminal(
        *run([PAY, ["pay", {"cents": 7}]], [["ask", {"question": "Why?"}]], [["stall", {}]])
    ) as terminal:
        for prompt, keys in (
            ('pay() at o://agent with {"cents":5}\nApprove? (yes/no/later) ', "do not allow"),
            ("Approve? (yes/no/later) ", "no"),
            ('{"cents":7}\nApprove?', "YES"),
            ("| Why?\nYour answer", "Because."),
            ("should it run again?", "failed"),
        ):
            terminal.expect(prompt)
            terminal.type(f"{keys}\n")
        assert terminal.status() == 0
    assert (tmp_path / "paid").read_text() == "7 "


def test_elsewhere_the_lane_is_left_waiting_and_the_printed_commands_go_on(run, tmp_path):
    def printed(done, start, **blanks):
        line = re.search(rf"^    olane ({start}.*)$", done.stderr, re.MULTILINE)[1]
        return [blanks.get(word, word) for word in shlex.split(line)]

    store = ["--store", f"sqlite:///{tmp_path}/other lanes.db"]
    done = olane(
        *run([PAY], [PAY], [["ask", {"question": "Why?"}]], [["stall", {}]]), *store, status=3
    )
    resume = printed(done, "resume")
    assert "cannot resume here" in olane(*resume[:2], *store, status=1).stderr
    for answer in ("approve", "deny", "answer"):
        olane(*printed(done, answer, TEXT="Because."))
        done = olane(*resume, status=3)
    olane(*printed(done, "resolve", JSON='"It went."'))

    steps = json.loads(olane(*resume, "--json").stdout)["sequence"]
    assert [steps[n]["result"] for n in (5, 7)] == [["Because."], ["It went."]]
    assert (tmp_path / "paid").read_text() == "5 "


def test_cancel_ends_a_waiting_lane_and_says_so_of_one_that_is_over(run):
    lane = json.loads(olane(*run([PAY]), "--json", status=3).stdout)
    assert lane["waiting_on"][0]["arguments"] == {"cents": 5}
    assert json.loads(olane("cancel", lane["id"], "--json").stdout)["status"] == "cancelled"
    over = json.loads(olane(*run(), "--json").stdout)
    assert "already completed" in olane("cancel", over["id"], status=1).stderr


def test_serve_nodes_use_and_a_lane_that_reaches_another_process(run):
    servers = [
        subprocess.Popen([*COMMAND, *words], stdout=subprocess.PIPE, text=True)
        for words in (["leader"], ["serve", SHOP])
    ]
    try:
        assert [server.stdout.readline().split()[0] for server in servers] == ["The", "Serving"]
        assert any("o://shop" in olane("nodes").stdout for _ in range(50))  # once it has registered
        assert re.search(
            r"o://shop.*\n  get_order\(order_id\) +read-only +Look up", olane("nodes").stdout
        )
        assert (
            json.loads(olane("use", "o://shop", "get_order", '{"order_id": "A17"}').stdout)["item"]
            == "teapot"
        )
        assert "'order_id' is missing" in olane("use", "o://shop/get_order", "{}", status=1).stderr
        assert "o://shop is already served" in olane("serve", SHOP, status=1).stderr
        lane = json.loads(
            olane(
                *run([["get_order", {"order_id": "B42"}]]), "--reach", "o://shop", "--json"
            ).stdout
        )
        assert lane["sequence"][1]["result"][0]["item"] == "desk lamp"
    finally:
        for server in reversed(servers):
            server.terminate()
            server.communicate()
    assert [server.returncode for server in servers] == [0, 0]


def test_a_mistyped_store_is_named_and_not_made(tmp_path):
    store = "--store", f"sqlite:///{tmp_path}/typo.db"
    listed = olane("lanes", "--json", *store)
    assert (json.loads(listed.stdout), "There is no store at" in listed.stderr) == ([], True)
    assert "typo.db" in olane("show", "abc", *store, status=1).stderr
    assert not list(tmp_path.glob("typo*"))


def test_show_does_not_ask_again_for_an_approval_that_was_given(run):
    lane = json.loads(olane(*run([PAY]), "--json", status=3).stdout)["id"]
    olane("approve", lane)
    shown = olane("show", lane).stdout
    assert ("needs a host" in shown, "olane approve" in shown) == (True, False)
    assert json.loads(olane("show", lane, "--json").stdout)["waiting_on"] == []
