"""The bridge, with the official clients on real sockets."""

import asyncio
import json
import os
import shutil
import sys
import uuid
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from pathlib import Path

import pytest

from helpers import Gate, until
from olane import (
    Call,
    ErrorCode,
    Host,
    LaneNode,
    LaneStatus,
    Middleware,
    Node,
    OlaneError,
    Policy,
    tool,
)
from olane.plugins import a2a as bridge
from olane.plugins.agents import Broker, InboxMessage
from olane.plugins.capabilities.configure import Configurable, Setting
from olane.plugins.retention import delete, erase_scope
from olane.plugins.viewer.serving import listening, running
from olane.records import Notice
from olane.testing import FunctionModel, ScriptedModel

httpx = pytest.importorskip("httpx")
types = pytest.importorskip("a2a.types")
errors = pytest.importorskip("a2a.utils.errors")
clients = pytest.importorskip("a2a.client")

TOKENS = {"one": "token-of-the-first-caller", "two": "token-of-the-second-caller"}
TURNS = {
    "Say it.": "It is said.",
    "Block.": [("block", {})],
    "Refund.": [("refund", {})],
    "Ask.": [("choose", {})],
}


def think(conversation):
    last = conversation.messages[-1]
    if not isinstance(last, Notice):
        return f"Got {last[0].text}"
    if last.text == "Fail.":
        raise OlaneError("It went wrong.")
    told = [each.text for each in conversation.messages if isinstance(each, Notice)]
    return TURNS.get(last.text) or " | ".join(told)


class Shop(LaneNode):
    """Sells teapots."""

    refunds = 0

    @tool(requires_approval=True)
    async def refund(self) -> str:
        """Give money back."""
        self.refunds += 1
        return "refunded"

    @tool(read_only=True)
    async def choose(self, call: Call) -> str:
        return await call.ask("Which colour?") + " " + await call.ask("Which size?")


@pytest.fixture
def gate():
    return Gate(read_only=True)


@pytest.fixture
async def host(gate):
    async with Host(model=FunctionModel(think)) as host:
        await host.start(Shop("o://shop", tools=[gate.tool]))
        yield host


@pytest.fixture
async def url(host):
    async with bridge.serve(host, "o://shop", tokens=TOKENS) as url:
        yield url


@pytest.fixture
async def connect():
    async with AsyncExitStack() as stack:

        async def connect(url, caller="one", **config):
            headers = {"authorization": f"Bearer {TOKENS[caller]}"}
            http = await stack.enter_async_context(httpx.AsyncClient(headers=headers, timeout=60))
            config = clients.ClientConfig(httpx_client=http, **config)
            return await clients.create_client(url, config)

        yield connect


@pytest.fixture
async def client(url, connect):
    return await connect(url, streaming=False)


def asking(text=None, **fields):
    usual = {"message_id": str(uuid.uuid4()), "parts": [{"text": text}], "role": "ROLE_USER"}
    return types.SendMessageRequest(message=usual | fields)


async def send(client, text=None, **fields):
    (response,) = [each async for each in client.send_message(asking(text, **fields))]
    return response.task


def state(task):
    return types.TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()


def answer(task):
    return task.artifacts[0].parts[0].text


async def test_the_card_is_at_both_paths_and_only_a_caller_sees_the_tools(url, client):
    async with httpx.AsyncClient(base_url=url, timeout=60) as http:
        card = (await http.get("/.well-known/agent-card.json")).json()
        assert (await http.get("/.well-known/agent.json")).json() == card
    assert (card["name"], card["description"], card["url"]) == ("shop", "Sells teapots.", url)
    assert url.startswith("http://127.0.0.1:")
    assert "refund" not in json.dumps(card)
    whole = await client.get_extended_agent_card(types.GetExtendedAgentCardRequest())
    assert {each.id for each in whole.skills} == {"shop", "refund", "choose", "block"}


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer wrong", f"Basic {TOKENS['one']}"])
async def test_nothing_runs_without_a_token(host, url, header):
    body = {"jsonrpc": "2.0", "id": 1, "method": "ListTasks"}
    async with httpx.AsyncClient(timeout=60) as http:
        response = await http.post(url, json=body, headers={"authorization": header})
    assert response.status_code == 401


