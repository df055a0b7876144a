"""The conversation of the lanes before this one, found with a bounded number of reads.

It is a list of parts: the messages of one lane, or a recap of several. When the list grows long,
a lane merges its newest parts and records them as a recap, which later lanes read in their place.
"""

from collections.abc import Collection, Sequence
from itertools import takewhile

import msgspec
from attrs import frozen
from msgspec.structs import replace

from olane import Answer, Middleware
from olane.kit import LaneState, Runner, characters_of, model_names
from olane.plugins.capabilities._chat import Message, files_of, from_chat
from olane.plugins.capabilities._effects import handed_to, own_effects
from olane.plugins.capabilities._loaders import prompts_of
from olane.plugins.capabilities._own_tools import FINAL_ANSWER
from olane.records import Link, Recap, Reply, Setup

_MOST_PARTS = 16
_RECAP = msgspec.json.Decoder(list[Message])


@frozen
class Part:
    messages: Sequence[Message]
    characters: int
    setup: Setup | None  # under which its replies were given, if it has any of a model's
    oldest: Link | None  # the first lane that it covers
    level: int = 0
    has_files: bool = False
    native_models: frozenset[str] = frozenset()


@frozen
class Past:
    """It goes back to the last summary, which is all that the model is shown."""

    parts: tuple[Part, ...] = ()
    summarized_turns: int = 0
    tools_of: tuple[str, Setup] | None = None  # the node and setup of the last lane that had one


_NO_PAST = Past()


def new_part(
    messages: Sequence[Message],
    characters: int,
    setup: Setup | None,
    oldest: Link | None,
    level: int = 0,
) -> Part:
    has_files = any(map(files_of, messages))
    models = frozenset(each.model for each in messages if type(each) is Reply and each.native)
    return Part(messages, characters, setup, oldest, level, has_files, models)


async def past_of(runner: Runner) -> Past:
    state = runner.state
    if not state.previous:
        return _NO_PAST
    if state.memo is None:
        state.memo = await _read_past(runner, state)
    past: Past = state.memo
    return past


async def _read_past(runner: Runner, state: LaneState) -> Past:
    newest_first: list[Part] = []
    start = _NO_PAST
    tools_of = None
    while state.previous:
        if state.memo is not None:
            start = state.memo
            break
        link = state.recap.oldest if state.recap else state.previous
        earlier = await runner.other_lanes.state_at(link)
        part, summary = await _part_of(runner, earlier, link)
        if state.recap:
            messages = _RECAP.decode(state.recap.messages)
            part = new_part(messages, state.recap.characters, state.setup, link, state.recap.level)
        newest_first.append(part)
        if earlier.setup and not (tools_of or state.recap):
            tools_of = earlier.start.node, earlier.setup
        if summary is not None:
            start = Past(summarized_turns=summary)
            break
        state = earlier
    parts = (*start.parts, *reversed(newest_first))
    return Past(parts, start.summarized_turns, tools_of or start.tools_of)


def given_part(state: LaneState) -> Part | None:
    """The messages that a lane's caller already had."""
    if state.given_messages is None:
        return None
    given = state.given_messages
    characters = len(given.messages) + characters_of(given.files)
    return new_part(from_chat(given, state.earlier_turns), characters, None, None)


async def _part_of(runner: Runner, state: LaneState, link: Link) -> tuple[Part, int | None]:
    """With the number of turns that its summary stands for, if it starts from one."""
    messages: list[Message] = []
    characters = 0
    summary = None
    if given := given_part(state):
        messages += given.messages
        characters = given.characters
    setup = state.setup
    speaker: LaneState | None = None if await is_left_out(runner, state, link) else state
    while speaker and speaker.conversation:
        if speaker.summarized:
            messages = []
            characters = 0
            summary = speaker.conversation.summarized_turns
        messages += _own_messages(speaker, keep_native=speaker is state)
        characters += speaker.characters
        speaker = await _splice_handoff(runner, speaker, messages)
    if link.position and state.handoff:
        _drop_the_answer(messages)
    return new_part(messages, characters, setup, link), summary


