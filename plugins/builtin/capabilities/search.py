"""`search`: tools and knowledge within reach, so that a prompt need not list them all."""

import asyncio
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from olane import Call, Capability, CapabilityResult, CapabilityType, OlaneError, hookimpl
from olane.kit import Draft, Runner, Tool

if TYPE_CHECKING:
    from olane.plugins.capabilities._index import ToolIndex

KNOWLEDGE = "search_knowledge"
_MOST_RESULTS = 20
_INDEXES_KEPT = 8


class Query(TypedDict):
    query: str
    limit: NotRequired[int]


class Search(Capability):
    type = CapabilityType.SEARCH
    description = "Find tools that are not listed."
    parameters = Query
    read_only = orchestrates = True

    def __init__(self, *, most_listed: int = 40) -> None:
        """With more tools than `most_listed`, or too much text, a lane searches for them."""
        self._most_listed = most_listed
        self._indexes: dict[object, tuple[asyncio.Future[ToolIndex], list[str]]] = {}

    async def prepare(self, call: Call, draft: Draft) -> bool:
        runner = call.runner
        knowledge = [key for key in draft.tools if key[1] == KNOWLEDGE]
        for key in knowledge:
            del draft.tools[key]
        room = runner.model.context_tokens  # in characters, so about a third of the window
        if len(draft.tools) > self._most_listed or _size(draft.tools.values()) > room:
            own = {
                key: tool for key, tool in draft.tools.items() if key[0] == runner.state.start.node
            }
            draft.list_all = False
            if len(own) <= self._most_listed // 4 and _size(own.values()) <= min(room // 4, 8000):
                draft.at_hand.update(own)
            draft.notes.append(await runner.prompts.message("many_tools", count=len(draft.tools)))
        return bool(knowledge) or not draft.list_all

    async def run(self, call: Call) -> CapabilityResult:
        runner, query = call.runner, call.config["query"]
        await runner.locate_reach()
        index, sources = await self._index(runner)
        best = index.best(query, max(1, min(call.config.get("limit", 5), _MOST_RESULTS)))
        found: dict[str, Any] = {"tools": [_told(*key, tool) for key, tool in best]}
        nodes = {address: runner.router.registry.get(address) for (address, _), _ in best}
        found["nodes"] = {
            address: node.description
            for address, node in nodes.items()
            if node and node.description
        }
        answers = await asyncio.gather(*(_ask(call, address, query) for address in sources))
        found["knowledge"] = dict(zip(sources, answers, strict=True))
        return CapabilityResult(
            result={key: value for key, value in found.items() if value or key == "tools"}
        )

    async def _index(self, runner: Runner) -> "tuple[ToolIndex, list[str]]":
        from olane.plugins.capabilities._index import ToolIndex

        nodes = runner.nodes()
        key = runner.reach, tuple(nodes)
        if (entry := self._indexes.pop(key, None)) is None:
            tools = runner.tools()
            sources = [address for address, name in tools if name == KNOWLEDGE]
            others = {key: tool for key, tool in tools.items() if key[1] != KNOWLEDGE}
            described = {str(node.address): node.description for node in nodes}
            entry = (
                asyncio.get_running_loop().run_in_executor(None, ToolIndex, others, described),
                sources,
            )
        self._indexes[key] = entry
        if len(self._indexes) > _INDEXES_KEPT:
            del self._indexes[next(iter(self._indexes))]
        building, sources = entry
        return building.result() if building.done() else await asyncio.shield(building), sources


def _size(tools: Iterable[Tool]) -> int:
    return sum(len(tool.signature.description) + len(tool.signature.shape.text) for tool in tools)


def _told(address: str, name: str, tool: Tool) -> dict[str, Any]:
    signature = tool.signature
    return {
        "address": address,
        "method": name,
        "description": signature.description,
        "params": signature.shape.schema,
    }


async def _ask(call: Call, address: str, query: str) -> Any:
    try:
        return await call.use(address, KNOWLEDGE, {"query": query}, key=address)
    except OlaneError as error:
        return {"error": error.message}


@hookimpl
def olane_capabilities() -> Iterable[Capability]:
    return [Search()]