@pytest.fixture
async def listened_to(host, monkeypatch):
    """The URL of an agent whose model speaks only once a client follows its task."""
    from olane.plugins.a2a._lanes import LaneTasks

    followed, updates = asyncio.Event(), LaneTasks.updates

    async def noting(self, task_id):
        async with aclosing(updates(self, task_id)) as stream:
            async for update in stream:
                followed.set()
                yield update

    async def late(conversation):
        await followed.wait()
        return think(conversation)

    monkeypatch.setattr(LaneTasks, "updates", noting)
    async with bridge.serve(host, "o://shop", tokens=TOKENS, model=FunctionModel(late)) as url:
        yield url


async def test_a_task_streams_its_answer_and_is_a_lane(host, listened_to, connect):
    client = await connect(listened_to)
    first, *chunks, last = [each async for each in client.send_message(asking("Say it."))]
    assert (state(first.task), state(last.status_update)) == ("working", "completed")
    chunks = [each.artifact_update for each in chunks]
    assert [each.artifact.parts[0].text for each in chunks] == ["It", " is", " said.", ""]
    assert [each.append for each in chunks] == [False, True, True, True]
    assert chunks[-1].last_chunk
    lane = await host.lanes.load(first.task.id)
    assert (lane.state.start.caller, lane.scope) == ("o://a2a/one", {"a2a": "one"})


async def test_cancel_stops_the_lane_and_ends_the_stream(host, url, connect, gate):
    client = await connect(url)
    stream = client.send_message(asking("Block."))
    task = (await anext(stream)).task
    await gate.entered.wait()
    for _ in range(2):
        assert state(await client.cancel_task(types.CancelTaskRequest(id=task.id))) == "canceled"
    assert [state(each.status_update) async for each in stream] == ["canceled"]
    assert (await host.lanes.load(task.id)).status is LaneStatus.CANCELLED


async def test_a_task_outlives_its_connection_and_can_be_subscribed_to(url, connect, gate):
    client = await connect(url)
    stream = client.send_message(asking("Block."))
    task = (await anext(stream)).task
    await stream.aclose()
    again = client.subscribe(types.SubscribeToTaskRequest(id=task.id))
    assert state((await anext(again)).task) == "working"
    gate.opened.set()
    assert state([each async for each in again][-1].status_update) == "completed"


async def test_questions_are_input_required_and_an_answer_sent_twice_counts_once(client):
    task = await send(client, "Ask.")
    assert (state(task), task.status.message.parts[0].text) == ("input_required", "Which colour?")
    for _ in range(2):
        task = await send(client, "blue", task_id=task.id, message_id="colour")
        assert task.status.message.parts[0].text == "Which size?"
    assert answer(await send(client, "large", task_id=task.id)) == "Got blue large"
    with pytest.raises(errors.UnsupportedOperationError, match="has ended"):
        await send(client, "more", task_id=task.id)
    with pytest.raises(errors.TaskNotCancelableError):
        await client.cancel_task(types.CancelTaskRequest(id=task.id))


async def test_an_answer_sent_again_after_a_restart_counts_once_and_middleware_holds(
    connect,
):
    @asynccontextmanager
    async def server():
        async with Host(model=FunctionModel(think)) as host:
            await host.start(Shop("o://shop"))
            options = {"tokens": TOKENS, "middleware": [Middleware()]}
            async with bridge.serve(host, "o://shop", **options) as url:
                yield await connect(url, streaming=False)

    async with server() as client:
        task = await send(client, "Ask.")
        await send(client, "blue", task_id=task.id, message_id="colour")
    async with server() as client:
        task = await send(client, "blue", task_id=task.id, message_id="colour")
        assert task.status.message.parts[0].text == "Which size?"
        assert answer(await send(client, "large", task_id=task.id)) == "Got blue large"


