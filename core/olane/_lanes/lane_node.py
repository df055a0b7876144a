"""Nodes that take intents."""

from typing import Any, Unpack

from olane._lanes.lane import Lane
from olane._lanes.manager import ANY_SCOPE
from olane._lanes.options import LaneOptions, Output
from olane._lanes.prompts import PromptLoader
from olane._nodes.call import Call
from olane._nodes.node import Node
from olane._nodes.tool import tool
from olane._values.errors import ErrorCode, OlaneError


class LaneNode(Node):
    """A node that runs lanes over its own tools and those within reach. It works as a mixin too."""

    async def run(self, intent: str, **options: Unpack[LaneOptions[Output]]) -> Lane[Output]:
        """Run a lane until it ends or waits. Raises `LaneFailedError` if it fails."""
        return await self._olane_started().lanes.run(intent, self, **options)

    async def submit(self, intent: str, **options: Unpack[LaneOptions[Output]]) -> Lane[Output]:
        """Start a lane and return it at once, to stream or to `wait` for."""
        return await self._olane_started().lanes.submit(intent, self, **options)

    def get_prompt_loader(self) -> PromptLoader | None:
        """Override it to give this node's lanes other prompts than the host's."""
        return None

    @tool(idempotent=True)
    async def intent(
        self,
        intent: str,
        call: Call,
        context: str | list[str] | None = None,
        streamTo: str | None = None,
        stream_to: str | None = None,
    ) -> dict[str, Any]:
        """Hand a task to this node, which works on it with its own tools."""
        options: LaneOptions = {"context": context, "stream_to": streamTo or stream_to}
        if call.origin:
            lane = await call.spawn(intent, self.address, **options)
            if lane.error:
                raise OlaneError(f"The sub-lane is {lane.status}. {lane.error}", ErrorCode.UNKNOWN)
            # The steps are in the sub-lane's own journal, and would only crowd the parent's model.
            return _outcome(lane) | {"sequence": [step.type for step in lane.sequence]}
        options["caller"] = call.caller
        lane = await self._olane_started().lanes._start_attended(intent, self, options)
        await lane._run(raising=False)
        return _outcome(lane)

    @tool(read_only=True, hidden=True)  # or a model could read lanes that had more reach
    async def replay(self, cid: str, call: Call) -> dict[str, Any]:
        """What a stored lane recorded. Nothing runs again."""
        scope = call.scope if call.origin else ANY_SCOPE
        return _outcome(await self._olane_started().lanes.replay(cid, scope=scope))


def _outcome(lane: Lane) -> dict[str, Any]:
    outcome = lane.as_json()
    last = lane.state.reply
    return outcome | {"summary": lane.error or (last.text if last else "")}
