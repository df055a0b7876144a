"""The wheel in a clean environment, driven by the `olane` command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PLUGIN = Path(__file__).parents[1]
MODEL = """
from olane import hookimpl
from olane.testing import ScriptedModel

MAIL = {"to": ["team@example.com"], "subject": "Status", "body": "All is well."}

@hookimpl
def olane_models():
    return {"scripted": lambda _: ScriptedModel([[("send_email", MAIL)], "Sent."])}
"""


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    pip = [folder / "env" / "bin" / "pip", "--quiet"]
    subprocess.run([*pip, "install", "--no-compile", PLUGIN.parents[1]], check=True)
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, PLUGIN], check=True)
    subprocess.run([*pip, "install", *folder.glob("*.whl")], check=True)
    return folder / "env" / "bin" / "olane"


@pytest.fixture
def olane(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)

    def olane(*words, status=0):
        done = subprocess.run([command, *words, "--json"], capture_output=True, check=False)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout)

    return olane


def approved_lane(olane, mailbox):
    lane = olane("run", "Tell the team.", "--tools", "model.py", "--model", "scripted", status=3)
    assert mailbox.envelopes == []
    olane("approve", lane["id"])
    return ["resume", lane["id"], "--tools", "model.py"]


def test_installing_the_wheel_is_all_that_it_takes(olane, serve):
    mailbox = serve()
    assert olane(*approved_lane(olane, mailbox))["result"] == "Sent."
    assert mailbox.only().get_content() == "All is well."


def test_a_kill_just_after_sending_sends_no_second_mail(command, olane, serve):
    mailbox = serve()
    resume = approved_lane(olane, mailbox)
    mailbox.on_mail = lambda server: process.kill()
    process = subprocess.Popen([command, *resume])
    assert process.wait(120) == -9
    mailbox.on_mail = lambda server: None
    (wait,) = olane(*resume, status=3)["waiting_on"]
    assert (wait["kind"], wait["method"]) == ("outcome", "send_email")
    olane("resolve", resume[1], wait["call"], "--result", '"sent"')
    assert olane(*resume)["result"] == "Sent."
    assert len(mailbox.envelopes) == 1