async def half_answered(host, client):
    task = await send(client, "Ask.")
    await send(client, "blue", task_id=task.id)
    assert (await host.store.usage())["values"] == 1
    return task


async def test_erasing_a_callers_scope_leaves_nothing_of_its_answers(host, client):
    await half_answered(host, client)
    await erase_scope(host, {"a2a": "one"})
    assert (await host.store.usage())["values"] == 0


async def test_a_task_that_has_ended_keeps_nothing_beside_its_lane(host, client):
    task = await half_answered(host, client)
    assert state(await send(client, "large", task_id=task.id)) == "completed"
    assert (await host.store.usage())["values"] == 0


async def test_the_next_server_forgets_the_answers_of_a_deleted_task(host, client, connect):
    task = await half_answered(host, client)
    await (await host.lanes.load(task.id)).cancel()
    await delete(host, task.id)
    async with bridge.serve(host, "o://shop", tokens=TOKENS) as url:
        await send(await connect(url, streaming=False), "Say it.")
    assert (await host.store.usage())["values"] == 0


async def test_a_client_is_not_asked_for_a_setting_that_a_person_must_supply(connect):
    class Mail(Configurable):
        settings = {"server": Setting("Where mail goes.", ask=True)}

    model = ScriptedModel([[("configure", {"address": "o://mail"})], "Done."])
    async with Host(model=model) as host:
        await host.start(Mail("o://mail"))
        await host.start(LaneNode("o://shop"))
        async with bridge.serve(host, "o://shop", tokens=TOKENS) as url:
            client = await connect(url, streaming=False)
            task = await send(client, "Send it.")
            assert state(task) == "auth_required"
            with pytest.raises(errors.UnsupportedOperationError):
                await send(client, "mail.example", task_id=task.id)


async def test_a_client_cannot_approve_and_its_stream_goes_on_once_the_owner_has(
    host, url, client, connect
):
    task = await send(client, "Refund.")
    assert state(task) == "auth_required"
    for parts in ([{"text": "approved"}], [{"text": '{"approved": true}'}]):
        with pytest.raises(errors.UnsupportedOperationError, match="cannot approve"):
            await send(client, parts=parts, task_id=task.id)
    assert host.nodes["o://shop"].refunds == 0
    stream = (await connect(url)).subscribe(types.SubscribeToTaskRequest(id=task.id))
    await anext(stream)
    await (await host.lanes.load(task.id)).approve()
    assert state([each async for each in stream][-1].status_update) == "completed"
    assert host.nodes["o://shop"].refunds == 1


@pytest.mark.parametrize(("decision", "why"), [("deny", "denies intent"), ("ask", "an approval")])
async def test_a_policy_on_intents_holds_for_a_client(connect, decision, why):
    class Picky(Policy):
        name = "picky"

        async def check(self, call):
            seen.append((call.lane, call.address, call.method, call.arguments))
            return decision if call.arguments == {"intent": "Refund."} else None

    seen = []
    async with Host(model=FunctionModel(think), plugins=[Picky()]) as host:
        await host.start(Shop("o://shop"))
        async with bridge.serve(host, "o://shop", tokens=TOKENS) as url:
            client = await connect(url, streaming=False)
            with pytest.raises(errors.InvalidParamsError, match=why):
                await send(client, "Refund.")
            assert seen == [(None, "o://shop", "intent", {"intent": "Refund."})]
            assert await host.lanes.list() == []
            assert answer(await send(client, "Say it.")) == "It is said."


