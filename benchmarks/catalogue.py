"""All of BFCL's distinct tools, as nodes."""

import bfcl
from olane import Node, tool


async def start(host):
    """Tools of one name go on different nodes. Returns the tools."""
    found, groups = bfcl.distinct_tools(), []
    for each in found:
        group = next((group for group in groups if each["name"] not in group), None)
        if group is None:
            groups.append(group := {})
        group[each["name"]] = tool(
            _done, name=each["name"], description=each["description"], schema=each["parameters"]
        )
    for number, group in enumerate(groups):
        await host.start(Node(f"o://n{number}", tools=group.values()))
    return found


async def _done(**_):
    return "done"


def questions(categories):
    """Each question that has one right tool, with that tool's name."""
    cases = (case for category in categories for case in bfcl.load_cases(category))
    return [(case["messages"][-1]["content"], next(iter(case["expected"][0]))) for case in cases]
