"""`search`: tools and knowledge within reach, so that a prompt need not list them all."""

import asyncio
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict
from weakref import WeakKeyDictionary

from olane import Capability, CapabilityResult, CapabilityType, OlaneError, hookimpl
from olane.kit import Catalog, Draft, LaneCall, Tool
from olane.plugins.capabilities._loaders import prompts_of

if TYPE_CHECKING:
    from olane.plugins.capabilities._index import ToolIndex

KNOWLEDGE = "search_knowledge"
_MOST_RESULTS = 20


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
        self._indexes: WeakKeyDictionary[Catalog, asyncio.Future[ToolIndex]] = WeakKeyDictionary()

    async def prepare(self, call: LaneCall, draft: Draft) -> bool:
        runner = call.runner
        knowledge = [key for key, tool in draft.tools.items() if _knows(tool)]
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
            draft.notes.append(
                await prompts_of(runner).message("many_tools", count=len(draft.tools))
            )
        return bool(knowledge) or not draft.list_all

    async def run(self, call: LaneCall) -> CapabilityResult:
        runner, query = call.runner, call.config["query"]
        await runner.reach.refresh()
        catalog = runner.reach.catalog
        index = await self._index(catalog)
        best = index.best(query, max(1, min(call.config.get("limit", 5), _MOST_RESULTS)))
        found: dict[str, Any] = {"tools": [_told(*key, tool) for key, tool in best]}
        described = {address: catalog.nodes[address].description for (address, _), _ in best}
        found["nodes"] = {address: text for address, text in described.items() if text}
        offered = (
            (address, catalog.for_models.get((address, KNOWLEDGE))) for address in catalog.nodes
        )
        sources = [address for address, tool in offered if tool and _knows(tool)]
        answers = await asyncio.gather(*(_ask(call, address, query) for address in sources))
        found["knowledge"] = dict(zip(sources, answers, strict=True))
        return CapabilityResult(
            result={key: value for key, value in found.items() if value or key == "tools"}
        )

    async def _index(self, catalog: Catalog) -> "ToolIndex":
        from olane.plugins.capabilities._index import ToolIndex

        if catalog not in self._indexes:
            tools = {key: tool for key, tool in catalog.for_models.items() if not _knows(tool)}
            nodes = {address: node.description for address, node in catalog.nodes.items()}
            self._indexes[catalog] = asyncio.get_running_loop().run_in_executor(
                None, ToolIndex, tools, nodes
            )
        building = self._indexes[catalog]
        return building.result() if building.done() else await asyncio.shield(building)


def _knows(tool: Tool) -> bool:
    return tool.name == KNOWLEDGE and tool.signature.parameters.schema.get("required") == ["query"]


def _size(tools: Iterable[Tool]) -> int:
    return sum(
        len(tool.signature.description) + len(tool.signature.parameters.text) for tool in tools
    )


def _told(address: str, name: str, tool: Tool) -> dict[str, Any]:
    signature = tool.signature
    return {
        "address": address,
        "method": name,
        "description": signature.description,
        "params": signature.parameters.schema,
    }


async def _ask(call: LaneCall, address: str, query: str) -> Any:
    try:
        return await call.use(address, KNOWLEDGE, {"query": query}, key=address)
    except OlaneError as error:
        return {"error": error.message}


@hookimpl
def olane_capabilities() -> Iterable[Capability]:
    return [Search()]