async def test_a_question_to_a_session_is_not_the_clients_to_answer(connect):
    with Broker() as broker:
        broker.mailbox("expert")
    model = ScriptedModel([[("ask", {"to": "expert", "question": "Which?"})], "Done."])
    async with Host(model=model) as host:
        await host.start(LaneNode("o://shop"))
        async with bridge.serve(host, "o://shop", tokens=TOKENS, reach=["o://agents/ask"]) as url:
            client = await connect(url, streaming=False, polling=True)
            task = await send(client, "Go.")
            assert (await (await host.lanes.load(task.id)).wait()).waiting_on[0].kind == "answer"
            assert state(await client.get_task(types.GetTaskRequest(id=task.id))) == "working"
            with pytest.raises(errors.UnsupportedOperationError):
                await send(client, "This.", task_id=task.id)


async def test_a_caller_sees_only_its_own_tasks_and_contexts(host, url, client, connect):
    mine, other = await send(client, "secret"), await connect(url, "two", streaming=False)
    waiting = await send(client, "Ask.")
    applications = await host.nodes["o://shop"].run("Say it.")
    for task_id in (mine.id, waiting.id, mine.metadata["cid"], applications.id):
        for attempt in (
            other.get_task(types.GetTaskRequest(id=task_id)),
            other.cancel_task(types.CancelTaskRequest(id=task_id)),
            send(other, "blue", task_id=task_id),
        ):
            with pytest.raises(errors.TaskNotFoundError):
                await attempt
    assert not (await other.list_tasks(types.ListTasksRequest())).tasks
    assert answer(await send(other, "next", context_id=mine.context_id)) == "next"
    assert answer(await send(client, "next", context_id=mine.context_id)) == "secret | next"


async def test_tasks_are_listed_by_page_context_and_state(client):
    tasks = [await send(client, text) for text in ("a", "Fail.", "Ask.")]
    assert "It went wrong" in tasks[1].status.message.parts[0].text

    async def listed(**query):
        return await client.list_tasks(types.ListTasksRequest(**query))

    first = await listed(page_size=2)
    second = await listed(page_size=2, page_token=first.next_page_token)
    assert (first.total_size, second.next_page_token) == (3, "")
    assert [each.id for each in (*first.tasks, *second.tasks)] == [t.id for t in tasks[::-1]]
    for task in tasks:
        for query in ({"context_id": task.context_id}, {"status": task.status.state}):
            assert [each.id for each in (await listed(**query)).tasks] == [task.id]


async def test_a_message_sent_twice_is_one_task(host, client):
    first, second = [await send(client, "Say it.", message_id="m") for _ in range(2)]
    assert first == second
    assert len(await host.lanes.list()) == 1
    with pytest.raises(errors.InvalidParamsError, match="another message"):
        await send(client, "Other.", message_id="m")


async def test_parts_become_text_or_a_clear_error(client):
    data = {"data": {"struct_value": {"n": 3}}}
    assert answer(await send(client, parts=[{"text": "See"}, data])) == 'See\n{"n":3}'
    with pytest.raises(errors.InvalidParamsError, match="is empty"):
        await send(client, parts=[{"raw": b""}])
    with pytest.raises(errors.InvalidParamsError, match="intent must be text"):
        await send(client, " ")


@pytest.mark.parametrize(
    "value", [{"n": [1, 2.5, None]}, 2**53 + 1, 10**400, json.loads("[" * 150 + "]" * 150)]
)
def test_a_result_never_changes_on_its_way(value):
    from olane.plugins.a2a._parts import part_of, value_of

    part = part_of(value)
    assert (json.loads(part.text) if part.text else value_of(part)) == value


async def test_a_client_of_the_older_protocol_works(url):
    message = {"messageId": "m", "role": "user", "parts": [{"kind": "text", "text": "Say it."}]}
    body = {"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": {"message": message}}
    headers = {"authorization": f"Bearer {TOKENS['one']}"}
    async with httpx.AsyncClient(headers=headers, timeout=60) as http:
        task = (await http.post(url, json=body)).json()["result"]
    assert task["status"]["state"] == "completed"
    assert task["artifacts"][0]["parts"] == [{"kind": "text", "text": "It is said."}]


