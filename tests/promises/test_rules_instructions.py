"""A node takes its instructions as a keyword, and names a keyword that it does not take."""

import pytest
from rules_support import Watched, running

from olane import LaneNode


async def test_a_node_takes_instructions_as_a_keyword():
    model = Watched()
    node = LaneNode("o://support", instructions="Answer in French.")
    async with running(node, model=model, store="memory:"):
        await node.run("Hello.")
    assert "Answer in French." in model.last.system


async def test_a_node_takes_instructions_as_a_class_attribute():
    class Support(LaneNode):
        instructions = "Answer in French."

    model = Watched()
    async with running(Support("o://support"), model=model, store="memory:") as host:
        await host.lanes.run("Hello.", "o://support")
    assert "Answer in French." in model.last.system


@pytest.mark.parametrize(
    ("keyword", "message"),
    [
        ("instruction", "no option 'instruction'. Did you mean instructions"),
        ("max_cycle", "Did you mean max_cycles"),
        ("tool", "Did you mean tools"),
        ("scope", r"scope belongs to one request. Give it to run\(\)"),
    ],
)
def test_a_keyword_that_a_node_does_not_take_is_named(keyword, message):
    with pytest.raises(TypeError, match=message):
        LaneNode("o://support", **{keyword: "x"})


def test_a_subclass_with_a_constructor_of_its_own_names_a_mistyped_keyword_too():
    class Support(LaneNode):
        def __init__(self, **options):
            super().__init__("o://support", **options)

    with pytest.raises(TypeError, match="Did you mean instructions"):
        Support(instrucions="Answer in French.")
