"""`docs/examples/use_cases.py`, under a model that acts on what it is shown."""

import asyncio
import json
import runpy
import sqlite3
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from helpers import answers, until
from olane import Host, LaneNode
from olane.plugins.capabilities import Evaluate, Execute
from olane.records import Reply
from olane.testing import FunctionModel

example = SimpleNamespace(
    **runpy.run_path(Path(__file__).parents[1] / "docs/examples/use_cases.py")
)


def plan(intent, listed):
    """A generator of turns, which is sent the text of each answer."""

    def call(name, query, **params):
        if name in listed:
            return (yield [(name, params)])
        best = json.loads((yield [("search", {"query": query})]))["tools"][0]
        return (
            yield [
                ("use", {"address": best["address"], "method": best["method"], "params": params})
            ]
        )

    if "Onboard" in intent:
        company = intent.partition("customer ")[2].partition(":")[0]
        account = yield from call("create_account", "create account", company=company)
        yield from call("send_welcome_email", "welcome email", account=account)
        yield from call("assign_manager", "assign CSM", account=account)
    elif "health" in intent:
        yield [("alert", {"message": (yield [("api_health", {})])})]
    elif "lead" in intent:
        score = int((yield [("score_lead", {"employees": 800})]))
        yield [
            (
                "route_lead",
                {"company": "Initech", "team": "enterprise" if score >= 50 else "starter"},
            )
        ]
    elif "specialists analyse" in intent:
        subjects = [name for name in ("churn", "revenue", "support") if f"o://{name}:" in intent]
        steps = [
            {"id": name, "intent": f"Study {name}", "node": f"o://{name}"} for name in subjects
        ]
        joined = yield [
            (
                "multiple_step",
                {"steps": [*steps, {"id": "report", "intent": "Report", "needs": subjects}]},
            )
        ]
        yield json.loads(joined)["report"]["result"]
    elif "Report" in intent:
        yield f"A report on {intent.count('is fine')} findings."
    elif "Study" in intent:
        yield f"{intent.split()[-1]} is fine"
    yield "Done."


def respond(conversation):
    if "plan" not in conversation.cache:
        conversation.cache["plan"] = plan(
            conversation.messages[0].text, {spec.name for spec in conversation.tools}
        )
        return next(conversation.cache["plan"])
    return conversation.cache["plan"].send(conversation.messages[-1][0].text)


@pytest.fixture
async def app():
    async with Host(store="memory:", model=FunctionModel(respond)) as host:
        office, agent = (
            await host.start(example.BackOffice()),
            await host.start(LaneNode("o://agent")),
        )
        yield SimpleNamespace(host=host, agent=agent, done=office.done)


def model_calls(lane):
    return sum(isinstance(message, Reply) for message in lane.state.conversation.messages)


async def test_a_workflow_finds_its_tools_and_the_next_one_has_learned_them(app):
    first, second = (
        await example.onboard(app.agent, "Acme"),
        await example.onboard(app.agent, "Globex"),
    )

    assert app.done[:4] == [
        "account for Acme",
        "welcome to ACC-1",
        "manager for ACC-1",
        "account for Globex",
    ]
    assert (model_calls(first), model_calls(second)) == (7, 4)


async def test_a_monitor_alerts_again_and_again(app):
    await example.monitor(app.host, app.agent, every=timedelta(seconds=1))
    await until(lambda: len(app.done) >= 2)
    assert set(app.done) == {"alert: 503 Service Unavailable"}


async def test_a_lead_that_arrives_twice_is_routed_once(app):
    await asyncio.gather(
        *(example.on_new_lead(app.agent, "7", "Initech, 800 staff") for _ in range(2))
    )
    assert app.done == ["Initech to enterprise"]


async def test_three_specialists_are_coordinated(app):
    lane = await example.coordinate(app.host, app.agent)
    assert (lane.result, len(lane.state.children)) == ("A report on 3 findings.", 4)


async def test_the_email_capability_sends_once_approved(play):
    outbox, update = example.Outbox(), {"recipient": "team", "subject": "Status", "body": "Fine."}
    lane = await play([[("email", update)], "Sent."], capabilities=[Evaluate(), Execute(), outbox])
    assert not outbox.sent
    await lane.approve()
    assert ((await lane.wait()).result, outbox.sent) == ("Sent.", [example.Update(**update)])


async def test_the_database_capability_reads_keeps_its_rows_and_cannot_write(host, play):
    queries = [
        ("query", {"sql": "SELECT n FROM t WHERE n > ?", "values": [1]}),
        ("query", {"sql": "DROP TABLE t"}),
    ]
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript("CREATE TABLE t (n); INSERT INTO t VALUES (1), (2)")
        capabilities = [Evaluate(), Execute(), example.DatabaseQuery(database)]
        lane = await play([queries, "Done."], capabilities=capabilities, reach=["o://lane/put"])

    found, refused = answers(lane)
    assert await host.use("o://lane", "get", {"key": json.loads(found)["kept_as"]}) == [[2]]
    assert refused == "not authorized"
