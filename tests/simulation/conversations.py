"""What a conversation must hold: the turns before it, in the order in which they were stored.

A conversation is compared by its *marks*, which are the labels in its intents and its answers.
"""

import re
from functools import cache

from attrs import define

from olane.records import Notice, Reply

SUMMARY = "In short:"
_ASKS = re.compile(r"^Do job <(\S+?)>", re.MULTILINE)
_ANSWERS = re.compile(r"done <(\S+?)>")


@define(eq=False)
class Place:
    """One lane in its conversation. A lane that is erased and started again has another."""

    asks: str
    answers: str
    is_a_workflow: bool
    thread: "list[Place] | None"
    continues: "Place | None"
    source: "Place | None"  # of which it is a fork, or whose intent it replaces
    end: str | None = None
    has_acted: bool = False  # so no crash can have lost its intent
    is_overtaken: bool = False  # a later turn has reached the model
    is_erased: bool = False

    @property
    def earlier_turns(self):
        earlier = self.thread[: self.thread.index(self)] if self.thread else []
        return [place for place in earlier if not place.is_erased]

    @property
    def turn_before(self):
        return next(reversed(self.earlier_turns), None)

    @property
    def has_a_later_turn(self):
        return bool(self.thread) and self.thread[-1] is not self

    @property
    def original(self):
        return self.source.original if self.source else self


def _marks_of(role, text):
    pattern = _ASKS if role == "user" else _ANSWERS
    return [(role, label) for label in pattern.findall(text)]


class Marks:
    def __init__(self, marks, *, is_summarized=False):
        self._marks = marks
        self._is_summarized = is_summarized
        # Each says whether the first `count` marks can be the conversation up to some point.
        self._ends_with = cache(self._ends_with)

    @classmethod
    def of_a_request(cls, messages):
        is_summarized = isinstance(messages[0], Notice) and SUMMARY in messages[0].text
        marks = []
        for message in messages[is_summarized:]:
            if isinstance(message, Notice):
                marks += _marks_of("user", message.text)
            elif isinstance(message, Reply):
                typed = [call.arguments for call in message.calls if call.name == "final_answer"]
                marks += _marks_of("assistant", " ".join([message.text, *typed]))
        return cls(marks, is_summarized=is_summarized)

    @classmethod
    def of_messages(cls, messages):
        marks = []
        for message in messages:
            marks += _marks_of(message["role"], f"{message['content']} {message.get('output')}")
        return cls(marks)

    def __repr__(self):
        return " ".join(f"{role}:{label}" for role, label in self._marks)

    def lead_up_to(self, place):
        return self._opens(place, len(self._marks))

    def end_with(self, place):
        return self._ends_with(place, len(self._marks))

    def _opens(self, place, count):
        if count == 0:
            return self._is_summarized
        return self._marks[count - 1] == ("user", place.asks) and self._precede(place, count - 1)

    def _precede(self, place, count):
        if place.source:
            return self._precede(place.source, count)
        return self._ends_with(place.continues or place.turn_before, count)

    def _ends_with(self, place, count):
        if count == 0 and (place is None or self._is_summarized):
            return True
        if place is None:
            return False
        if place.is_a_workflow:
            return self._precede(place, count)
        if count and self._marks[count - 1] == ("assistant", place.answers):
            return self._opens(place, count - 1)
        if place.end == "completed":
            return False
        if self._opens(place, count):
            return True
        if place.has_acted:
            return False
        # It may have ended before it reached the model, and then it replaces no turn.
        if place.thread and self._ends_with(place.turn_before, count):
            return True
        return self._precede(place, count)
