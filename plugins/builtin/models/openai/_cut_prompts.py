"""Finding out that a server dropped part of a prompt without saying so, as Ollama does.

A low count of tokens proves nothing, since some servers leave out those that were cached. So it
leads only to a trial: the prompt is sent afresh, and again with words added to its early messages.
A server that reads it all counts all of those words.
"""

import secrets
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from attrs import define, evolve
from msgspec.structs import replace

from olane import Conversation
from olane.plugins.models._files import Message
from olane.records import Notice, Reply

# The input tokens that the server reports, or None if it refuses the prompt or reports none.
CountTokens: TypeAlias = Callable[[Conversation], Awaitable[int | None]]

_SMALLEST_WINDOW = 2048
_USUAL_WINDOWS = (2048, 4096, 8192, 16384, 32768)
_MOST_BYTES_A_TOKEN = 6  # prose has about 4.5, and code and JSON fewer
_TEMPLATE_BYTES = 32  # what a chat template may put around a message
_WORD = "the "  # at least one token in any vocabulary
_FEW_WORDS = 24


@define
class PromptSize:
    """Of one conversation, in bytes of text. No text has more tokens than bytes."""

    total: int = 0
    largest_message: int = 0
    total_before: int = 0
    tokens_before: int = 0
    _measured: int = 0

    def grow(self, conversation: Conversation) -> None:
        if not self.total:
            tools = (each.name + each.description + each.schema for each in conversation.tools)
            self.total = _size(conversation.system) + sum(map(_size, tools))
        for message in conversation.messages[self._measured :]:
            size = _size_of(message)
            self.total += size
            self.largest_message = max(self.largest_message, size)
        self._measured = len(conversation.messages)

    def was_read(self, tokens: int) -> None:
        self.total_before = self.total
        self.tokens_before = tokens


class CutDetector:
    """One for each model, so that all its lanes gain from a trial."""

    def __init__(self, *, is_self_hosted: bool) -> None:
        # Stopping just short of a round number is a weak sign, worth only a trial that is free.
        self._likely_windows = _USUAL_WINDOWS if is_self_hosted else ()
        self.tokens_read = 0
        """The most that the server is known to take."""
        self._bytes_read = 0
        self._is_beyond_trial = False

    async def was_cut(
        self,
        conversation: Conversation,
        size: PromptSize,
        tokens: int,
        window: int | None,
        count: CountTokens,
    ) -> bool:
        """`tokens` is what the server reported, and `window` its context, if it tells."""
        size.grow(conversation)
        is_in_doubt = tokens and self._is_in_doubt(size, tokens, window)
        if is_in_doubt and not await self._reads_it_all(conversation, size, window, count):
            return True
        self.tokens_read = max(self.tokens_read, tokens)
        size.was_read(tokens)
        return False

    def _is_in_doubt(self, size: PromptSize, tokens: int, window: int | None) -> bool:
        added = size.total - size.total_before
        if window:
            could_pass_it = size.tokens_before + added > window
            # It drops whole messages until the rest fit, or else keeps half a window of tokens.
            has_no_room = tokens + size.largest_message > window or _is_at(tokens, window // 2)
            return could_pass_it and has_no_room
        if self._is_beyond_trial or size.total < 2 * _SMALLEST_WINDOW:
            return False
        possible = (each for each in self._likely_windows if each + 4 >= self.tokens_read)
        if any(_is_at(tokens, each) for each in possible):
            return True
        grew_too_little = (tokens - size.tokens_before) * _MOST_BYTES_A_TOKEN < added
        return grew_too_little and size.total > self._bytes_read

    async def _reads_it_all(
        self, conversation: Conversation, size: PromptSize, window: int | None, count: CountTokens
    ) -> bool:
        places = _places_to_pad(conversation)
        plain = await count(_padded(conversation, places, 0))
        # If a prompt of twice the length is read too, the next turns need no trial.
        many_words = max(_FEW_WORDS, (plain or 0) // (len(places) or 1))
        for words in (_FEW_WORDS,) if window else (many_words, _FEW_WORDS):
            padded = plain and await count(_padded(conversation, places, words))
            is_a_fixed_count = padded == plain and (plain or 0) < _SMALLEST_WINDOW // 2
            if not (plain and padded) or is_a_fixed_count:
                self._is_beyond_trial = True
                return True
            if padded - plain >= words * len(places) - _FEW_WORDS // 2:
                self.tokens_read = max(self.tokens_read, padded)
                if words > _FEW_WORDS:
                    self._bytes_read = max(self._bytes_read, size.total * 3 // 2)
                return True
        return False


def _is_at(tokens: int, limit: int) -> bool:
    return limit * 0.97 <= tokens <= limit + 4


def _places_to_pad(conversation: Conversation) -> set[int]:
    """A server drops the oldest messages, those after the first, or those in the middle."""
    places = [at for at, each in enumerate(conversation.messages) if not isinstance(each, Reply)]
    return {*places[:2], *places[len(places) // 2 :][:1]}


def _padded(conversation: Conversation, places: set[int], words: int) -> Conversation:
    """A new number at the start keeps the server from using its cache."""
    number = f"{secrets.randbelow(10**9):09d} "
    padding = _WORD * (words + 1)
    messages = list(conversation.messages)
    for place in places:
        message = messages[place]
        if isinstance(message, Notice):
            messages[place] = replace(message, text=padding + message.text)
        elif isinstance(message, tuple):
            messages[place] = (replace(message[0], text=padding + message[0].text), *message[1:])
    tools = conversation.tools
    if tools:
        tools = (replace(tools[0], description=number + tools[0].description), *tools[1:])
    # These words are never dropped, so they tell a real count from a fixed one.
    system = number + _WORD * min(words, 4) + conversation.system
    return evolve(conversation, system=system, tools=tools, messages=messages, aside=True)


def _size_of(message: Message) -> int:
    if isinstance(message, tuple):
        return sum(_size(answer.text) for answer in message)
    calls = message.calls if isinstance(message, Reply) else ()
    return _size(message.text) + sum(_size(call.name + call.arguments) for call in calls)


def _size(text: str) -> int:
    return len(text.encode(errors="replace")) + _TEMPLATE_BYTES
