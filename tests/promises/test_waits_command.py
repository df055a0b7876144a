"""Waits from the command line: their names, who answered, edits, and a model that is down."""

import json
import re
import shlex

from calls_command import WAITING
from calls_command import shell as shell
from calls_support import calling

from terminal import olane

REFUND = calling("refund", cents=500)


def printed_command(text, verb):
    return shlex.split(re.search(rf"^ +olane ({verb} .*)$", text, re.MULTILINE)[1])


def test_the_printed_command_approves_one_sub_lanes_call_however_often_it_is_run(shell):
    lane = shell.start(calling("delegate", scripts=[[REFUND], [REFUND]]))
    approve = printed_command(olane("show", lane["id"]).stdout, "approve")
    assert approve[-1] == "1.1.1/1.1"
    olane(*approve)
    shell.resume(lane, status=WAITING)
    olane(*approve)
    waiting = shell.resume(lane, status=WAITING).stderr
    assert shell.effects == ["500"]
    assert "Call 1.1.2/1.1 needs approval" in waiting


def test_show_says_who_gave_each_kind_of_answer(shell):
    lane = shell.start([*calling("ask", question="Which?"), *REFUND, *REFUND, *calling("stall")])
    olane("answer", lane["id"], "A17", "--by", "customer")
    olane("approve", lane["id"], "1.2", "--by", "supervisor")
    olane("deny", lane["id"], "1.3", "--by", "auditor")
    shell.resume(lane, status=WAITING)
    olane("resolve", lane["id"], "1.4", "--result", "81", "--by", "night\x1b[2J shift")
    shell.resume(lane)

    shown = olane("show", lane["id"]).stdout
    assert re.findall(r"Call (\S+) was answered by (.*) at \d{4}-", shown) == [
        ("1.1.1", "customer"),
        ("1.2", "supervisor"),
        ("1.3", "auditor"),
        ("1.4", r"night\x1b[2J shift"),
    ]
    first, *_ = json.loads(olane("show", lane["id"], "--json").stdout)["answers"]
    assert (first["call"], first["answer"], first["by"]) == ("1.1.1", "A17", "customer")


def test_show_says_who_answered_before_any_host_has_gone_on(shell):
    """A second approver looks here to learn that, and by whom, the call was decided."""
    lane = shell.start(REFUND)
    olane("deny", lane["id"], "--by", "supervisor")
    assert "Call 1.1 was answered by supervisor" in olane("show", lane["id"]).stdout


def test_edited_arguments_are_checked_run_told_to_the_model_and_shown(shell):
    lane = shell.start(REFUND)
    for wrong, cause in [("{cents: 5}", "JSON"), ("[5]", "object"), ('{"cents": "5"}', "integer")]:
        assert cause in olane("approve", lane["id"], "--arguments", wrong, status=1).stderr
    approved = olane("approve", lane["id"], "--arguments", '{"cents": 50}').stdout
    assert '{"cents": 50}' in approved

    told = shell.resume(lane).stdout
    assert shell.effects == ["50"]
    assert 'changed its arguments to {"cents":50}' in told
    assert 'refund {"cents":500}, edited to {"cents":50}' in olane("show", lane["id"]).stdout


def test_run_says_that_the_model_is_down_and_resume_can_go_on_with_another(shell):
    (shell.folder / "down").touch()
    lane = shell.start(calling("charge"))
    assert [wait["kind"] for wait in lane["waiting_on"]] == ["model"]
    shown = olane("show", lane["id"]).stdout
    assert re.search(r"Its model is tried again at .*: Overloaded\.", shown)
    assert "[--model M]" in shown

    assert "Overloaded." in shell.resume(lane, status=WAITING).stderr
    assert shell.resume(lane, "--model", "spare").stdout == "charged\n"
    assert shell.effects == ["charge"]


def test_a_lane_that_waits_for_its_model_can_be_cancelled(shell):
    (shell.folder / "down").touch()
    lane = shell.start(calling("charge"))
    assert json.loads(olane("cancel", lane["id"], "--json").stdout)["status"] == "cancelled"
