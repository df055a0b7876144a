"""A turn as a whole: what its updates add up to."""

from attrs import Factory, define

from olane import File
from olane.plugins.frontends._updates import (
    CallEnded,
    CallStarted,
    NewStep,
    OpenWait,
    Output,
    Retract,
    Text,
    Update,
    Waiting,
)


@define
class TranscriptStep:
    id: str
    text: str = ""
    calls: dict[str, CallStarted] = Factory(dict)


@define
class Transcript:
    """The assistant's side of a turn."""

    id: str
    steps: list[TranscriptStep] = Factory(list)
    ends: dict[str, CallEnded] = Factory(dict)
    output: Output | None = None
    waits: tuple[OpenWait, ...] = ()

    def add(self, update: Update) -> None:
        match update:
            case NewStep():
                self.steps.append(TranscriptStep(update.id))
            case Text():
                self.steps[-1].text += update.text
            case Output():
                self.output = update
            case Retract():
                self.steps[-1].text = ""
                self.output = None
            case CallStarted():
                self.step_of(update.id).calls[update.id] = update
            case CallEnded():
                self.ends[update.id] = update
            case Waiting():
                self.waits = update.waits
                for wait in update.waits:
                    self.add(wait.call)

    def step_of(self, call_id: str) -> TranscriptStep:
        """A call that has not been seen yet belongs to the current step."""
        having_it = (step for step in reversed(self.steps) if call_id in step.calls)
        return next(having_it, self.steps[-1])


@define
class UserMessage:
    id: str
    text: str
    files: list[File] = Factory(list)


def answer_id(lane_id: str) -> str:
    """The id of a turn's answer. The lane's own id can be that of the user's message."""
    return f"{lane_id}:answer"
