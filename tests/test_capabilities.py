"""Capabilities of one's own, sets of them, and prompts."""

import dataclasses

import pytest

from helpers import add, answers, types
from olane import (
    Capability,
    CapabilityResult,
    Host,
    LaneFailedError,
    LaneNode,
    Node,
    OlaneError,
    PromptLoader,
)
from olane.plugins.capabilities import Evaluate, Execute
from olane.plugins.prompts import JinjaPromptLoader
from olane.testing import ScriptedModel


@dataclasses.dataclass
class Mail:
    to: str


class Email(Capability):
    type = "email"
    description = "Send an email."
    parameters = Mail

    def __init__(self):
        self.sent = []

    async def run(self, call):
        self.sent.append(call.config)
        return CapabilityResult(result=f"Sent to {call.config.to}.")


def fixed(kind, result, **flags):
    async def run(self, call):
        return result(call) if callable(result) else result

    return type("Fixed", (Capability,), {"type": kind, "run": run, **flags})()


async def test_an_offered_capability_runs_inside_execute_in_order_with_the_tools(play):
    email = Email()
    calls = [("add", {"a": 1, "b": 1}), ("email", {"to": "team"}), ("email", {"to": 5})]
    lane = await play([calls, "Done."], [add], capabilities=[Evaluate(), Execute(), email])

    assert types(lane) == ["evaluate", "execute", "stop"]
    assert answers(lane) == ["2", "Sent to team.", "email(): 'to' must be a string, got 5."]
    assert email.sent == [Mail("team")]


async def test_a_mock_can_take_the_place_of_execute(host):
    mock = fixed("execute", CapabilityResult("stop", {"mocked": True}))
    node = await host.start(LaneNode("o://agent", tools=[add]))
    model = ScriptedModel([[("add", {"a": 1, "b": 1})]])
    lane = await host.lanes.create_lane("Go.", node, model=model, capabilities=[Evaluate(), mock])

    assert (await lane.execute()).result == {"mocked": True}
    assert types(lane) == ["evaluate", "stop"]
    assert all(call.result for call in lane.state.calls.values())


async def test_a_capability_chooses_the_next_one_and_the_model_is_told_its_result(play):
    first = fixed(
        "start_audit",
        CapabilityResult("audit", config={"year": 2026}),
        description="Audit.",
        parameters={"type": "object"},
    )
    second = fixed("audit", lambda call: CapabilityResult(result=f"{call.config['year']} is clean"))
    lane = await play(
        [[("start_audit", {})], "Done."], capabilities=[Evaluate(), Execute(), first, second]
    )

    assert types(lane) == ["evaluate", "execute", "audit", "stop"]
    assert "2026 is clean" in lane.state.conversation.messages[-2].text
    assert "audit" not in lane.state.tools


async def test_execute_runs_a_task_that_another_capability_chose(host, play):
    await host.start(Node("o://maths", tools=[add]))

    def choose(call):
        task = {"address": "o://maths", "method": "add", "params": {"a": 1, "b": 2}}
        steps = call.lane.sequence
        return (
            CapabilityResult("stop", steps[-1].result)
            if steps
            else CapabilityResult("execute", config={"task": task})
        )

    lane = await play([], capabilities=[fixed("evaluate", choose), Execute()], reach=["o://maths"])
    assert lane.result == 3


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        (CapabilityResult("evalute"), "Unknown capability 'evalute'. Did you mean evaluate?"),
        (CapabilityResult("stop", error="No luck."), "No luck."),
        ("just text", "not a CapabilityResult"),
        (lambda call: 1 / 0, "ZeroDivisionError"),
    ],
)
async def test_a_driving_capability_that_goes_wrong_fails_the_lane_by_name(play, outcome, message):
    with pytest.raises(LaneFailedError) as caught:
        await play([], capabilities=[fixed("evaluate", outcome, orchestrates=True)])
    assert message in caught.value.lane.error


async def test_a_filter_narrows_what_the_model_is_offered():
    async with Host(store="memory:", model=ScriptedModel(["Done."]), plugins=[Email()]) as host:
        node = await host.start(LaneNode("o://agent", tools=[add]))

        async def offered(*enabled):
            return set(
                (await node.run("Go.", enabled_capability_types=enabled or None)).state.tools
            )

        assert await offered() == {"add", "email", "read_result"}
        assert await offered("evaluate", "execute") == {"add", "read_result"}
        assert await offered("evaluate") == set()


class Saying(PromptLoader):
    def __init__(self, words):
        self.words = words

    async def load_prompt_for_type(self, type, params=None, provider=None):
        return f"{self.words} {type} {provider}"


async def test_the_nearest_loader_wins_and_cannot_lose_the_intent_or_the_instructions():
    class Own(LaneNode):
        def get_prompt_loader(self):
            return Saying("node")

    async with Host(
        store="memory:", model=ScriptedModel(["Done."]), prompt_loader=Saying("host")
    ) as host:
        plain, own = await host.start(LaneNode("o://plain")), await host.start(Own("o://own"))
        lanes = [
            await plain.run("Go.", extra_instructions="Extra."),
            await own.run("Go.", extra_instructions="Extra."),
            await own.run("Go.", extra_instructions="Extra.", prompt_loader=Saying("lane")),
        ]

    for lane, words in zip(lanes, ("host", "node", "lane"), strict=True):
        assert lane.state.setup.system == f"{words} evaluate scripted\n\nExtra."
        assert lane.state.conversation.messages[0].text == "Go."


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("evaluate.j2", b"Caf\xc3\xa9\n{{ node }}\n"),
        ("evaluate.j2", b"\xef\xbb\xbfCaf\xc3\xa9\r\n{{ node }}\r\n"),
        ("Evaluate.J2", b"Caf\xc3\xa9\n{{ node }}"),
        ("evaluate.scripted.j2", b"Caf\xc3\xa9\n{{ node }}"),
    ],
)
async def test_a_folder_overrides_one_template_however_it_was_saved(play, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    (tmp_path / "evaluate.anthropic.j2").write_text("Not for this model.")
    (tmp_path / "README.md").write_text("Not a template.")
    lane = await play(["Done."], context="Kept.", prompt_loader=JinjaPromptLoader(tmp_path))

    assert lane.state.setup.system == f"Café\n{lane.state.start.node}"
    assert "<context>\nKept." in lane.state.conversation.messages[0].text


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("evalute.j2", b"", "Did you mean evaluate.j2?"),
        ("evaluate.j2.txt", b"", "Did you mean evaluate.j2?"),
        ("intent.j2", b"", "Did you mean messages/intent.j2?"),
        ("evaluate.j2", "Café".encode("utf-16"), "not UTF-8"),
        ("evaluate.j2", b"\n{% if %}", "evaluate.j2, line 2"),
        ("evaluate.j2", b"{{ nothing }}", "'nothing' is undefined"),
    ],
)
async def test_a_template_that_would_not_work_is_named(play, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(OlaneError) as caught:
        await play(["Done."], prompt_loader=JinjaPromptLoader(tmp_path))
    assert message in str(caught.value)
