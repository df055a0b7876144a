import os
import subprocess
import sys

import pytest
from agents_support import Hooked

from olane.plugins.agents import Broker


@pytest.fixture(autouse=True)
def user_home(tmp_path, monkeypatch):
    """No test sees the coding agents of the person who runs it."""
    for name in list(os.environ):
        if name.startswith(("CLAUDE", "CODEX")):
            monkeypatch.delenv(name)
    (home := tmp_path / "a user's home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    return home


@pytest.fixture
def broker(olane_home):
    """A broker with the plain inboxes ann and bob."""
    with Broker() as broker:
        broker.mailbox("ann")
        broker.mailbox("bob")
        yield broker


@pytest.fixture
def start_process():
    started = []

    def start(*command, **options):
        idle = sys.executable, "-S", "-c", "import time; time.sleep(600)"
        started.append(subprocess.Popen(command or idle, **options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def session(broker, start_process, tmp_path):
    """Start a session that is wired in by hooks. Each Claude Code has a process of its own."""

    def session(kind="claude-code", id="s1", folder=None):
        made = Hooked(broker, kind, id, folder or tmp_path / "api", start_process())
        made.fire("SessionStart", source="startup")
        return made

    return session
