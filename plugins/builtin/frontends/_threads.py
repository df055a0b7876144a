"""What one person may do with one thread: start, repeat, edit, regenerate, stop and read turns."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import frozen
from starlette.exceptions import HTTPException

from olane import ErrorCode, Host, Lane, OlaneError
from olane.kit import LaneOptions, from_json, logger, redacted_message, scope_text, to_json
from olane.plugins.frontends._access import Access
from olane.plugins.frontends._answers import give_answers
from olane.plugins.frontends._finding import load_or_none
from olane.plugins.frontends._requests import RunRequest
from olane.plugins.frontends._transcript import UserMessage
from olane.records import LaneStatus

_ID_PREFIX = "turn-"


@frozen
class Thread:
    host: Host
    node: str
    access: Access
    name: str
    client_tools: Sequence[Mapping[str, Any]]

    async def latest(self) -> Lane | None:
        scope = self.access.scope
        if self.access.lane is not None:
            lane = await load_or_none(self.host, self.access.lane, scope)
            if lane is None:
                raise HTTPException(404, "There is no such lane.")
            return lane
        lane = await self.host.lanes.latest(self.name, scope=scope)
        if lane and lane.state.start.node != self.node:
            # The application's other agents may keep threads in the same scope.
            raise HTTPException(404, "There is no such thread.")
        return lane

    async def run(self, request: RunRequest) -> Lane | None:
        """Carry a request out, and return the lane to show. A repeat of it changes nothing."""
        latest = await self.latest()
        message = request.message if self.access.lane is None else None
        versions = await self._versions(message.id) if message else []
        if message and self._needs_a_new_lane(request, message, versions):
            if latest and not versions:
                await give_answers(latest, request, self.access, moves_on=True)
            return await self._start(request, message, versions)
        started = [each for each in versions if _started_one(request, [each])]
        lane = started[-1] if started and started[-1].state.was_withdrawn else _current(versions)
        lane = lane or latest
        if lane:
            # In a repeat of the request that started it, the answers were for the turn before.
            await give_answers(lane, request, self.access, moves_on=_started_one(request, versions))
        elif request.wait_answers:
            raise HTTPException(409, "Nothing is waiting for this answer.")
        return lane

    async def stop(self) -> None:
        """Cancel the latest turn, and those that it is queued behind."""
        lane = await self.latest()
        while lane and not lane.status.ended:
            is_queued = lane.state.is_queued and self.access.lane is None
            await lane.cancel()
            earlier_id = lane.state.start.after
            lane = await load_or_none(self.host, earlier_id, lane.scope) if is_queued else None

    def _lane_id(self, message_id: str, version: int) -> str:
        """Ids are unique in the whole store, so a client's own never become one."""
        name = to_json([scope_text(self.access.scope), self.name, message_id, version])
        return _ID_PREFIX + hashlib.sha256(name.encode()).hexdigest()[:32]

    async def _versions(self, message_id: str) -> list[Lane]:
        """The lanes of one message, oldest first. Each edit or regeneration adds one."""
        scope = self.access.scope
        versions = []
        # The history shows a turn that the application started under its lane's id.
        own = await load_or_none(self.host, message_id, scope)
        if own and own.thread == self.name and own.state.start.node == self.node:
            versions.append(own)
        for number in itertools.count(len(versions)):
            lane = await load_or_none(self.host, self._lane_id(message_id, number), scope)
            if lane is None:
                break
            versions.append(lane)
        return versions

    def _needs_a_new_lane(
        self, request: RunRequest, message: UserMessage, versions: list[Lane]
    ) -> bool:
        if not versions:
            return True
        if request.if_known == "follow":
            return False
        if _started_one(request, versions):
            return False
        current = _current(versions)
        assert current
        if not _is_of(current, message):
            return True
        if request.if_known == "edit":
            return False
        # With no key, a request for a turn that is being answered may well be a repeat.
        return bool(request.key) or current.status.ended or current.status is LaneStatus.WAITING

    async def _start(self, request: RunRequest, message: UserMessage, versions: list[Lane]) -> Lane:
        options: LaneOptions = {
            "id": self._lane_id(message.id, len(versions)),
            "thread": self.name,
            "scope": self.access.scope,
            "request_id": to_json([message.id, request.key]),
        }
        current = _current(versions)
        if current:
            await current.cancel()  # or both it and its successor could make the same call
        has_a_place = current is not None and not current.state.is_queued
        if current and has_a_place and _is_of(current, message):
            options |= {"previous": current, "fork": True}
        else:
            options |= {"files": message.files, "client_tools": self._tools_for(request)}
            if current and has_a_place:
                options["replaces"] = current.id
        try:
            return await self.host.lanes.submit(message.text, self.node, **options)
        except OlaneError as error:
            raise _refusal(error) from error

    def _tools_for(self, request: RunRequest) -> list[Mapping[str, Any]]:
        names = request.tool_names
        return [tool for tool in self.client_tools if names is None or tool["name"] in names]


def message_id_of(lane: Lane) -> str:
    """The id that the client gave its message."""
    return _request_ids(lane)[0]


def _current(versions: list[Lane]) -> Lane | None:
    """The one that the history shows. An edit that was refused has not taken its place."""
    standing = [lane for lane in versions if not lane.state.was_withdrawn] or versions
    return standing[-1] if standing else None


def _started_one(request: RunRequest, versions: list[Lane]) -> bool:
    return bool(request.key) and any(_request_ids(lane)[1] == request.key for lane in versions)


def _request_ids(lane: Lane) -> tuple[str, str]:
    """The id of its message, and the key of the request that started it."""
    recorded = lane.state.start.request_id
    if lane.id.startswith(_ID_PREFIX) and isinstance(recorded, str):
        try:
            message_id, key = from_json(recorded)
        except (TypeError, ValueError):  # the application's own lane, with an id like ours
            return lane.id, ""
        return str(message_id), str(key)
    return lane.id, ""


def _is_of(lane: Lane, message: UserMessage) -> bool:
    files = tuple(file.attachment for file in message.files)
    return (lane.intent, lane.state.start.files) == (message.text, files)


def _refusal(error: OlaneError) -> Exception:
    """The real message can name models, endpoints and tools."""
    if error.code is ErrorCode.INVALID_PARAMETERS:
        logger.warning("A message was refused: %s", redacted_message(error))
        return HTTPException(
            400, "The message is too large, or has a kind of file that is not taken here."
        )
    if error.code is ErrorCode.INVALID_STATE:
        logger.warning("A message was refused: %s", redacted_message(error))
        return HTTPException(409, "The thread has changed. Load its messages, and try again.")
    return error
