"""Claude through Message Batches: half the price, for work that can wait."""

import asyncio
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from olane import Conversation, Delta, ErrorCode, ModelError
from olane.kit import ModelTurn, model_turn
from olane.plugins.models._request import Body
from olane.plugins.models.anthropic._errors import check_credentials
from olane.plugins.models.anthropic._model import AnthropicModel
from olane.plugins.models.anthropic_batch._api import Api, ApiError, request_line
from olane.plugins.models.anthropic_batch._collector import COLLECTOR, Collector
from olane.plugins.models.anthropic_batch._outcomes import reply_of, reply_to_refusal
from olane.plugins.models.anthropic_batch._sending import Pace
from olane.plugins.models.anthropic_batch._turn import BatchTurn, Question, digest
from olane.records import Reply

if TYPE_CHECKING:
    import anthropic


class AnthropicBatchModel(AnthropicModel):
    """It takes what `AnthropicModel` takes. Its lanes wait for each reply with no process.

    A batch is sent when no turn has joined it for `gather_seconds`, and polled each `poll_seconds`.
    """

    def __init__(
        self,
        model: str = "",
        *,
        client: "anthropic.AsyncAnthropic | None" = None,
        gather_seconds: float = 5,
        poll_seconds: float = 30,
        **settings: Any,
    ) -> None:
        if "speed" in settings:
            raise TypeError("speed is not a setting of a batch, which has no fast mode.")
        if client and not getattr(client.messages, "batches", None):
            raise TypeError(f"{type(client).__name__} has no Message Batches. Use anthropic:MODEL.")
        super().__init__(model, client=client, **settings)
        self.name = self.name.replace("anthropic:", "anthropic-batch:", 1)
        self._pace = Pace(
            _seconds("gather_seconds", gather_seconds), _seconds("poll_seconds", poll_seconds)
        )

    async def reply(self, conversation: Conversation, emit: Callable[[Delta], None]) -> Reply:
        turn = model_turn()
        ask = _batch_turn(turn).ask if turn else _ask_with_no_lane
        client = cast("anthropic.AsyncAnthropic", await self._client())
        check_credentials(client)
        # Not kept in the conversation's cache, since the lane is about to leave the memory.
        request = self._new_request(conversation, stream=False)
        outline = digest(
            self.name,
            [tool.name for tool in conversation.tools],
            len(conversation.messages),
            conversation.aside,
        )

        async def post(body: Body, headers: dict[str, str]) -> Reply:
            headers = {name: value for name, value in headers.items() if name != "Content-Length"}
            question = Question(
                body=body if isinstance(body, bytes) else b"".join([part async for part in body]),
                outline=outline,
                has_files=not isinstance(body, bytes),
                api=Api(client, headers),
                pace=self._pace,
                emit=emit,
            )
            return await ask(question)

        return await request.send(post)


def _batch_turn(turn: ModelTurn) -> BatchTurn:
    if BatchTurn not in turn.locals:
        collector = turn.call.runner.router.registry.get(COLLECTOR)
        if not isinstance(collector, Collector):
            message = "anthropic-batch needs the plugin model.anthropic_batch in its host."
            raise ModelError(message, ErrorCode.NOT_CONFIGURED)
        turn.locals[BatchTurn] = BatchTurn(turn, collector)
    batch_turn: BatchTurn = turn.locals[BatchTurn]
    return batch_turn


async def _ask_with_no_lane(question: Question) -> Reply:
    """A batch of one, for a caller who stays for it. Nothing of it is stored."""
    api = question.api
    try:
        batch_id = await api.create([request_line("only", question.body)])
    except ApiError as error:
        if error.refusal is None:
            raise ModelError(str(error), ErrorCode.FAILED_TO_DIAL_TARGET) from None
        return reply_to_refusal(error.refusal, api, has_files=question.has_files)
    results = None
    while results is None:
        await asyncio.sleep(question.pace.poll_seconds)
        try:
            results = await api.results(batch_id)
        except ApiError as error:
            if error.refusal and error.refusal.status in (401, 403, 404, 410):
                raise ModelError(f"Batch {batch_id} cannot be read. {error}") from None
    return reply_of(results["only"], api, question.emit, has_files=question.has_files)


def _seconds(name: str, value: float) -> float:
    if type(value) not in (int, float) or not 0.001 <= value < math.inf:
        raise ValueError(f"{name} must be a number of seconds, 0.001 or more, got {value!r:.80}.")
    return value