async def test_a_task_survives_a_restart(connect):
    @asynccontextmanager
    async def started():
        async with Host(model=FunctionModel(think)) as host:
            await host.start(Shop("o://shop"))
            async with bridge.serve(host, "o://shop", tokens=TOKENS) as url:
                yield await connect(url, streaming=False)

    async with started() as client:
        task = await send(client, "blue", task_id=(await send(client, "Ask.")).id)
    async with started() as client:
        assert answer(await send(client, "small", task_id=task.id)) == "Got blue small"


async def test_mistakes_in_the_set_up_are_named(host):
    class Guarded(LaneNode):
        async def intent(self, intent: str) -> None: ...

    await host.start(Guarded("o://guarded"))
    await host.start(Node("o://plain"))
    for agent, options, words in [
        ("o://shop", {"tokens": {}}, "tokens must"),
        ("o://shop", {"tokens": {"one": "short"}}, "16 or more"),
        ("o://shop", {"tokens": {"a": "x" * 16, "b": "x" * 16}}, "one token"),
        ("o://shop", {"interface": "127.0.0.2"}, "give the URL"),
        ("o://shpo", {}, "Did you mean o://shop"),
        ("o://plain", {}, "takes no intents"),
        ("o://guarded", {}, "overrides intent"),
    ]:
        with pytest.raises(OlaneError, match=words):
            await bridge.serve(host, agent, **{"tokens": TOKENS} | options).__aenter__()


class TestSession:
    @pytest.fixture
    def broker(self):
        with Broker() as broker:
            broker.mailbox("api")
            yield broker

    @pytest.fixture
    async def url(self, host, broker):
        async with bridge.serve(host, "api", tokens=TOKENS) as url:
            yield url

    async def test_a_task_is_mail_and_the_reply_is_its_answer(self, broker, url, connect):
        client = await connect(url)
        stream = client.send_message(asking("Which port?"))
        task = (await anext(stream)).task
        assert state(task) == "submitted"
        (mail,) = broker.inbox("api")
        assert (mail.sender_name, mail.text) == ("a2a.one", "Which port?")
        broker.mark_shown("api", [mail.id])
        assert state((await anext(stream)).status_update) == "working"
        broker.reply("api", mail.id, "8080")
        made, last = [each async for each in stream]
        assert made.artifact_update.artifact.parts[0].text == "8080"
        assert state(last.status_update) == "completed"
        assert not broker.inbox("a2a.one")
        assert (await client.list_tasks(types.ListTasksRequest())).tasks[0].id == task.id
        with pytest.raises(errors.TaskNotFoundError):
            await (await connect(url, "two")).get_task(types.GetTaskRequest(id=task.id))

    async def test_a_session_can_ask_back(self, broker, url, connect):
        client = await connect(url, streaming=False, polling=True)
        task, (mail,) = await send(client, "Deploy."), broker.inbox("api")
        question = {"id": "q", "from": mail.message.to, "to": "a2a.one", "correlationId": task.id}
        question["parts"] = [{"kind": "text", "text": "Where?"}]
        question["task"] = {"id": task.id, "state": "input-required"}
        broker.deliver(InboxMessage.from_json(question))
        assert state(await client.get_task(types.GetTaskRequest(id=task.id))) == "input_required"
        await send(client, "Staging.", task_id=task.id)
        broker.reply("api", broker.inbox("api")[-1].id, "Deployed.")
        task = await client.get_task(types.GetTaskRequest(id=task.id))
        assert (answer(task), len(task.history)) == ("Deployed.", 3)

    @pytest.mark.parametrize("seen", [False, True])
    async def test_cancel_withdraws_the_mail_or_tells_the_session(self, broker, url, connect, seen):
        client = await connect(url, streaming=False, polling=True)
        task = await send(client, "Deploy.")
        if seen:
            broker.drain("api")
        assert state(await client.cancel_task(types.CancelTaskRequest(id=task.id))) == "canceled"
        assert ["canceled" in mail.text for mail in broker.inbox("api")] == [True] * seen


