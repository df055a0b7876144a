"""The conversation as the model gets it: that of the lanes before this one, then its own."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from olane._journal.codec import cid_text
from olane._journal.state import LaneState
from olane._values.model import Conversation, Message
from olane.records import NO_USAGE, Reply

if TYPE_CHECKING:
    from olane._lanes.manager import LaneManager


class History:
    def __init__(self, state: LaneState, manager: "LaneManager") -> None:
        self._manager = manager
        self._states = [state]  # newest first
        self._earlier: list[LaneState] = []  # those that no summary has replaced
        self._joined: Conversation | None = None
        self._inherited = 0
        self._earlier_characters = 0

    async def load(self) -> None:
        """Back to the last summary, which is all that the model is shown."""
        while not self._states[-1].summarized and (state := await self._load_next()):
            if state.conversation:
                self._earlier.append(state)
                self._earlier_characters += state.characters

    async def _load_next(self) -> LaneState | None:
        if not (link := self._states[-1].start.previous):
            return None
        state = (await self._manager.load(cid_text(link))).state
        if self._states[-1].start.previous == link:  # or another reader has just added it
            self._states.append(state)
        return state

    async def lanes(self) -> list[LaneState]:
        """This lane and every one before it, newest first."""
        while await self._load_next():
            pass
        return self._states

    @property
    def characters(self) -> int:
        state = self._states[0]
        return state.characters + (0 if state.summarized else self._earlier_characters)

    @property
    def tokens(self) -> int:
        """About how much of the model's context is in use."""
        state = self._states[0]
        guessed = self.characters // 3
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
    return replace(message, native=None) if isinstance(message, Reply) else message
