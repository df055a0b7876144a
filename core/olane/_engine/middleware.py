"""The two places where a lane's work can be wrapped: a model's turn, and a tool's call."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, Self

from attrs import evolve, field, frozen
from msgspec.structs import replace

from olane._engine.recovery import error_of
from olane._nodes.arguments import BoundCall, final_values
from olane._nodes.lane_view import LaneView
from olane._nodes.policy import ProposedCall, propose
from olane._nodes.tool import Tool
from olane._schema.json import load_payload, to_json
from olane._schema.schema import Schema
from olane._values.address import CAPABILITIES
from olane._values.errors import (
    ErrorCode,
    NotSentError,
    OlaneError,
    Suspended,
    TransientError,
    UnknownOutcomeError,
    is_transient,
    logger,
)
from olane._values.files import with_files
from olane._values.model import Conversation, Delta, Message, Model
from olane._values.secrets import redacted_message
from olane._values.type_variables import Deps
from olane.records import Json, Reply, Result

if TYPE_CHECKING:
    from olane._engine.runner import Runner


@frozen
class ModelRequest(Generic[Deps]):
    """One turn that a model is about to take. `emit` sends live text to the lane's readers."""

    lane: LaneView
    model: Model
    conversation: Conversation
    emit: Callable[[Delta], None]
    deps: Deps = field(repr=False)

    def replace(self, **changes: Any) -> Self:
        """A copy with another `model`, `conversation` or `emit`."""
        return evolve(self, **changes)

    def map_text(self, change: Callable[[str], str]) -> Self:
        """A copy with the system text, the user's messages and the tools' results changed."""
        old = self.conversation
        messages = [_with_text(message, change) for message in old.messages]
        return self.replace(conversation=evolve(old, system=change(old.system), messages=messages))


def _with_text(message: Message, change: Callable[[str], str]) -> Message:
    if isinstance(message, Reply):
        return message
    if isinstance(message, tuple):
        return tuple(replace(each, text=change(each.text)) for each in message)
    return replace(message, text=change(message.text))