class TestRemoteAgent:
    @pytest.fixture
    async def near(self):
        async with Host(store="memory:") as near:
            yield near

    @pytest.fixture
    async def far(self, near, url):
        return await near.start(bridge.RemoteAgent("o://far", url, token=TOKENS["one"]))

    async def test_a_lane_uses_it_as_a_tool_and_answers_its_questions(self, near, far):
        def relay(conversation):
            last = conversation.messages[-1]
            if isinstance(last, Notice):
                return [("send", {"message": "Ask."})]
            told = json.loads(last[0].text)
            if told["state"] == "input-required":
                return [("send", {"message": told["text"][6:-1], "task_id": told["task_id"]})]
            return told["text"]

        agent = await near.start(LaneNode("o://agent"))
        lane = await agent.run("Go.", model=FunctionModel(relay))
        assert lane.result == "Got colour size"
        assert "Sells teapots." in lane.state.setup.system

    async def test_cancelling_the_lane_cancels_the_remote_task(self, host, near, far, gate):
        named, send_message = asyncio.Event(), far._client.send_message

        async def noting(*arguments, **options):
            async with aclosing(send_message(*arguments, **options)) as responses:
                async for response in responses:
                    yield response
                    named.set()

        far._client.send_message = noting
        agent = await near.start(LaneNode("o://agent"))
        lane = await agent.submit("Go.", model=ScriptedModel([[("send", {"message": "Block."})]]))
        await gate.entered.wait()
        await named.wait()  # only a task whose id has come back can be cancelled
        (remote,) = host.lanes.active_lanes
        await lane.cancel()
        await until(lambda: remote.status is LaneStatus.CANCELLED)

    async def test_a_failure_is_an_error_and_an_approval_is_a_state(self, near, far):
        with pytest.raises(OlaneError, match=r"is failed.*It went wrong"):
            await near.use("o://far", "send", {"message": "Fail."})
        told = await near.use("o://far", "send", {"message": "Refund."})
        assert told["state"] == "auth-required"
        assert await near.use("o://far", "get_task", {"task_id": told["task_id"]}) == told

    async def test_a_lost_agent_is_an_unknown_outcome_and_then_unreachable(self, host, near, gate):
        async with bridge.serve(host, "o://shop", tokens=TOKENS) as url:
            await near.start(bridge.RemoteAgent("o://far", url, token=TOKENS["one"]))
            agent = await near.start(LaneNode("o://agent"))
            model = ScriptedModel([[("send", {"message": "Block."})]])
            lane = await agent.submit("Go.", model=model)
            await gate.entered.wait()
        assert (await lane.wait()).waiting_on[0].kind == "outcome"
        with pytest.raises(OlaneError) as caught:
            await near.use("o://far", "send", {"message": "Say it."})
        assert caught.value.code is ErrorCode.FAILED_TO_DIAL_TARGET

    async def test_a_wrong_token_is_named_and_not_shown(self, near, url):
        await near.start(bridge.RemoteAgent("o://far", url, token="a-wrong-token"))
        with pytest.raises(OlaneError, match=r"^o://far refused the token\.$"):
            await near.use("o://far", "send", {"message": "Say it."})

    async def test_a_card_cannot_send_the_token_elsewhere(self, near, url):
        from starlette.responses import JSONResponse

        async with httpx.AsyncClient(timeout=60) as http:
            card = (await http.get(f"{url}/.well-known/agent-card.json")).json()
        with listening("127.0.0.1", 0) as listener:
            copy = f"http://127.0.0.1:{listener.getsockname()[1]}"
            async with running(JSONResponse(card), listener):
                with pytest.raises(OlaneError, match="If you trust it"):
                    await near.start(bridge.RemoteAgent("o://far", copy))

    @pytest.mark.parametrize("streaming", [False, True])
    async def test_an_agent_built_on_the_sdks_own_server(self, near, streaming):
        """Its card is at the older path alone."""
        from a2a.helpers import new_task_from_user_message
        from a2a.server.agent_execution import AgentExecutor
        from a2a.server.request_handlers import DefaultRequestHandler
        from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
        from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
        from starlette.applications import Starlette

        from olane.plugins.a2a._parts import part_of
        from olane.plugins.a2a._server import _card

        class Shouter(AgentExecutor):
            async def execute(self, context, queue):
                await queue.enqueue_event(new_task_from_user_message(context.message))
                task = TaskUpdater(queue, context.task_id, context.context_id)
                await task.start_work()
                await asyncio.sleep(0.1)
                await task.add_artifact([part_of(context.get_user_input().upper()), part_of([1])])
                await task.complete()

            cancel = None

        with listening("127.0.0.1", 0) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            card = _card("shouter", "Shouts.", url, [])
            card.capabilities.streaming = streaming
            handler = DefaultRequestHandler(Shouter(), InMemoryTaskStore(), card)
            routes = create_agent_card_routes(card, card_url="/.well-known/agent.json")
            async with running(
                Starlette(routes=routes + create_jsonrpc_routes(handler, "/")), listener
            ):
                await near.start(bridge.RemoteAgent("o://far", url))
                told = await near.use("o://far", "send", {"message": "hello"})
            await handler.aclose()
        assert (told["state"], told["text"], told["data"]) == ("completed", "HELLO", [[1]])


