"""A host's nodes as an MCP server."""

from importlib.metadata import version
from typing import Any

from attrs import frozen
from mcp import MCPError, types
from mcp.server import Server

from olane import Call, Host, Node, OlaneError, UnknownOutcomeError
from olane.kit import PROTOCOL, Schema, did_you_mean, escape_surrogates, redacted_message
from olane.plugins.capabilities import legal_names
from olane.plugins.mcp._content import result_of
from olane.plugins.prompts import JinjaPromptLoader

CALLER = "o://mcp-client"


@frozen
class _Offer:
    address: str
    method: str
    tool: types.Tool
    gated: bool


class _Catalogue:
    """A client can name only what is here, so it reaches no other node, method or sub-path."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._nodes: list[Node] = []
        self._offers: dict[str, _Offer] = {}
        self._prompts = JinjaPromptLoader()

    async def _use(self, address: str, method: str, arguments: Any) -> Any:
        router = self._host.router
        return await router.use(address, method, arguments, Call(router, CALLER, approved=False))

    async def _current(self) -> dict[str, _Offer]:
        nodes = [node for node in self._host.nodes.values() if not node.system_node]
        if nodes != self._nodes:
            found = {}
            for node in nodes:
                about = await self._use(node.address, "handshake", {})
                for method, said in about["methods"].items():
                    if (method == "intent" or method not in PROTOCOL) and not said["hidden"]:
                        found[str(node.address), method] = node, said
            offers = {
                name: await self._offer(name, method, *found[address, method])
                for name, (address, method) in zip(legal_names(list(found), ()), found, strict=True)
            }
            self._nodes, self._offers = nodes, offers
        return self._offers

    async def _offer(self, name: str, method: str, node: Node, said: dict[str, Any]) -> _Offer:
        schema, description = {"type": "object"} | said["parameters"], said["description"]
        if method == "intent":
            # Not `streamTo`, which would have the lane call any address that the client names.
            kept = {k: v for k, v in schema["properties"].items() if not k.startswith("stream")}
            schema |= {"properties": kept, "additionalProperties": False}
            description = await self._prompts.load_prompt_for_type("mcp/intent", {"node": node})
        # An intent is safe to repeat only for a lane, whose second call finds the first's sub-lane.
        repeatable = said["readOnly"] or (said["idempotent"] and method != "intent")
        hints = types.ToolAnnotations(read_only_hint=said["readOnly"], idempotent_hint=repeatable)
        listed = types.Tool(
            name=name, description=description, input_schema=schema, annotations=hints
        )
        return _Offer(node.address, method, listed, said["requiresApproval"])

    async def list_tools(self, *_: Any) -> types.ListToolsResult:
        offers = (await self._current()).values()
        return types.ListToolsResult(tools=[offer.tool for offer in offers if not offer.gated])

    async def call_tool(self, _: Any, asked: types.CallToolRequestParams) -> types.CallToolResult:
        offers = await self._current()
        if not (offer := offers.get(asked.name)):
            near = did_you_mean(asked.name, (name for name in offers if not offers[name].gated))
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {asked.name!r:.100}.{near}")
        try:
            if offer.method == "intent":
                Schema(offer.tool.input_schema).parse(asked.arguments or {}, asked.name)
            value = await self._use(offer.address, offer.method, asked.arguments)
        except UnknownOutcomeError as error:
            raise MCPError(
                types.REQUEST_TIMEOUT, escape_surrogates(redacted_message(error))
            ) from None
        except OlaneError as error:
            return result_of(redacted_message(error) or error.code.name, failed=True)
        if offer.method == "intent" and isinstance(value, dict) and "sequence" in value:
            # The steps are in the lane's journal, and would only crowd the client's model.
            value = {key: value[key] for key in ("id", "status", "result", "error", "waiting_on")}
            return result_of(value, failed=value["error"] is not None)
        try:
            return result_of(value)
        except OlaneError as error:
            return result_of(f"The tool ran, but its result cannot be sent. {error}", failed=True)


def make_server(host: Host) -> Server[Any]:
    catalogue = _Catalogue(host)
    return Server(
        "olane",
        version=version("olane"),
        on_list_tools=catalogue.list_tools,
        on_call_tool=catalogue.call_tool,
    )
