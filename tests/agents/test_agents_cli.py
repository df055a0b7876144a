import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE

import pytest
from agents_support import OLANE, cli, until

from olane.plugins.agents import Broker, InboxMessage, MessagePart, _scripts


def test_a_conversation_on_the_command_line():
    assert cli("join", "bob").stdout == "Started the inbox bob.\n"
    assert "already has" in cli("join", "bob").stdout
    assert cli("inbox", "--as", "bob").stdout == "No mail for bob.\n"
    sent = cli(
        "send", "bob", "-", "--as", "ann", "--json", input=b"\xef\xbb\xbfPort?\r\nOf the API"
    )
    assert (sent["state"], sent["expect"]) == ("queued", "when_read")
    assert "> Port?\n> Of the API\n" in cli("inbox", "--as", "bob").stdout
    assert "to bob is shown" in cli("read", sent["id"], "--as", "ann").stdout
    reply = cli("reply", sent["id"], "8042", "--as", "bob", "--json")
    assert [mail["text"] for mail in cli("inbox", "--as", "ann", "--json")] == ["8042"]
    cli("ack", reply["id"], "--as", "ann")
    assert f"bob -> ann  {reply['id']}, in reply to {sent['id']}" in cli("log").stdout
    assert cli("prune", "--days", "0", "--json")["messages"] == 2
    assert "Did you mean bob?" in cli("send", "bobb", "Hi", status=1).stderr
    assert cli("limits", "--unread", "5", "--json")["unread"] == 5


def test_the_list_shows_what_each_session_is_doing_as_plain_text(session):
    busy, gone = session(id="busy"), session("codex", "gone")
    busy.fire("UserPromptSubmit", prompt="Fix \x1b[31mthe login")
    gone.fire("SessionEnd")
    table = cli("list").stdout
    assert re.search(rf"{busy.view.name} +busy +0 +api +Fix \\x1b\[31mthe login", table)
    assert re.search(rf"{gone.view.name} +gone", table)


def test_in_an_agents_shell_the_sender_is_that_session(broker, session, monkeypatch):
    agent = session("codex")
    monkeypatch.setenv("CODEX_THREAD_ID", agent.id)
    cli("send", "bob", "Hi")
    assert broker.inbox("bob")[0].sender_name == agent.view.name


def test_looking_into_a_sessions_inbox_does_not_take_its_mail(broker, session):
    agent = session()
    broker.send("ann", "s1", "For the model")
    assert "For the model" in cli("inbox", "--as", agent.view.name).stdout
    assert "For the model" in agent.fire("PostToolUse")


def test_a_long_message_can_be_read_to_its_end(broker):
    text = "".join(f"{number}é " for number in range(4000))
    sent, offset, pieces = broker.send("ann", "bob", text).mail, "0", []
    while offset:
        page = cli("read", sent.id, "--offset", offset, "--as", "bob").stdout
        pieces += re.findall("^> (.*)", page, re.MULTILINE)
        offset = "".join(re.findall(r"offset (\d+)", page))
    assert len(pieces) > 2
    assert "".join(pieces) == text


def test_ask_waits_for_the_reply_or_exits_with_3(broker):
    assert "No reply yet" in cli("ask", "ann", "Hello?", "--seconds", "0", status=3).stdout
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: broker.reply("bob", until(lambda: broker.inbox("bob"))[0].id, "8042"))
        assert cli("ask", "bob", "Port?", "--as", "ann", "--json")["text"] == "8042"
    assert [mail.text for mail in broker.inbox("ann")] == ["Hello?"]


def test_the_log_follows_new_mail(broker, start_process):
    broker.send("ann", "bob", "Before")
    log = start_process(OLANE, "agents", "log", "--follow", "--json", stdout=PIPE)
    assert json.loads(log.stdout.readline())["text"] == "Before"
    broker.send("bob", "ann", "After \x1b]0;title\a")
    assert json.loads(log.stdout.readline())["fromName"] == "bob"
    assert r"> After \x1b]0;title\x07" in cli("log").stdout


def test_the_log_knows_gone_sessions_and_senders_that_have_no_inbox(broker, session):
    gone = session()
    broker.send("s1", "ann", "Goodbye")
    gone.fire("SessionEnd")
    assert f"{gone.view.name} (gone)" in cli("log", "--session", "nobody", status=1).stderr
    assert "Goodbye" in cli("log", "--session", gone.view.name).stdout
    parts = [MessagePart("text", "From afar")]
    broker.deliver(InboxMessage(id="m1", sender="o://far", to="bob", parts=parts))
    assert [mail["id"] for mail in cli("log", "--session", "o://far", "--json")] == ["m1"]


