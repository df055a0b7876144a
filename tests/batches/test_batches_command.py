"""What the command shows of a lane whose turn is in a batch."""

import json

from batches_support import answer_at_once

from terminal import olane


def test_run_and_lanes_say_that_it_is_in_a_batch_and_resume_goes_on(server):
    server.script = answer_at_once
    said = olane("run", "A1", "--model", "anthropic-batch", status=3).stderr
    assert "It waits for its model's reply. Its turn was queued for a batch." in said
    assert "A running host collects it." in said
    assert len(server.batches) == 1
    assert "Its turn was queued for a batch." in olane("lanes").stdout
    (lane,) = json.loads(olane("lanes", "--json").stdout)
    assert olane("resume", lane["id"]).stdout == "Done: A1\n"
    assert len(server.charges) == 1


def test_a_batch_that_a_closing_host_could_not_send_is_not_said_to_be_there(server, monkeypatch):
    server.script = answer_at_once
    with monkeypatch.context() as patch:
        patch.setenv("ANTHROPIC_API_KEY", "sk-ant-wrong-0123456789")
        said = olane("run", "A1", "--model", "anthropic-batch", status=3).stderr
    assert "A batch was not sent" in said
    assert "Check ANTHROPIC_API_KEY" in said
    assert "in a batch at Anthropic" not in said + olane("lanes").stdout
    (lane,) = json.loads(olane("lanes", "--json").stdout)
    olane("resume", lane["id"], status=3)
    assert olane("resume", lane["id"]).stdout == "Done: A1\n"
