"""The conversation as the model gets it: that of the lanes before this one, then its own."""

from msgspec.structs import replace

from olane import Answer, Conversation
from olane.kit import LaneState, Runner, cid_text
from olane.records import NO_USAGE, Notice, Reply

Message = Notice | Reply | tuple[Answer, ...]


class History:
    def __init__(self, runner: Runner) -> None:
        self._other_lanes = runner.other_lanes
        self._state = runner.state
        self._states = [runner.state]  # newest first
        self._earlier: list[LaneState] = []  # those that no summary has replaced
        self._earlier_characters = 0
        self._joined: Conversation | None = None
        self._joined_from: Conversation | None = None
        self._inherited = 0

    async def load(self) -> None:
        """Back to the last summary, which is all that the model is shown."""
        while not self._states[-1].summarized and (state := await self._load_next()):
            if state.conversation:
                self._earlier.append(state)
                self._earlier_characters += state.characters

    async def _load_next(self) -> LaneState | None:
        link = self._states[-1].start.previous
        if not link:
            return None
        state = (await self._other_lanes.load(cid_text(link))).state
        if self._states[-1].start.previous == link:  # or another reader has just added it
            self._states.append(state)
        return state

    async def lanes(self) -> list[LaneState]:
        """This lane and every one before it, newest first."""
        while await self._load_next():
            pass
        return self._states

    @property
    def previous(self) -> LaneState | None:
        """The last lane before this one that got as far as a prompt."""
        return self._earlier[0] if self._earlier else None

    @property
    def characters(self) -> int:
        state = self._state
        return state.characters + (0 if state.summarized else self._earlier_characters)

    @property
    def tokens(self) -> int:
        """About how much of the model's context is in use."""
        usage = self._state.reply.usage if self._state.reply else NO_USAGE
        return max(usage.input_tokens + usage.output_tokens, self.characters // 3)

    @property
    def conversation(self) -> Conversation:
        state = self._state
        own = state.conversation
        assert own, "no prompt is recorded yet"
        if not state.model_was_changed and (state.summarized or not self._earlier):
            return own
        if self._joined is None or self._joined_from is not own:
            self._joined = self._join(own)
            self._joined_from = own
        self._joined.messages += own.messages[len(self._joined.messages) - self._inherited :]
        return self._joined

    def _join(self, own: Conversation) -> Conversation:
        states = [self._state] if self._state.summarized else [self._state, *self._earlier]
        parts = []
        same_setup = True
        for state in states:
            assert state.conversation
            same_setup = same_setup and state.setup == self._state.setup
            messages = state.conversation.messages
            parts.append([self._portable(message, state, same_setup) for message in messages])
        joined = [message for part in reversed(parts) for message in part]
        self._inherited = len(joined) - len(own.messages)
        oldest = states[-1].conversation or own
        return Conversation(own.system, own.tools, joined, oldest.summarized_turns)

    def _portable(self, message: Message, state: LaneState, same_setup: bool) -> Message:
        """A provider's own form of a reply, such as signed thinking, fits one model and setup."""
        if not isinstance(message, Reply) or message.native is None:
            return message
        same_model = (message.model or state.start.model) == self._state.model
        return message if same_setup and same_model else replace(message, native=None)


async def history_of(runner: Runner) -> History:
    history: History | None = runner.locals.get(History)
    if history is None:
        history = History(runner)
        await history.load()
        runner.locals[History] = history
    return history
