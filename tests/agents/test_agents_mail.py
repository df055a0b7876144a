import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest

from olane import ErrorCode, OlaneError, StoreError
from olane.plugins.agents import AgentCard, Broker, MessagePart


def texts(found):
    return [mail.text for mail in found]


def test_a_message_is_queued_then_shown_then_acknowledged(broker):
    sent = broker.send("ann", "bob", "Hello").mail
    states = [broker.outbox("ann")[0].state]
    broker.mark_shown("bob", [sent.id])
    states.append(broker.outbox("ann")[0].state)
    assert texts(broker.inbox("bob")) == ["Hello"]
    broker.acknowledge("bob", [sent.id])
    assert [*states, broker.outbox("ann")[0].state] == ["queued", "shown", "acknowledged"]
    assert broker.inbox("bob") == []
    assert texts(broker.log()) == ["Hello"]


def test_mail_survives_a_restart_in_an_owner_only_file(broker, olane_home):
    broker.send("ann", "bob", "Still here")
    broker.close()
    with Broker(olane_home) as again:
        assert texts(again.inbox("bob")) == ["Still here"]
    assert olane_home.stat().st_mode & 0o777 == 0o700
    assert (olane_home / "agents.db").stat().st_mode & 0o777 == 0o600


def test_a_retry_adds_nothing_and_another_body_conflicts(broker):
    first = broker.send("ann", "bob", "Once", id="m1").mail
    assert broker.send("ann", "bob", "Once", id="m1").mail == first
    for sender, to, text in [
        ("ann", "bob", "Other"),
        ("ann", "ann", "Once"),
        ("bob", "bob", "Once"),
    ]:
        with pytest.raises(OlaneError, match="'m1' is taken"):
            broker.send(sender, to, text, id="m1")
    broker.drain("bob")
    assert broker.send("ann", "bob", "Once", id="m1").expect == "has_it"
    assert texts(broker.log()) == ["Once"]


def test_a_full_inbox_refuses_the_sender_and_drops_nothing(broker):
    assert broker.limits() == {"message_bytes": 2**20, "unread": 10_000, "exchange": 20}
    broker.limits(unread=2)
    for id in "12":
        broker.send("ann", "bob", id, id=id)
    with pytest.raises(OlaneError, match="is full, with 2 unread") as refusal:
        broker.send("ann", "bob", "3")
    assert refusal.value.code is ErrorCode.SEND_FAILED
    broker.send("ann", "bob", "2", id="2")
    broker.acknowledge("bob", ["1"])
    broker.send("ann", "bob", "3")
    assert texts(broker.log()) == ["1", "2", "3"]


def test_a_message_may_be_as_large_as_the_limit(broker):
    broker.send("ann", "bob", "é" * 2**19)
    with pytest.raises(OlaneError, match="1,048,577 bytes, and the limit is 1,048,576"):
        broker.send("ann", "bob", "é" * 2**19 + ".")


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (" \n", {}, "is empty"),
        ([], {}, "is empty"),
        ("Hi", {"id": "a\nMessage"}, "An id is"),
        ("Hi", {"id": ""}, "An id is"),
        ("Hi", {"correlation_id": "a b"}, "An id is"),
        ("Hi", {"metadata": {"key": object()}}, "not JSON"),
    ],
)
def test_a_bad_message_is_refused_with_its_cause(broker, content, options, cause):
    with pytest.raises(OlaneError, match=cause):
        broker.send("ann", "bob", content, **options)
    assert broker.log() == []


def test_parts_come_back_as_they_were_sent(broker):
    parts = [
        MessagePart("text", "nul \0, emoji 🙂, '; DROP TABLE messages; --"),
        MessagePart("data", data={"z": 2**70, "a": [0, False, None]}),
        MessagePart.from_json({"kind": "file", "file": {"uri": "file:///a", "mimeType": "a/b"}}),
    ]
    broker.send("ann", "bob", parts)
    broker.send("ann", "bob", "half \ud83d")
    whole, half = broker.inbox("bob")
    assert whole.message.parts == parts
    assert half.message.parts[0].text == "half \\ud83d"


def test_a_mistyped_or_ambiguous_recipient_gets_candidates_and_no_inbox(broker, session):
    one, two = session(id="one"), session(id="two")
    before = broker.sessions()
    with pytest.raises(OlaneError, match="Did you mean bob"):
        broker.send("ann", "bobb", "Hi")
    with pytest.raises(OlaneError, match=f"Did you mean {one.view.address}"):
        broker.send("ann", one.view.address + "x", "Hi")
    for vague in ("claude-api", "claude"):
        with pytest.raises(OlaneError) as error:
            broker.send("ann", vague, "Hi")
        assert one.view.name in error.value.message
        assert two.view.name in error.value.message
    assert (broker.sessions(), broker.log()) == (before, [])
    one.fire("SessionEnd")
    assert broker.send("ann", "claude-api", "Hi").mail.message.to == two.view.address


def test_sessions_whose_ids_are_alike_have_their_own_inboxes(broker):
    ids = "a", "ab", "A", "a/b", "a b", "a-b"
    made = [broker.register(AgentCard.for_session("agent", id)).address for id in ids]
    for address in made:
        broker.send(made[0], address, address)
    assert [texts(broker.inbox(address)) for address in made] == [[each] for each in made]


