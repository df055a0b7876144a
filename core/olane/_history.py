"""The conversation as the model gets it: that of the lanes before this one, then its own."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from attrs import evolve

from olane._codec import cid_text
from olane._model import Conversation, Message
from olane._state import CallState, LaneState
from olane.records import NO_USAGE, Reply

if TYPE_CHECKING:
    from olane._manager import LaneManager


class History:
    def __init__(self, state: LaneState) -> None:
        self._states = [state]  # newest first
        self._earlier: list[LaneState] = []  # those that no summary has replaced
        self._joined: Conversation | None = None
        self._inherited = 0
        self._earlier_characters = 0

    async def load(self, manager: "LaneManager") -> None:
        while link := self._states[-1].start.previous:
            self._states.append((await manager.load(cid_text(link))).state)
        for state in self._states[1:]:
            if state.conversation:
                self._earlier.append(state)
                self._earlier_characters += state.characters
            if state.summarized:
                break

    def find_call(self, key: str) -> CallState | None:
        return next((state.calls[key] for state in self._states if key in state.calls), None)

    def calls(self) -> Iterator[CallState]:
        """Those of the whole conversation, oldest first."""
        for state in reversed(self._states):
            yield from state.calls.values()

    @property
    def tokens(self) -> int:
        """About how much of the model's context is in use."""
        state = self._states[0]
        guessed = (state.characters + (0 if state.summarized else self._earlier_characters)) // 3
        usage = state.reply.usage if state.reply else NO_USAGE
        counted = usage.input_tokens + usage.output_tokens
        return counted if counted > guessed else guessed

    @property
    def conversation(self) -> Conversation:
        own = self._states[0].conversation
        assert own, "no prompt is recorded yet"
        if not self._earlier or self._states[0].summarized:
            return own
        if self._joined is None:
            oldest = self._earlier[-1].conversation or own
            self._joined = Conversation(
                own.system, own.tools, self._earlier_messages(), oldest.summarized_turns
            )
            self._inherited = len(self._joined.messages)
        self._joined.messages += own.messages[len(self._joined.messages) - self._inherited :]
        return self._joined

    def _earlier_messages(self) -> list[Message]:
        # A provider's own form of a reply, such as signed thinking, is good only under the
        # setup that it was made under.
        parts, same_setup = [], True
        for state in self._earlier:
            if state.conversation:
                same_setup = same_setup and state.setup == self._states[0].setup
                parts.append(
                    [m if same_setup else _portable(m) for m in state.conversation.messages]
                )
        return [message for part in reversed(parts) for message in part]


def _portable(message: Message) -> Message:
    return evolve(message, native=None) if isinstance(message, Reply) else message
