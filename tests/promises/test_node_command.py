"""The node is the agent on the command line too."""

import json
import re
import shlex

import pytest
from rules_support import command

HEAD = """
import json
from olane import LaneNode, Middleware, Node, hookimpl
from olane.testing import FunctionModel
from rules_support import LOOK, Watched, look

def describe(conversation):
    tools = [spec.name for spec in conversation.tools]
    return json.dumps({"system": conversation.system, "tools": tools})

describing = FunctionModel(describe, name="describing")

@hookimpl
def olane_models():
    looking = Watched("looking", job=[LOOK] * 12, **{"on.": [LOOK]})
    return {"describing": lambda _: describing, "looking": lambda _: looking}
"""
SUPPORT = """
card_tool = [look]
del look
cards = Node("o://cards", tools=card_tool)
support = LaneNode(
    "o://support", instructions="Of the node.", model=describing, offer=["wait"], reach=[]
)
"""
REDACTING = """
class Redact(Middleware):
    async def tool(self, call, proceed):
        return (await proceed()).replace("4242", "****")

redact = Redact()
"""


@pytest.fixture
def tools(tmp_path):
    """The words that load a file with this text."""

    def write(text=""):
        path = tmp_path / "agent.py"
        path.write_text(HEAD + text)
        return "--tools", path

    return write


def succeed(*words):
    done = command(*words, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def prompt_of(outcome):
    return json.loads(outcome["result"])


def test_a_files_node_brings_its_defaults_and_a_follow_up_takes_todays(tools):
    first = succeed("run", "Hello.", *tools(SUPPORT))
    assert "Of the node." in prompt_of(first)["system"]
    assert prompt_of(first)["tools"] == ["wait", "read_result"]

    today = SUPPORT.replace("Of the node.", "Of today.").replace("[]", '["o://cards"]')
    later = succeed("run", "Again.", *tools(today), "--previous", first["id"])
    assert "Of today." in prompt_of(later)["system"]
    assert "look" not in prompt_of(later)["tools"]


def test_instructions_and_offers_take_the_place_of_the_nodes_and_last_for_the_conversation(tools):
    options = "--instructions", "Of the command.", "--offer", "schedule", "--offer", "multiple_step"
    first = succeed("run", "Hello.", *tools(SUPPORT), *options)
    assert "Of the command." in prompt_of(first)["system"]
    assert "Of the node." not in prompt_of(first)["system"]
    assert prompt_of(first)["tools"] == ["multiple_step", "schedule", "read_result"]

    later = succeed("run", "Again.", *tools(SUPPORT), "--previous", first["id"])
    assert prompt_of(later) == prompt_of(first)


def test_a_mistyped_offer_is_an_error_with_the_nearest_name(tools):
    done = command("run", "Hello.", *tools(SUPPORT), "--offer", "wiat")
    assert done.returncode == 1
    assert "Did you mean wait" in done.stderr


def test_a_files_middleware_wraps_the_commands_lane(tools):
    outcome = succeed("run", "job", *tools(REDACTING), "--model", "looking", "--max-cycles", 60)
    assert outcome["sequence"][1]["result"] == ["card ****"]


def test_the_option_that_the_cycle_limits_error_names_raises_the_limit(tools):
    words = "run", "job", *tools(), "--model", "looking"
    option = re.search(r"\((--max-cycles \d+)\)", command(*words).stderr)[1]
    assert succeed(*words, *option.split())["cycles"] == 25


def test_the_line_that_the_cycle_limits_error_gives_goes_on_with_the_same_tools(tools, tmp_path):
    store = "--store", f"sqlite:///{tmp_path / 'team.db'}"
    failed = command("run", "job", *tools(), "--model", "looking", *store)
    line = re.findall(r"olane (fork .*)", failed.stderr)[-1]
    assert succeed(*shlex.split(line))["sequence"][1]["result"] == ["card 4242"]


@pytest.mark.parametrize("address", ["o://support", "o://agent"])
def test_a_tool_that_a_lane_node_has_does_not_take_the_intent_from_that_node(tools, address):
    node = f"node = LaneNode('{address}', tools=[look], instructions='Of the node.')"
    outcome = succeed("run", "Hello.", *tools(node), "--model", "describing")
    assert "Of the node." in prompt_of(outcome)["system"]
    assert prompt_of(outcome)["tools"] == ["look", "read_result"]


def test_a_loose_tool_beside_a_node_at_the_usual_address_is_named(tools):
    done = command("run", "Hello.", *tools("node = LaneNode('o://agent')"), "--model", "describing")
    assert "look() is on no node. Add it to the tools of o://agent." in done.stderr


DENYING = """
from olane import Policy

class Nothing(Policy):
    name = "nothing"

    async def check(self, call):
        return "deny"
"""
TWO_NODES = """
desk = LaneNode("o://desk", instructions="Of the desk.", model=describing, tools=[look])
billing = LaneNode("o://billing", instructions="Of billing.", model=describing)
"""


def test_a_policy_in_a_list_of_the_file_applies(tools):
    file = tools(DENYING + "rules = [Nothing()]")
    outcome = succeed("run", "on.", *file, "--model", "looking")
    assert "denies look()" in outcome["sequence"][1]["calls"][0]["error"]


def test_a_policy_class_that_the_file_makes_no_instance_of_is_named(tools):
    file = tools(DENYING + SUPPORT + "del olane_models")
    assert "The policy Nothing is not used" in command("run", "Hello.", *file).stderr


def test_one_of_a_files_lane_nodes_is_chosen_by_name_and_keeps_its_conversation(tools):
    first = succeed("run", "Hello.", *tools(TWO_NODES), "--node", "o://billing")
    later = succeed("run", "Again.", *tools(TWO_NODES), "--previous", first["id"])
    assert "Of billing." in prompt_of(first)["system"]
    assert "Of billing." in prompt_of(later)["system"]
    assert "Did you mean" in command("run", "Hi.", *tools(TWO_NODES), "--node", "o://dsk").stderr
