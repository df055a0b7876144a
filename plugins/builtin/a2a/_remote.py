"""A remote A2A agent at an `o://` address."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, cast

import httpx
from a2a import types
from a2a.client import A2ACardResolver, Client, ClientCallContext, ClientConfig, ClientFactory
from a2a.client.errors import A2AClientError, AgentCardResolutionError
from a2a.types import TaskState
from a2a.utils.errors import A2AError
from google.protobuf.json_format import ParseError

from olane import Call, ErrorCode, File, Node, OlaneError, UnknownOutcomeError, tool
from olane.kit import describe, one_line
from olane.plugins.a2a._parts import file_of, part_of, value_of

_BUSY = TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING
_FAILED = TaskState.TASK_STATE_FAILED, TaskState.TASK_STATE_REJECTED, TaskState.TASK_STATE_CANCELED
_FAULTS = A2AError, ParseError, ValueError
_LONGEST_PAUSE = 2


class RemoteAgent(Node):
    """Its description is the card's, unless one is given. `token` goes only to `url`'s origin."""

    _http: httpx.AsyncClient
    _client: Client
    _streams: bool

    def __init__(
        self, address: str, url: str, *, token: str | None = None, description: str = ""
    ) -> None:
        super().__init__(address, description=description)
        self._token = (token or "").strip()
        if not re.fullmatch(r"[!-~]*", self._token):
            raise _bad("A token has only ASCII characters, and no space.")
        if not re.match(r"https?://[^/@\s]+(/|$)", url):
            raise _bad("The URL of an agent is like https://HOST/PATH. Give a secret as token=.")
        self._url = url.partition("/.well-known/")[0]

    async def on_start(self) -> None:
        headers = {"authorization": f"Bearer {self._token}"} if self._token else {}
        # No limit on silence: a task may take long, and the lane has its own budgets.
        self._http = httpx.AsyncClient(
            headers=headers,
            timeout=httpx.Timeout(30, read=None),
            limits=httpx.Limits(max_connections=None),
        )
        try:
            card = await self._card()
            bindings = ["JSONRPC", "HTTP+JSON"]
            config = ClientConfig(httpx_client=self._http, supported_protocol_bindings=bindings)
            self._client = ClientFactory(config).create(card)
        except BaseException as error:
            await self._http.aclose()
            if isinstance(error, (*_FAULTS, httpx.InvalidURL)):
                message = f"{self._url} is not an A2A agent that can be reached. {self._say(error)}"
                raise OlaneError(message, ErrorCode.FAILED_TO_DIAL_TARGET) from None
            raise
        self._streams = card.capabilities.streaming
        self.description = self.description or one_line(f"{card.name}: {card.description}", 1000)

    async def _card(self) -> types.AgentCard:
        resolver, prompt = A2ACardResolver(self._http, self._url), {"timeout": 30}
        try:
            card = await resolver.get_agent_card(http_kwargs=prompt)
        except AgentCardResolutionError as error:
            if error.status_code != 404:
                raise
            card = await resolver.get_agent_card("/.well-known/agent.json", prompt)
        offered = list(card.supported_interfaces)
        if not (near := [each for each in offered if _origin(each.url) == _origin(self._url)]):
            elsewhere = one_line(offered[0].url) if offered else "no URL"
            raise _bad(f"The card at {self._url} names {elsewhere}. If you trust it, mount that.")
        del card.supported_interfaces[:]
        card.supported_interfaces.extend(near)
        return card

    async def on_stop(self) -> None:
        await self._http.aclose()

    @tool
    async def send(
        self, message: str, call: Call, task_id: str = "", context_id: str = ""
    ) -> dict[str, Any]:
        """Give this agent a message, and wait until it has finished or needs something.

        Args:
            task_id: To answer a task whose state is input-required.
            context_id: That of an earlier result, to carry its conversation on.
        """
        request = types.SendMessageRequest(
            message=types.Message(
                message_id=call.idempotency_key,
                role=types.Role.ROLE_USER,
                parts=[part_of(message)],
                task_id=task_id,
                context_id=context_id,
            )
        )
        # Without a stream, only this tells a new task's id in time to cancel it.
        request.configuration.return_immediately = not (self._streams or task_id)
        taken = ""
        try:
            try:
                sending = self._client.send_message(request, context=_with_trace(call))
                responses = cast(AsyncGenerator[Any, None], sending)
                async with aclosing(responses):
                    async for response in responses:
                        if response.HasField("message"):
                            return _outcome("completed", response.message, response.message.parts)
                        update = response.status_update
                        taken = taken or response.task.id or update.task_id
                        if update.status.state == TaskState.TASK_STATE_AUTH_REQUIRED:
                            break
            except _FAULTS as error:
                if not taken:  # otherwise only the stream broke, and the task can be asked for
                    raise self._unsent(error) from None
            return await self._settled(taken or task_id)
        except asyncio.CancelledError:
            # A host that only closes leaves the task running, as it leaves the lane.
            if (taken or task_id) and (not call.lane or call.lane.status.ended):
                await self._cancel(taken or task_id)
            raise

    @tool(read_only=True)
    async def get_task(self, task_id: str) -> dict[str, Any]:
        """The state of a task that `send` started, and its result if it has one."""
        try:
            return _of_task(await self._client.get_task(types.GetTaskRequest(id=task_id)))
        except _FAULTS as error:
            raise OlaneError(self._say(error), ErrorCode.RECEIVE_FAILED) from None

    async def _settled(self, task_id: str) -> dict[str, Any]:
        pause = 0.05
        while True:
            try:
                task = await self._client.get_task(types.GetTaskRequest(id=task_id))
            except _FAULTS as error:
                lost = f"{self.address} took the task {task_id!r:.200}, and then gave no answer."
                raise UnknownOutcomeError(f"{lost} {self._say(error)}") from None
            if task.status.state not in _BUSY:
                break
            await asyncio.sleep(pause := min(pause * 1.5, _LONGEST_PAUSE))
        outcome = _of_task(task)
        if task.status.state in _FAILED:
            message = f"The task at {self.address} is {outcome['state']}. {outcome['text']}"
            if "files" in outcome:  # an error has no place for their bytes
                outcome["files"] = [describe(file.attachment) for file in outcome["files"]]
            raise OlaneError(message.strip(), ErrorCode.UNKNOWN, outcome)
        return outcome

    async def _cancel(self, task_id: str) -> None:
        with suppress(*_FAULTS, TimeoutError):
            async with asyncio.timeout(5):
                await self._client.cancel_task(types.CancelTaskRequest(id=task_id))

    def _unsent(self, error: Exception) -> OlaneError:
        """The error for a message of which no task is known."""
        cause, said = error.__cause__, f"{self.address}: {self._say(error)}"
        if isinstance(cause, (httpx.ConnectError, httpx.ConnectTimeout)):
            return OlaneError(said, ErrorCode.FAILED_TO_DIAL_TARGET)
        if isinstance(cause, httpx.HTTPStatusError) and cause.response.status_code < 500:
            if cause.response.status_code in (401, 403):
                return OlaneError(f"{self.address} refused the token.", ErrorCode.NOT_AUTHORIZED)
        elif isinstance(error, A2AClientError) or not isinstance(error, A2AError):
            return UnknownOutcomeError(f"{said} It may have taken the message.")
        return OlaneError(said, ErrorCode.SEND_FAILED)

    def _say(self, error: BaseException) -> str:
        text = str(error).replace(self._token, "[token]") if self._token else str(error)
        return one_line(text, 500)


def _with_trace(call: Call) -> ClientCallContext:
    tracer = call.runner.router.tracer if call.lane else None
    headers = dict(tracer.headers()) if tracer else {}
    headers.pop("baggage", None)  # the application's own data, and this agent is someone else's
    return ClientCallContext(service_parameters=headers)


def _of_task(task: types.Task) -> dict[str, Any]:
    state = TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower().replace("_", "-")
    said = [task.status.message.parts]
    made = [artifact.parts for artifact in task.artifacts]
    return _outcome(state, task, *made, *said) | {"task_id": task.id}


def _outcome(state: str, source: types.Task | types.Message, *groups: Any) -> dict[str, Any]:
    """A streamed artifact's text is in many parts, which join with nothing between them."""
    texts = ["".join(part.text for part in parts) for parts in groups]
    outcome: dict[str, Any] = {"state": state, "text": "\n".join(filter(None, texts))}
    for parts in groups:
        for part in parts:
            if not part.HasField("text"):
                value = _file_or_why_not(part) if part.HasField("raw") else value_of(part)
                outcome.setdefault("files" if isinstance(value, File) else "data", []).append(value)
    return outcome | {"context_id": source.context_id}


def _file_or_why_not(part: types.Part) -> Any:
    """The task has run, so a bad file must not fail the call."""
    try:
        return file_of(part)
    except OlaneError as error:
        return value_of(part) | {"error": f"This part is left out. {error}"}


def _origin(url: str) -> tuple[str, str, int | None]:
    parsed = httpx.URL(url)
    return parsed.scheme, parsed.host, parsed.port


def _bad(message: str) -> OlaneError:
    return OlaneError(message, ErrorCode.NOT_CONFIGURED)
