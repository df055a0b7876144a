"""The programs in `docs/examples/`, each as a process. Their model is the real SDK's."""

import json
import subprocess
import sys
from pathlib import Path

from applications_support import PDF

from fake_anthropic import text, turn, use

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def run(name, *words, folder, typed=""):
    command = [sys.executable, EXAMPLES / name, *words]
    done = subprocess.run(command, cwd=folder, input=typed, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_order_workflow_keeps_an_edited_approval_through_a_kill(tmp_path):
    assert '"cents":4500' in run("order_workflow.py", "A17", folder=tmp_path).stdout
    command = [sys.executable, EXAMPLES / "order_workflow.py", "A17", "4000"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as victim:
        assert victim.stdout.readline() == "Booking the courier.\n"
        victim.kill()
    for _ in range(2):
        done = run("order_workflow.py", "A17", folder=tmp_path)
        assert done.stdout.endswith("Receipt(cents=4000, parcel='P-A17')\n")
    sent = sorted(path.read_text() for path in (tmp_path / "sent").iterdir())
    assert sent == ["charge A17 4000", "reserve A17", "ship A17"]


def test_an_invoice_is_read_from_a_pdf_and_checked_once(tmp_path, api):
    (tmp_path / "invoice.pdf").write_bytes(PDF)
    lines = [{"description": "Teapot", "cents": 1000}, {"description": "Tax", "cents": 250}]
    invoice = {"number": "A17", "date": "2030-01-31", "lines": lines, "total_cents": 1250}
    misread = invoice | {"lines": lines[:1]}
    api.script = [turn(use("final_answer", misread)), turn(use("final_answer", invoice))]
    first = run("invoice_extraction.py", "invoice.pdf", folder=tmp_path)
    assert "Line(description='Tax', cents=250)], total_cents=1250)" in first.stdout
    assert "So far: {'number'" in first.stderr
    assert "document" in [block["type"] for block in api.told(0)]
    assert "The lines add up to 1000" in api.told(1)[0]["content"]
    assert run("invoice_extraction.py", "invoice.pdf", folder=tmp_path).stdout == first.stdout
    assert len(api.requests) == 2


def test_the_support_agents_hand_over_and_keep_to_their_guardrails(tmp_path, api):
    api.script = [
        turn(use("handoff", {"to": "o://billing"})),
        turn(use("refund", {"order_id": "A17", "cents": 1250})),
        turn(text("I have refunded one charge.")),
        turn(text("We guarantee it.")),
        turn(text("You are welcome.")),
    ]
    typed = ["My card is 4111 1111 1111 1111.", "A17 was charged twice.", "y", "Sure?", "Thanks."]
    done = run("support_agents.py", folder=tmp_path, typed="\n".join(typed))
    assert done.stdout.splitlines() == [
        "Please do not send card numbers here.",
        'Allow refund {"order_id":"A17","cents":1250}? [y/n] I have refunded one charge.',
        "A colleague will answer that by email.",
        "You are welcome.",
    ]
    sent = json.dumps(api.requests)
    assert ("4111" in sent, "guarantee" in sent) == (False, False)
    assert "Refunded 1250 cents." in json.dumps(api.requests[-1])