async def is_left_out(runner: Runner, state: LaneState, link: Link) -> bool:
    """Whether a guardrail refused an earlier lane's intent, or may have been about to.

    A guardrail judges only the new intent, so a cancel in time would get any text past it.
    """
    if state.was_turned_away:
        return True
    if link.position or state.start.previous_position:
        return False  # a fork links only to a lane whose intent was answered
    unheard = set(state.definition.middleware)
    if state.was_answered:
        child = await handed_to(runner, state)
        if child is None or child.was_answered or own_effects(state):
            return False
        unheard = set(child.definition.middleware) - unheard
    # Of middleware that this lane lacks, nothing is known but the name.
    harmless = {each.name for each in runner.middleware if type(each).model is Middleware.model}
    return bool(unheard - harmless)


def _drop_the_answer(messages: list[Message]) -> None:
    """That of a handoff, which a fork gives afresh."""
    last = messages[-1] if messages else None
    if type(last) is Reply:
        del messages[-1]
    elif type(last) is tuple and [each.call.name for each in last] == [FINAL_ANSWER]:
        del messages[-2:]


def _own_messages(state: LaneState, *, keep_native: bool) -> list[Message]:
    assert state.conversation
    own = state.conversation.messages
    messages: list[Message] = []
    for message in own[:-1] if state.unanswered else own:
        if type(message) is Reply and message.native:
            native = message.native if keep_native else None
            message = replace(message, native=native, model=message.model or state.start.model)
        messages.append(message)
    return messages


async def _splice_handoff(
    runner: Runner, state: LaneState, messages: list[Message]
) -> LaneState | None:
    """The lane that took the conversation over. Its messages stand for the result of that call."""
    child = await handed_to(runner, state)
    if state.handoff is None or child is None or child.was_turned_away:
        return None
    asked = state.calls[state.handoff.rpartition(".")[0]].request
    if asked is None:  # a fork went back to that node by itself
        return child
    if type(messages[-1]) is not tuple:  # the model has gone on since
        return None
    text = await prompts_of(runner).message("handed_over", node=child.start.node)
    messages[-1] = tuple(
        Answer(each.call, text, False) if each.call == asked else each for each in messages[-1]
    )
    return child


def without_native(messages: Sequence[Message], *, but_of: Collection[str] = ()) -> list[Message]:
    """A provider's own form of a reply, such as signed thinking, fits one model and setup."""
    return [
        replace(each, native=None) if type(each) is Reply and each.model not in but_of else each
        for each in messages
    ]


def joined(parts: Sequence[Part], setup: Setup | None, model: str | None) -> list[Message]:
    """Without a `model`, the replies of every model keep their form, if the setup is the same."""
    newest_first = []
    is_same_setup = True
    names = model_names(model or "")
    for part in reversed(parts):
        is_same_setup = is_same_setup and part.setup in (setup, None)
        if part.native_models and not is_same_setup:
            newest_first.append(without_native(part.messages))
        elif model and part.native_models.difference(names):
            newest_first.append(without_native(part.messages, but_of=names))
        else:
            newest_first.append(list(part.messages))
    messages: list[Message] = []
    for each in reversed(newest_first):
        messages += each
    return messages


def record_a_recap_if_due(runner: Runner, past: Past) -> None:
    """Parts of one level are merged together, so each message is copied only a few times."""
    parts = past.parts
    if len(parts) < _MOST_PARTS:
        return
    level = parts[-2].level
    merged = list(takewhile(lambda part: part.level <= level, reversed(parts)))[::-1]
    state = runner.state
    oldest = merged[0].oldest
    assert oldest
    messages = joined(merged, state.setup, None)
    characters = sum(part.characters for part in merged)
    runner.record(Recap(msgspec.json.encode(messages).decode(), oldest, level + 1, characters))
    part = new_part(messages, characters, state.setup, oldest, level + 1)
    state.memo = Past((*parts[: -len(merged)], part), past.summarized_turns, past.tools_of)