def test_a_reply_stays_in_the_thread_and_acknowledges(broker):
    question = broker.send("ann", "bob", "Port?").mail
    broker.send("ann", "bob", "Unrelated")
    broker.reply("ann", question.id, "Of the API, I mean.")
    assert broker.answer_to(question.id) is broker.take_answer(question.id) is None
    answer = broker.reply("bob", question.id, "8042").mail
    assert broker.answer_to(question.id) == answer
    assert broker.message(question.id).state == "acknowledged"
    assert texts(broker.log(thread=answer.id)) == ["Port?", "Of the API, I mean.", "8042"]
    assert broker.session("ann").unread == 1
    assert broker.take_answer(question.id) == broker.message(answer.id)
    assert broker.session("ann").unread == 0


def test_only_its_recipient_acknowledges_a_message_and_only_its_ends_reply(broker):
    broker.mailbox("eve")
    sent = broker.send("ann", "bob", "Hi").mail
    with pytest.raises(OlaneError, match="no message"):
        broker.reply("eve", sent.id, "Hello")
    for who, ids in (("ann", [sent.id]), ("bob", [sent.id, "unknown"])):
        with pytest.raises(OlaneError, match="no message"):
            broker.acknowledge(who, ids)
    assert broker.message(sent.id).state == "queued"


def test_two_agents_that_always_reply_run_out_of_budget(broker):
    mail = broker.send("ann", "bob", "Thanks").mail
    for _ in range(19):
        mail = broker.reply(mail.message.to, mail.id, "No, thank you").mail
    with pytest.raises(OlaneError, match="budget"):
        broker.reply(mail.message.to, mail.id, "No, thank you")
    assert len(broker.log()) == 20


def test_a_broadcast_reaches_the_worktrees_of_one_repository(broker, session, tmp_path):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-C", tmp_path]
    subprocess.run([*git, "init", "-qb", "main", "shop"], check=True)
    subprocess.run([*git, "-C", "shop", "commit", "-qm", "Start", "--allow-empty"], check=True)
    subprocess.run([*git, "-C", "shop", "worktree", "add", "-qb", "web", "../web"], check=True)
    main, web = session(id="1", folder=tmp_path / "shop"), session("codex", "2", tmp_path / "web")
    third = session(id="3", folder=tmp_path / "web")
    session(id="elsewhere", folder=tmp_path)
    assert (web.view.repo, web.view.branch) == (str((tmp_path / "shop").resolve()), "web")
    for _ in range(2):
        receipts = broker.broadcast(main.id, "I renamed User", id="news")
    assert {each.mail.message.to for each in receipts} == {web.view.address, third.view.address}
    broker.limits(unread=1)
    broker.drain(third.id)
    with pytest.raises(OlaneError, match="is full"):
        broker.broadcast(main.id, "To all or none")
    assert len(broker.log()) == 2


def test_pruning_takes_only_old_acknowledged_mail_and_erases_its_text(broker, olane_home):
    broker.acknowledge("bob", [broker.send("ann", "bob", "forgettable").mail.id])
    broker.reply("bob", broker.send("ann", "bob", "Question").mail.id, "Unread answer")
    gone = broker.register(AgentCard.for_session("agent", "gone")).address
    broker.deregister(gone)
    assert broker.prune() == {"messages": 0, "sessions": 0}
    assert broker.prune(timedelta(0)) == {"messages": 1, "sessions": 1}
    assert texts(broker.log()) == ["Question", "Unread answer"]
    assert not any(b"forgettable" in path.read_bytes() for path in olane_home.iterdir())


def test_a_newer_file_is_refused_and_left_alone(broker, olane_home):
    broker.close()
    with closing(sqlite3.connect(path := olane_home / "agents.db")) as db:
        db.execute("PRAGMA user_version = 2")
    before = path.read_bytes()
    with pytest.raises(StoreError, match="format 2, and this Olane reads up to 1"):
        broker.sessions()
    assert path.read_bytes() == before


def test_many_can_make_the_file_at_once():
    def join(number):
        with Broker() as broker:
            return broker.mailbox(f"agent{number}").name

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(join, range(8))) == [f"agent{number}" for number in range(8)]


def test_a_sessions_log_has_its_mail_in_every_state_and_reads_no_other(broker):
    def steps_of_log():
        steps = []
        with broker._reading() as db:
            db.set_progress_handler(lambda: steps.append(1), 1)
            assert texts(broker.log(who="eve", last=4)) == ["1", "2", "3", "4"]
        return len(steps)

    broker.mailbox("eve")
    for text, ends in enumerate(["ann eve", "eve ann", "bob eve", "eve eve", "ann eve"]):
        broker.send(*ends.split(), str(text), id=f"m{text}")
    broker.acknowledge("eve", ["m2"])
    assert texts(broker.log(who="eve", thread="m2")) == ["2"]
    assert texts(broker.log(who="eve", after=broker.message("m3").position)) == ["4"]
    before = steps_of_log()
    for _ in range(50):
        broker.send("ann", "bob", "Other mail")
    assert steps_of_log() < before + 50