@pytest.mark.outside
async def test_the_command_serves_a_file(connect, tmp_path):
    file = tmp_path / "tools.py"
    file.write_text(
        "from olane import hookimpl, tool\nfrom olane.testing import ScriptedModel\n"
        "@tool\ndef nothing() -> None: ...\n"
        "@hookimpl\ndef olane_models(): return {'scripted': lambda _: ScriptedModel(['Hello.'])}"
    )
    command = ["-m", "olane.plugins.cli", "a2a", "--tools", file, "--model", "scripted", "--json"]
    environment = os.environ | {"OLANE_A2A_TOKEN": TOKENS["one"]}
    server = await asyncio.create_subprocess_exec(
        sys.executable, *command, env=environment, stdout=-1, stderr=-1
    )
    try:
        told = json.loads(await server.stdout.readline())
        assert told["token"] is None
        assert answer(await send(await connect(told["url"], streaming=False), "Hi.")) == "Hello."
    finally:
        server.terminate()
        _, complaints = await server.communicate()
    assert (server.returncode, complaints) == (0, b"")


@pytest.mark.outside
async def test_the_javascript_client_reads_the_card_streams_and_cancels(
    host, listened_to, tmp_path
):
    async def run(*command):
        environment = os.environ | {"TOKEN": TOKENS["one"]}
        child = await asyncio.create_subprocess_exec(
            *command, cwd=tmp_path, env=environment, stdout=-1
        )
        printed, _ = await child.communicate()
        assert child.returncode == 0
        return printed

    await run(
        "npm", "install", "--prefix", ".", "--ignore-scripts", "--no-audit", "@a2a-js/sdk@1.3.0"
    )
    script = shutil.copy(Path(__file__).with_name("a2a_client.mjs"), tmp_path)
    told = json.loads(await run("node", script, listened_to))
    assert "refund" in told["skills"]
    assert (told["chunks"], told["streamed"]) == (
        ["It", " is", " said.", ""],
        "TASK_STATE_COMPLETED",
    )
    assert told["state"] == told["last"] == "TASK_STATE_CANCELED"
    assert (await host.lanes.load(told["id"])).status is LaneStatus.CANCELLED
