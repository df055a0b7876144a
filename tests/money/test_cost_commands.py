"""Fallback and dollars at the command line."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from terminal import olane

TOOLS = """
from olane import ModelError, Price, hookimpl, tool
from olane.records import Reply, ToolCall, Usage
from olane.testing import FunctionModel

def turn(conversation):
    calls = (ToolCall("c", "pay", "{}"),) if len(conversation.messages) == 1 else ()
    return Reply("Done.", calls, usage=Usage(1000, 0))

def make(name, function, price):
    model = FunctionModel(function, name=name)
    model.price = price
    return lambda _: model

@hookimpl
def olane_models():
    return {
        "down": make("down", lambda _: ModelError("503", retry_after=0), Price(input=1, output=1)),
        "up": make("up", turn, Price(input=250, output=0)),
        "unpriced": make("unpriced", lambda _: Reply("Hi.", usage=Usage(7, 0)), None),
    }

@tool(requires_approval=True)
def pay():
    return "paid"
"""


@pytest.fixture
def tools(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    return "--tools", tmp_path / "tools.py"


def data(*words, **options):
    return json.loads(olane(*words, "--json", **options).stdout)


def test_a_fallback_order_resumes_in_another_process_and_its_cost_is_shown(tools):
    first_day = datetime.now(UTC).date()
    order = "--model", "down", "--model", "up"
    waiting = data("run", "Pay.", *tools, *order, "--cost-budget", "2", status=3)
    assert waiting["cost"] == "0.25"
    olane("approve", waiting["id"])
    assert ", $0.5000: olane show" in olane("resume", waiting["id"], *tools).stderr
    shown = " ".join(olane("show", waiting["id"]).stdout.split())
    assert "Model down | up Answered up (2)" in shown
    assert "Cost $0.5000 of a budget of $2" in shown

    unknown = data("run", "Hi.", *tools, "--model", "unpriced", "--scope", '"acme"')
    assert "unknown: a request to 'unpriced' has no price" in olane("show", unknown["id"]).stdout
    assert [each["cost"] for each in data("lanes")] == [None, "0.5"]

    stats = " ".join(olane("lanes", "--stats").stdout.split())
    assert "$0.5000 + unknown 2,007 all" in stats
    assert "MODEL $0.5000 2,000 up unknown 7 unpriced" in stats
    (name, costs), *others = data("lanes", "--stats", "--since", first_day).items()
    assert (name, others) == ("costs", [])
    assert [(each["scope"], each["cost"]) for each in costs["by_scope"]] == [
        (None, "0.5"),
        ("acme", None),
    ]
    assert data("lanes", "--stats", "--until", first_day - timedelta(1))["costs"]["by_day"] == []


def test_a_budget_ends_a_run_and_refuses_a_model_with_no_price(tools):
    spent = olane("run", "Pay.", *tools, "--model", "up", "--cost-budget", "0.1", status=1)
    assert "spent $0.25, and its cost_budget is $0.1." in spent.stderr
    refused = olane("run", "Hi.", *tools, "--model", "unpriced", "--cost-budget", "1", status=1)
    assert "prices.toml" in refused.stderr