class Middleware:
    """Wraps a lane's model and tool calls, before their outcomes reach the journal.

    A lane records its middleware's names, and resumes only where all are present. One instance
    serves many lanes at once.
    """

    name: str = "Middleware"
    """By default, that of its class."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.name in (base.__name__ for base in cls.__mro__):  # so nobody has chosen one
            cls.name = cls.__name__

    async def model(
        self, request: ModelRequest, proceed: Callable[[ModelRequest], Awaitable[Reply]]
    ) -> Reply:
        """Return the reply to record. `proceed` may be called any number of times."""
        return await proceed(request)

    async def tool(self, call: ProposedCall, proceed: Callable[[], Awaitable[Any]]) -> Any:
        """Return the result to record, or raise `OlaneError` to refuse the call.

        `proceed` works once. It gives the result as JSON data, or raises the tool's error.
        """
        return await proceed()


class NotAReplyError(OlaneError):
    pass


async def reply_through(
    layers: Sequence[Middleware],
    request: ModelRequest,
    ask: Callable[[ModelRequest], Awaitable[Reply]],
) -> Reply:
    if not layers:
        return await ask(request)
    layer = layers[0]
    reply = await layer.model(request, lambda inner: reply_through(layers[1:], inner, ask))
    if not isinstance(reply, Reply):
        message = f"The middleware {layer.name!r} returned a {type(reply).__name__}, not a Reply."
        raise NotAReplyError(message, ErrorCode.INVALID_RESPONSE)
    return reply


class _CrashError(OlaneError):
    """A layer raised unawares, after a side effect had started."""


class ToolChain:
    """One call's way through the middleware. No layer can hide that the tool ran, or must wait."""

    def __init__(
        self,
        runner: "Runner",
        key: str,
        call: BoundCall,
        invoke: Callable[[], Awaitable[Result]],
        leaves_doubt: Callable[[OlaneError], bool],
    ) -> None:
        """`leaves_doubt` says whether the call's outcome would be unknown after an error."""
        self._leaves_doubt = leaves_doubt
        self._runner = runner
        self._key = key
        self._call = call
        self._invoke = invoke
        self._values: Any = None
        self._has_started = False
        self._is_over = False
        self._outcome: Result | BaseException | None = None  # the tool's own

    async def result(self) -> Result:
        self._values = await final_values(self._call)
        try:
            value = await self._through(self._runner.middleware)
        except OlaneError as error:
            self._check_the_tool(error)
            return self._refused(error)
        finally:
            self._is_over = True
        self._check_the_tool()
        calls = self._runner.calls
        with calls.files_aside(self._key) as files:
            text = self._encode(value)
        own = self._outcome if isinstance(self._outcome, Result) else Result(self._key)
        return calls.with_files(replace(own, value=text, error=None), files)

    def _encode(self, value: Any) -> Json:
        name = self._call.tool.name
        try:
            return self._runner.router.encode(name, value)
        except OlaneError as error:
            if self._has_started:
                raise
            what = f"a {type(value).__name__}, which cannot be recorded"
            message = f"{name}() did not run. Its middleware returned {what}."
            raise OlaneError(message, ErrorCode.INVALID_RESPONSE) from error

    async def _through(self, layers: Sequence[Middleware]) -> Any:
        if not layers:
            return await self._run_the_tool()
        layer = layers[0]
        has_proceeded = False

        async def proceed() -> Any:
            nonlocal has_proceeded
            if has_proceeded or self._is_over:
                raise RuntimeError("proceed() works once, and only while the middleware runs")
            has_proceeded = True
            return await self._through(layers[1:])

        runner = self._runner
        proposed = propose(self._call, self._values, runner.lane, runner.deps)
        try:
            return await layer.tool(proposed, proceed)
        except OlaneError:
            raise
        except Exception as error:
            # Its text is not recorded, since it may quote what the middleware was there to hide.
            cause = redacted_message(error, runner.deps)
            logger.error("The middleware %s raised: %s", layer.name, cause)
            message = f"The middleware {layer.name!r} failed on {proposed.method}()."
            if self._has_started and not self._call.tool.read_only:
                raise _CrashError(message, ErrorCode.INVALID_RESPONSE) from error
            kind = TransientError if is_transient(error) else OlaneError
            raise kind(message, ErrorCode.NOT_AUTHORIZED) from error

    async def _run_the_tool(self) -> Any:
        self._has_started = True
        try:
            self._outcome = result = await self._invoke()
        except BaseException as error:
            self._outcome = error
            raise
        if result.error is not None:
            raise error_of(result)
        value = load_payload(result.value)
        return with_files(value, self._runner.calls.files[self._key]) if result.files else value

    def _check_the_tool(self, raised: OlaneError | None = None) -> None:
        """Raises if what the layers made of the call would hide a wait or an unknown outcome."""
        outcome = self._outcome
        if not self._has_started:
            skipped = OlaneError("Its middleware gave a result in its place.")
            if raised is None and self._leaves_doubt(skipped):  # it started in an earlier run
                raise skipped
        elif isinstance(outcome, (NotSentError, Suspended)):
            raise outcome
        elif isinstance(outcome, OlaneError):
            if self._leaves_doubt(outcome):
                # In a layer's words, since the tool's own may be what it was there to hide.
                words = str(raised or "It failed, and its middleware gave a result in its place.")
                is_lost = isinstance(outcome, UnknownOutcomeError)
                raise (UnknownOutcomeError if is_lost else OlaneError)(words, outcome.code)
        elif not (isinstance(outcome, Result) or self._call.tool.read_only):
            raise UnknownOutcomeError("Its middleware did not wait for it to finish.")

    def _refused(self, error: OlaneError) -> Result:
        outcome = self._outcome
        if isinstance(outcome, Result) and outcome.error is not None:  # a capability's own error
            return replace(outcome, value=None, error=redacted_message(error, self._runner.deps))
        if isinstance(outcome, Result) and not self._call.tool.read_only:
            ran = f"{self._call.tool.name}() ran, and must not be called again for this."
            raise OlaneError(f"{ran} {error}", ErrorCode.INVALID_RESPONSE) from error
        if isinstance(error, _CrashError):
            ran = f"{self._call.tool.name}() ran and raised an error, and may have taken effect."
            raise OlaneError(f"{ran} {error}", error.code) from error
        raise error


async def check_is_let_through(runner: "Runner", key: str, call: BoundCall) -> None:
    """For the start of a sub-lane, which has no result to wrap. `proceed` unwinds as for a wait."""

    async def unwind() -> Result:
        raise Suspended

    with suppress(Suspended):
        await ToolChain(runner, key, call, unwind, lambda _: False).result()
        message = f"Its middleware did not let a sub-lane start at {call.address}."
        raise OlaneError(message, ErrorCode.NOT_AUTHORIZED)


async def answer_through(runner: "Runner", name: str, arguments: Any) -> Any:
    """Show a typed answer to the layers as a call. Raises if one refuses it."""

    async def accept() -> Result:
        return Result("", to_json(arguments))

    schema = Schema({"type": "object"}, lambda values: {"answer": values})
    tool = Tool(function=lambda answer: answer, name=name, schema=schema, read_only=True)
    call = BoundCall(CAPABILITIES, tool, arguments, {"answer": arguments})
    result = await ToolChain(runner, "", call, accept, lambda _: False).result()
    return load_payload(result.value)