def run_as_told(page, mail, **environment):
    """Run the two commands at the foot of a page, in a shell that knows nothing of Olane."""
    for command in re.findall("`(.*?)`", page.splitlines()[-1]):
        command = command.replace(" ID", f" {mail.id}")
        subprocess.run(command, shell=True, check=True, env={"PATH": os.defpath} | environment)


def test_the_commands_in_a_hooks_mail_work_with_no_path_or_home(broker, session):
    agent, mail = session(), broker.send("ann", "s1", "Port?").mail
    run_as_told(agent.fire("Stop"), mail, CLAUDE_CODE_SESSION_ID="s1")
    assert broker.answer_to(mail.id).text == "TEXT"


@pytest.mark.parametrize("has_script", [True, False])
def test_they_work_for_a_named_inbox_in_an_odd_folder(user_home, monkeypatch, has_script):
    monkeypatch.setenv("OLANE_HOME", str(user_home / "$mail; x"))
    if not has_script:
        monkeypatch.setattr(_scripts, "find", lambda _: None)
    with Broker() as broker:
        mail = broker.send(broker.mailbox("ann").name, broker.mailbox("bob").name, "Port?").mail
        run_as_told(cli("inbox", "--as", "bob").stdout, mail)
        assert broker.answer_to(mail.id).text == "TEXT"


def test_a_mistyped_name_makes_no_inbox_and_a_new_one_is_announced(broker, session):
    agent = session()
    for words in (["inbox"], ["send", "bob", "Hi"]):
        said = cli(*words, "--as", agent.view.name[:-1], status=1).stderr
        assert f"Did you mean {agent.view.name}? `olane agents join NAME`" in said
    cli("read", "m1", "--as", "bobb", status=1)
    cli("send", "nobody", "Hi", "--as", "bobb", status=1)
    assert "Did you mean bob?" in cli("send", "bobb", "Hi", "--as", "ann", status=1).stderr
    assert [each.name for each in broker.sessions()] == ["ann", "bob", agent.view.name]
    assert "eve is a new inbox" in cli("inbox", "--as", "eve").stderr
    assert "ci is a new inbox" in cli("send", "bob", "Hi", "--as", "ci").stderr
    assert cli("send", "bob", "Hi", "--as", "ci").stderr == ""


def test_forgetting_spares_a_running_session_and_unread_mail(broker, session):
    agent, address = session(), broker.session("bob").address
    assert "is running" in cli("forget", "s1", "--discard-unread", status=1).stderr
    agent.fire("SessionEnd")
    cli("forget", "s1")
    broker.reply("bob", broker.send("ann", "bob", "Question").mail.id, "Answer")
    broker.mark_shown("bob", [broker.send("ann", "bob", "Unread").mail.id])
    assert "bob has unread mail (1)" in cli("forget", "bob", status=1).stderr
    assert len(broker.inbox("bob")) == 1
    assert "deleted 1 unread message." in cli("forget", "bob", "--discard-unread").stdout
    assert [each.name for each in broker.sessions()] == ["ann"]
    assert [mail.text for mail in broker.log(who=address)] == ["Question", "Answer"]
    assert "> Answer" in cli("inbox", "--as", "ann").stdout
    assert "No session is called 'bob'" in cli("send", "bob", "Hi", status=1).stderr


def test_sending_to_all_says_whether_this_is_a_repository(session, tmp_path, monkeypatch):
    session()
    monkeypatch.chdir(tmp_path)
    assert f"{tmp_path} is not in one" in cli("send", "all", "Hi", status=1).stderr
    subprocess.run(["git", "init", "-q"], check=True)
    assert f"in the repository {tmp_path}" in cli("send", "all", "Hi", status=1).stderr


def test_a_note_to_oneself_is_remarked_on_and_a_question_is_refused(broker):
    assert "is queued. That is your own inbox" in cli("send", "ann", "Hi", "--as", "ann").stdout
    assert "'ann' is you" in cli("ask", "ann", "Port?", "--as", "ann", status=1).stderr
    assert len(broker.log()) == 1
