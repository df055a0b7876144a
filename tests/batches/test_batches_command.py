"""What the command shows of a lane whose turn is in a batch."""

import json

from batches_support import answer_at_once

from terminal import olane


def test_run_and_lanes_say_that_it_is_in_a_batch_and_resume_goes_on(server):
    server.script = answer_at_once
    said = olane("run", "A1", "--model", "anthropic-batch", status=3).stderr
    assert "It waits for its model's reply. Its turn is in a batch at Anthropic." in said
    assert "A running host collects it." in said
    assert len(server.batches) == 1
    assert "Its turn is in a batch at Anthropic." in olane("lanes").stdout
    (lane,) = json.loads(olane("lanes", "--json").stdout)
    assert olane("resume", lane["id"]).stdout == "Done: A1\n"
    assert len(server.charges) == 1
