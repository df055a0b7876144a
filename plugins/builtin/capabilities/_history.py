"""The conversation as the model gets it: that of the lanes before this one, then its own."""

from collections.abc import AsyncIterator

from olane import Conversation
from olane.kit import LaneState, Runner, model_names
from olane.plugins.capabilities._chat import Message
from olane.plugins.capabilities._files import with_files_shown
from olane.plugins.capabilities._past import (
    Past,
    given_part,
    is_left_out,
    joined,
    past_of,
    without_native,
)
from olane.records import NO_USAGE


class History:
    def __init__(self, runner: Runner, past: Past) -> None:
        self.past = past
        self._runner = runner
        self._state = runner.state
        given = given_part(runner.state)
        self._parts = (*past.parts, given) if given else past.parts
        self._earlier_characters = sum(part.characters for part in self._parts)
        self._shown: Conversation | None = None
        self._shown_from: Conversation | None = None
        self._own_shown = 0  # how many of the lane's own messages are in it

    async def lanes(self, state: LaneState) -> AsyncIterator[LaneState]:
        """A lane and every one before it, newest first. Each is read when it is asked for."""
        yield state
        while link := state.previous:
            state = await self._runner.other_lanes.state_at(link)
            if not await is_left_out(self._runner, state, link):
                yield state

    @property
    def characters(self) -> int:
        state = self._state
        return state.characters + (0 if state.summarized else self._earlier_characters)

    @property
    def tokens(self) -> int:
        """About how much of the model's context is in use."""
        usage = self._state.reply.usage if self._state.reply else NO_USAGE
        # A provider reads the prompt again after each of its own searches, and counts each reading.
        readings = 1 + usage.web_searches + usage.file_searches
        return max(usage.input_tokens // readings + usage.output_tokens, self.characters // 3)

    @property
    def messages(self) -> list[Message]:
        """As they were recorded, back to the last summary."""
        assert self._state.conversation, "no prompt is recorded yet"
        return [*self._earlier_messages(), *self._state.conversation.messages]

    def _earlier_messages(self) -> list[Message]:
        state = self._state
        return [] if state.summarized else joined(self._parts, state.setup, state.model)

    async def conversation(self) -> Conversation:
        """As the lane's model is to get it."""
        state = self._state
        own = state.conversation
        assert own, "no prompt is recorded yet"
        is_alone = state.summarized or not self._parts
        if is_alone and not (state.model_was_changed or state.files):
            return own
        if self._shown is None or self._shown_from is not own:
            self._shown = await self._start_of(own)
            self._shown_from = own
            self._own_shown = 0
        new = own.messages[self._own_shown :]
        if (earlier := state.messages_of_earlier_models - self._own_shown) > 0:
            new[:earlier] = without_native(new[:earlier], but_of=model_names(state.model))
        self._shown.messages += [await with_files_shown(self._runner, each) for each in new]
        self._own_shown += len(new)
        return self._shown

    async def _start_of(self, own: Conversation) -> Conversation:
        runner = self._runner
        earlier = self._earlier_messages()
        if any(part.has_files for part in self._parts):
            earlier = [await with_files_shown(runner, each) for each in earlier]
        turns = own.summarized_turns if self._state.summarized else self.past.summarized_turns
        return Conversation(own.system, own.tools, earlier, turns, read_file=runner.read_file)


async def history_of(runner: Runner) -> History:
    history: History | None = runner.locals.get(History)
    if history is None:
        history = runner.locals[History] = History(runner, await past_of(runner))
    return history
