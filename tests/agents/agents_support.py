"""What the broker's tests share."""

import json
import os
import subprocess
import sysconfig
import time
from pathlib import Path

from attrs import define
from click.testing import CliRunner

from olane.plugins.agents import Broker
from olane.plugins.cli.main import command

HOOK = str(Path(sysconfig.get_path("scripts"), "olane-hook"))
OLANE = str(Path(sysconfig.get_path("scripts"), "olane"))


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def cli(*arguments, status=0, input=None):
    """Run `olane agents ...`. Gives parsed JSON if that was asked for, and else the result."""
    result = CliRunner().invoke(command, ["agents", *arguments], input, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result


@define
class Hooked:
    """Runs the real `olane-hook` as a coding agent would."""

    broker: Broker
    kind: str
    id: str
    folder: Path
    process: subprocess.Popen

    @property
    def view(self):
        return self.broker.session(self.id)

    @property
    def environment(self):
        attended = {"CLAUDE_PID": str(self.process.pid), "CLAUDE_CODE_SESSION_ATTENDED": "1"}
        return os.environ | attended | {"OLANE_HOOK_DEBUG": "1"}

    def event(self, name, **fields):
        common = {"session_id": self.id, "cwd": str(self.folder), "hook_event_name": name}
        return json.dumps(common | fields).encode()

    def fire(self, name, **fields):
        """The text that the hook gives the model, if any."""
        event, command = self.event(name, **fields), [HOOK, self.kind]
        done = subprocess.run(command, input=event, capture_output=True, env=self.environment)
        assert (done.returncode, done.stderr.decode()) == (0, "")
        if not done.stdout:
            return ""
        output = json.loads(done.stdout)
        if name == "Stop":
            assert output.keys() == {"decision", "reason"}
            assert output["decision"] == "block"
            return output["reason"]
        assert output["hookSpecificOutput"]["hookEventName"] == name
        return output["hookSpecificOutput"]["additionalContext"]
