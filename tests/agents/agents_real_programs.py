"""Drives the real Claude Code and Codex in terminals, and plays their models.

`test_agents_real_programs.py` runs this in namespaces of its own, with a new HOME.
"""

import fcntl
import json
import os
import pty
import queue
import re
import socket
import struct
import subprocess
import sys
import termios
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
from agents_model_server import ScriptedServer
from agents_support import OLANE, until

from olane.plugins.agents import Broker

HOME = Path.home()
TOOLS = "mcp__olane_agents"
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
broker = Broker()


class Program:
    """A coding agent in a terminal. Each request to its model waits here for `respond`."""

    kind: str
    shell_call: tuple

    def __init__(self):
        self.folder = HOME / f"{self.kind}-work"
        self.folder.mkdir()
        self.requests, self.screen = queue.Queue(), ""
        self.server = ScriptedServer(self._hold)
        self.environment = os.environ | {"TERM": "xterm-256color"}

    def _hold(self, body):
        self.requests.put((body, answer := queue.Queue()))
        return answer.get()

    def next_request(self):
        body, self._answer = self.requests.get(timeout=60)
        return body

    def respond(self, turn):
        self._answer.put(turn)

    def step(self, turn):
        self.respond(turn)
        return self.next_request()

    def finish(self):
        self.respond("Done.")
        until(lambda: self.view.status == "idle")

    def open(self, *command):
        self._terminal, other_end = pty.openpty()
        fcntl.ioctl(other_end, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), other_end)
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *command], cwd=self.folder, env=self.environment, **ends
        )
        threading.Thread(target=self._read_screen, daemon=True).start()

    def _read_screen(self):
        with suppress(OSError):
            while data := os.read(self._terminal, 2**16):
                self.screen += data.decode(errors="replace")

    @property
    def words(self):
        return " ".join(re.sub(r"\x1b\[[0-9;?<>]*[a-zA-Z]|[^ -~]", " ", self.screen).split())

    def shows(self, text):
        """Without spaces, since a terminal program may move the cursor in mid-word."""
        return text.replace(" ", "") in self.words.replace(" ", "")

    def type(self, text, ending="\r"):
        os.write(self._terminal, text.encode())
        time.sleep(1.5)  # an Enter that follows at once counts as pasted text
        os.write(self._terminal, ending.encode())

    def prompt(self, text):
        self.type(text)
        return self.next_request()

    @property
    def view(self):
        found = [each for each in broker.sessions() if each.folder == str(self.folder)]
        assert len(found) <= 1, found
        return found[0] if found else None

    def mail(self, text):
        return broker.send("tester", self.view.name, text)


class Claude(Program):
    kind = "claude-code"
    shell_call = "Bash", {"command": "true"}
    subagent_call = "Agent", {"description": "Help", "prompt": "HELPER-TASK"}

    def configure(self):
        self.environment |= {
            "ANTHROPIC_BASE_URL": self.server.url,
            "ANTHROPIC_AUTH_TOKEN": "scripted",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "false",
        }
        projects = {str(self.folder): {"hasTrustDialogAccepted": True}}
        state = {"hasCompletedOnboarding": True, "projects": projects}
        (HOME / ".claude.json").write_text(json.dumps(state))

    def start(self, *arguments):
        allowed = f"--allowedTools=Bash,{TOOLS}"
        self.open("claude", "--permission-mode=default", allowed, *arguments)
        until(lambda: self.view and self.view.status == "idle" and self.shows("for shortcuts"))


class Codex(Program):
    kind = "codex"
    shell_call = "exec_command", {"cmd": "true"}
    subagent_call = "multi_agent_v1/spawn_agent", {"message": "HELPER-TASK"}

    def configure(self):
        (HOME / ".codex").mkdir()
        (HOME / ".codex/config.toml").write_text(
            'model = "scripted"\nmodel_provider = "scripted"\n'
            f'[model_providers.scripted]\nname = "scripted"\nbase_url = "{self.server.url}/v1"\n'
            f'[projects."{self.folder}"]\ntrust_level = "trusted"\n'
        )

    def start(self):
        self.open("codex")
        until(lambda: self.shows("Trust all and continue"))
        time.sleep(1.5)  # keys that come as the question appears are dropped
        self.type("2")
        until(lambda: "trusted_hash" in (HOME / ".codex/config.toml").read_text())
        time.sleep(1.5)


def mail_reaches_a_working_and_a_stopping_session(program):
    program.prompt("Fix the parser")
    assert (program.view.status, program.view.doing) == ("busy", "Fix the parser")
    first = program.mail("BETWEEN-CALLS")
    assert first.expect == "between_tool_calls"
    request = program.step(program.shell_call)
    assert f"Message {first.mail.id} from peer tester:\\n> BETWEEN-CALLS" in request
    program.mail("AT-STOP")
    assert "AT-STOP" in program.step("That is all.")
    program.step((f"{TOOLS}/reply", {"id": first.mail.id, "text": "Seen."}))
    assert broker.answer_to(first.mail.id).message.sender == program.view.address
    program.finish()
    assert program.view.doing == "Fix the parser"


def wake(program, text):
    if isinstance(program, Claude):
        until(lambda: has_waiter(program))
    assert program.mail(text).expect == "wake"
    return program.next_request()


