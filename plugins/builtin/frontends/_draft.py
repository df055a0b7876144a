"""The steps of a turn, and the text of the one that the model is still writing."""

from collections.abc import Iterator
from typing import Any

from olane.plugins.frontends._updates import Content, NewStep, Output, Retract, Text


class Draft:
    """Live text is only a preview. The recorded reply decides what the client is left with."""

    def __init__(self, turn_id: str) -> None:
        self.last_reply = ""
        self._turn_id = turn_id
        self._steps = 0
        self._is_open = False
        self._text = ""
        self._has_output = False
        self._still_to_come = ""

    def add_text(self, text: str) -> Iterator[Content]:
        if self._still_to_come.startswith(text):
            self._still_to_come = self._still_to_come.removeprefix(text)
            return
        self._still_to_come = ""
        yield from self._open()
        self._text += text
        yield Text(text)

    def set_output(self, value: Any) -> Iterator[Content]:
        yield from self._open()
        self._has_output = True
        yield Output(value)

    def retract(self) -> Iterator[Content]:
        if self._text or self._has_output:
            yield Retract()
        self._text = ""
        self._has_output = False

    def commit(self, text: str, *, deltas_may_follow: bool = False) -> Iterator[Content]:
        """A handoff's deltas are relayed by its parent, so its record can overtake them."""
        yield from self._open()
        if not text.startswith(self._text):
            yield from self.retract()
        rest = text.removeprefix(self._text)
        if rest:
            yield Text(rest)
        self._still_to_come = self._still_to_come + rest if deltas_may_follow else ""
        self.last_reply = text
        self._is_open = False
        self._text = ""
        self._has_output = False

    def ensure_step(self) -> Iterator[Content]:
        """For what comes with no reply before it, as all of a workflow does."""
        if not self._steps:
            yield from self.commit("")

    def _open(self) -> Iterator[Content]:
        if not self._is_open:
            self._is_open = True
            self._steps += 1
            yield NewStep(f"{self._turn_id}:step-{self._steps}")
