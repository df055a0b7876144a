"""The command answers for a person only, says who that was, and answers one wait once."""

import json
import os

import pytest
from calls_command import WAITING
from calls_command import shell as shell
from calls_support import calling

from terminal import olane

REFUND = calling("refund", cents=5)


def in_the_shell_of(variable):
    return os.environ | {variable: "1"}


def waits_of(lane):
    return json.loads(olane("show", lane["id"], "--json").stdout)["waiting_on"]


def test_an_answer_records_the_user_who_gave_it(shell):
    lane = shell.start(REFUND)
    olane("approve", lane["id"], env=os.environ | {"LOGNAME": "supervisor"})
    shell.resume(lane)
    assert "Call 1.1 was answered by supervisor" in olane("show", lane["id"]).stdout


@pytest.mark.parametrize(
    ("variable", "turn", "words"),
    [
        ("CLAUDECODE", REFUND, ["approve"]),
        ("CLAUDE_CODE_SESSION_ID", REFUND, ["deny"]),
        ("CODEX_SESSION_ID", calling("ask", question="Go on?"), ["answer", "yes"]),
        ("CODEX_THREAD_ID", calling("stall"), ["resolve", "--retry"]),
    ],
)
def test_in_a_coding_agents_shell_an_answer_is_refused(shell, variable, turn, words):
    lane = shell.start(turn)
    verb, *rest = words
    refused = olane(verb, lane["id"], *rest, env=in_the_shell_of(variable), status=1)
    assert variable in refused.stderr
    assert "Tell your user" in refused.stderr
    assert waits_of(lane) == lane["waiting_on"]


def test_a_coding_agent_is_told_to_ask_its_user_and_is_not_shown_how_to_approve(shell):
    lane = shell.start(REFUND)
    shown = olane("show", lane["id"], env=in_the_shell_of("CLAUDECODE")).stdout
    resumed = olane(
        "resume", lane["id"], "--tools", shell.tools, env=in_the_shell_of("CLAUDECODE"), status=3
    )
    for text in (shown, resumed.stderr):
        assert "olane approve" not in text
        assert "needs approval: refund()" in text
        assert "Tell your user" in text


def test_a_coding_agent_cannot_say_yes_to_a_rerun(shell):
    lane = shell.start(calling("charge"), status=0)
    words = "rerun", lane["id"], "--tools", shell.tools, "--yes"
    olane(*words, env=in_the_shell_of("CODEX_THREAD_ID"), status=1)
    assert shell.effects == ["charge"]


def test_a_bare_approve_that_is_run_again_is_refused_and_names_the_next_call(shell):
    lane = shell.start(REFUND, calling("refund", cents=500_000))
    olane("approve", lane["id"])
    shell.resume(lane, status=WAITING)
    refused = olane("approve", lane["id"], status=1)
    assert 'Call 2.1 waits: refund() with {"cents":500000}' in refused.stderr
    assert [wait["call"] for wait in waits_of(lane)] == ["2.1"]