def has_waiter(program):
    children = psutil.Process(program.view.pid).children(recursive=True)
    with suppress(psutil.Error), broker._reading() as db:
        waiter = db.execute("SELECT waiter FROM sessions WHERE pid = ?", (program.view.pid,))
        return waiter.fetchone()[0] in [child.pid for child in children]


def mail_wakes_an_idle_session(program):
    assert "> WAKE-UP" in wake(program, "WAKE-UP")
    program.finish()
    assert program.view.doing == "Fix the parser"


def an_interrupted_session_is_idle_and_gets_mail_as_promised(program):
    program.prompt("Fix the parser")
    program.type("", ending="\x1b")
    until(lambda: program.view.status == "idle")
    if isinstance(program, Codex):
        assert program.mail("AFTER-ESCAPE").expect == "next_prompt"
        assert "> AFTER-ESCAPE" in program.prompt("Go on")
    else:
        assert "> AFTER-ESCAPE" in wake(program, "AFTER-ESCAPE")
    program.finish()
    program.type("", ending="\x15")  # Claude Code has put the prompt back in the input line


def a_long_message_fits_what_the_program_takes(program):
    request = wake(program, "".join(f"row{number:05} " for number in range(9000)))
    cut = int(re.search(r"Cut at character (\d+)", request)[1])
    assert all(f"row{number:05}" in request for number in range(cut // 9))
    program.finish()


def a_subagent_does_not_take_the_mail(program):
    program.prompt("Get help")
    program.respond(program.subagent_call)
    both = [program.requests.get(timeout=60) for _ in range(2)]
    helper, parent = sorted(both, key=lambda held: "Get help" in held[0])
    sent = program.mail("FOR-PARENT").mail
    helper[1].put(program.shell_call)
    assert "FOR-PARENT" not in program.next_request()
    assert broker.message(sent.id).state == "queued"
    program.respond("Done.")
    parent[1].put("Done.")
    while "FOR-PARENT" not in (request := program.next_request()):
        program.respond("Done.")
    assert "Get help" in request
    program.respond("Done.")
    with suppress(queue.Empty):  # the news that the subagent has ended may start another turn
        while True:
            program.requests.get(timeout=3)[1].put("Done.")
    until(lambda: program.view.status == "idle")


def the_name_and_the_mail_survive_clear(program):
    before = program.view
    broker.drain(before.name)
    assert "UNFINISHED" in wake(program, "UNFINISHED")
    program.finish()
    program.type("/clear")
    time.sleep(3)
    request = program.prompt("Start afresh")
    assert "Fix the parser" not in request
    assert "> UNFINISHED" in request
    assert program.view.card.olane.session_id != before.card.olane.session_id
    assert f"You are {before.name} " in program.step((f"{TOOLS}/list", {}))
    program.finish()


def one_asks_and_the_other_answers(asker, other):
    asker.prompt("Ask the other")
    asker.respond((f"{TOOLS}/ask", {"to": other.view.name, "text": "WHICH-PORT"}))
    assert "> WHICH-PORT" in other.next_request()
    question = broker.log(last=1)[0]
    other.step((f"{TOOLS}/reply", {"id": question.id, "text": "PORT-8042"}))
    assert "> PORT-8042" in asker.next_request()
    other.finish()
    asker.finish()


def mail_waits_for_a_resume(claude):
    before = claude.view
    claude.type("/exit")
    claude.process.wait(60)
    assert claude.mail("WHILE-AWAY").expect == "resume"
    command = ["claude", "--resume", before.card.olane.session_id, "-p", "Go on"]
    options = {"cwd": claude.folder, "env": claude.environment, "stdin": subprocess.DEVNULL}
    process = subprocess.Popen(command, **options)
    assert "> WHILE-AWAY" in claude.next_request()
    claude.respond("Done.")
    assert process.wait(60) == 0  # no waiter holds it open
    assert (claude.view.name, claude.view.status) == (before.name, "gone")


def check(scene, *programs):
    try:
        scene(*programs)
    except BaseException:
        for program in programs:
            print(program.kind, "showed:", program.words[-2000:], file=sys.stderr)
        raise
    print("passed:", scene.__name__, *(program.kind for program in programs), flush=True)


def main():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
    fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    broker.mailbox("tester")
    programs = claude, codex = Claude(), Codex()
    for program in programs:
        program.configure()
    subprocess.run([OLANE, "agents", "install"], check=True)
    for program in programs:
        check(type(program).start, program)
        check(mail_reaches_a_working_and_a_stopping_session, program)
        check(mail_wakes_an_idle_session, program)
        check(an_interrupted_session_is_idle_and_gets_mail_as_promised, program)
        check(a_long_message_fits_what_the_program_takes, program)
        check(a_subagent_does_not_take_the_mail, program)
        check(the_name_and_the_mail_survive_clear, program)
    check(one_asks_and_the_other_answers, claude, codex)
    check(one_asks_and_the_other_answers, codex, claude)
    check(mail_waits_for_a_resume, claude)
    subprocess.run([OLANE, "agents", "doctor"], check=True)


if __name__ == "__main__":
    main()
