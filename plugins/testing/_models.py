"""Models that need no network."""

import asyncio
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from olane import Conversation, Delta, Model, ModelError, Price
from olane.kit import to_json
from olane.records import Attachment, Reply, ToolCall

# An answer, a list of calls by name and arguments, a whole reply, or an error to raise.
Turn: TypeAlias = str | Sequence[tuple[str, Any]] | Reply | Exception
_WORD = re.compile(r"\s*\S+|\s+")


class FunctionModel(Model):
    """Calls a function, sync or async, with the conversation. It returns the next turn."""

    price: Price | None = Price(input=0, output=0)

    def __init__(self, function: Callable[[Conversation], Any], *, name: str = "function") -> None:
        self.name = name
        self._function = function

    def check_file(self, file: Attachment) -> None:
        """It takes any."""

    async def reply(self, conversation: Conversation, emit: Callable[[Delta], None]) -> Reply:
        turn = self._function(conversation)
        if type(turn) is not list and inspect.isawaitable(turn):
            turn = await turn
        if isinstance(turn, Exception):
            raise turn
        if isinstance(turn, str):
            turn = Reply(turn)
        elif not isinstance(turn, Reply):
            prefix, calls = f"call_{len(conversation.messages)}", []
            for number, (name, arguments) in enumerate(turn):
                calls.append(ToolCall(f"{prefix}_{number}", name, to_json(arguments)))
            turn = Reply("", tuple(calls))
        for word in _WORD.findall(turn.text):
            emit(Delta(word))
        for call in turn.calls:
            if call.name == "final_answer":
                for word in _WORD.findall(call.arguments):
                    emit(Delta(tool=call.name, arguments=word))
        return turn


class ScriptedModel(FunctionModel):
    """Plays its turns from the start for each lane, and from where it was after a resume.

    A follow-up carries on the conversation, and so the script. A summary takes no turn, and
    nor does a reply in `chat_history`.
    """

    def __init__(self, turns: Sequence[Turn], latency: float = 0) -> None:
        super().__init__(self._later if latency else self._next, name="scripted")
        self._turns, self._latency = list(turns), latency

    async def _later(self, conversation: Conversation) -> Turn:
        await asyncio.sleep(self._latency)
        return self._next(conversation)

    def _next(self, conversation: Conversation) -> Turn:
        if conversation.aside:
            return "A scripted summary."
        # Counted on from the last look, since another host may have taken turns meanwhile.
        messages = conversation.messages
        seen, played = conversation.cache.get(self, (0, conversation.summarized_turns))
        for message in messages[seen:]:
            played += isinstance(message, Reply) and message.model != "chat_history"
        if played >= len(self._turns):
            raise ModelError(f"The script has {len(self._turns)} turns, and the lane wants more.")
        turn: Turn = self._turns[played]
        # An exception is a turn that leaves no reply.
        conversation.cache[self] = len(messages), played + isinstance(turn, Exception)
        return turn
