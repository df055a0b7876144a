import random
import signal
import sys
import time
from pathlib import Path

import pytest
from agents_support import until

WORKER = Path(__file__).with_name("agents_crash_worker.py")


@pytest.mark.parametrize(
    ("senders", "each", "kills"),
    [(2, 300, 4), pytest.param(8, 5000, 80, marks=pytest.mark.outside)],
)
def test_every_accepted_message_is_there_once_and_in_order(
    broker, start_process, tmp_path, senders, each, kills
):
    """Senders retry by id, inboxes fill up, and both ends are killed at random as they work."""
    readers, chance = ["reader0", "reader1"], random.Random(5)
    writers = [f"sender{number}" for number in range(senders)]
    broker.limits(unread=each // 10)

    def start(name):
        broker.mailbox(name)
        (tmp_path / name).touch()
        return start_process(sys.executable, WORKER, name, tmp_path / name, str(each), "2")

    def kill_at_work(name):
        process, size = running[name], (tmp_path / name).stat().st_size
        until(lambda: (tmp_path / name).stat().st_size > size or not at_work(name), 120)
        time.sleep(chance.uniform(0, 0.02))
        process.kill()
        assert process.wait() in (0, -signal.SIGKILL)
        running[name] = start(name)
        return process.returncode != 0

    def at_work(name):
        return any(running[one].poll() is None for one in (writers if name in readers else [name]))

    running = {name: start(name) for name in writers + readers}
    killed = sum(kill_at_work(chance.choice(list(running))) for _ in range(kills))
    assert [running[name].wait(300) for name in writers] == [0] * senders
    until(lambda: not any(broker.session(name).unread for name in readers))

    log = broker.log()
    print(f"{len(log)} messages, {killed} kills")
    assert killed
    assert len(log) == senders * each
    assert all(mail.text == f"Text of {mail.id}" and mail.state == "acknowledged" for mail in log)
    for name in writers:
        sent = [mail.id for mail in log if mail.sender_name == name]
        assert sent == [f"{name}.{number}" for number in range(each)]
    for name in readers:
        expected = [mail.id for mail in log if mail.recipient_name == name]
        first_seen = dict.fromkeys((tmp_path / name).read_text().split())
        assert first_seen.keys() >= set(expected)
