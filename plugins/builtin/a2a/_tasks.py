"""What stands behind the bridge. Tasks are read from a journal or an inbox, and kept nowhere."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from typing import Any, TypeAlias

from a2a.types import (
    AgentSkill,
    Artifact,
    Message,
    Role,
    Task,
    TaskArtifactUpdateEvent,
    TaskState,
    TaskStatus,
    TaskStatusUpdateEvent,
)

from olane import File
from olane.kit import to_json
from olane.plugins.a2a._parts import part_of

Update: TypeAlias = Task | TaskStatusUpdateEvent | TaskArtifactUpdateEvent
ANSWER = "answer"
ENDED = frozenset(
    {
        TaskState.TASK_STATE_COMPLETED,
        TaskState.TASK_STATE_FAILED,
        TaskState.TASK_STATE_CANCELED,
        TaskState.TASK_STATE_REJECTED,
    }
)
# A stream goes on through AUTH_REQUIRED, since the approval comes by another way.
ENDS_A_STREAM = ENDED | {TaskState.TASK_STATE_INPUT_REQUIRED}


class Tasks(ABC):
    """One caller's tasks. The handler has checked that an id is under `prefix`."""

    def __init__(self, caller: str, address: str) -> None:
        self.prefix = f"a2a.{digest(caller, address)}."

    def prefix_of(self, context: str) -> str:
        return self.prefix + (context and f"{digest(context)}.")

    def id_of(self, context: str, message: Message) -> str:
        """A message that is sent again finds its task, and starts no second one."""
        return self.prefix_of(context) + digest(message.message_id)

    @abstractmethod
    async def start(self, context: str, message: Message) -> str: ...

    @abstractmethod
    async def reply(self, task: Task, message: Message) -> None:
        """To a task that has not ended."""

    @abstractmethod
    async def get(self, task_id: str) -> Task: ...

    @abstractmethod
    def updates(self, task_id: str) -> AsyncGenerator[Update, None]:
        """The task, and then its changes until it ends or needs input."""

    @abstractmethod
    async def cancel(self, task: Task) -> None: ...

    @abstractmethod
    async def index(self, context: str) -> Sequence[tuple[str, TaskState, int]]:
        """Each task's id, state and time of last change."""


def digest(*texts: str) -> str:
    return hashlib.sha256(to_json(texts).encode()).hexdigest()[:20]


def skill(name: str, description: str) -> AgentSkill:
    return AgentSkill(id=name, name=name, description=description or name, tags=["olane"])


def set_status(task: Task, state: TaskState, time: int, said: str | None = None) -> None:
    status = TaskStatus(state=state)
    status.timestamp.FromMilliseconds(time)
    if said:
        status.message.CopyFrom(message_in(task, Role.ROLE_AGENT, digest(str(time), said), said))
    task.status.CopyFrom(status)


def message_in(task: Task, role: Role, message_id: str, text: str) -> Message:
    ids = {"message_id": message_id, "task_id": task.id, "context_id": task.context_id}
    return Message(role=role, parts=[part_of(text)], **ids)


def answer(value: Any) -> Artifact:
    return Artifact(artifact_id=ANSWER, name=ANSWER, parts=[part_of(value)])


def file_artifact(number: int, file: File) -> Artifact:
    return Artifact(artifact_id=f"file-{number}", name=file.name, parts=[part_of(file)])


def status_update(task: Task) -> TaskStatusUpdateEvent:
    return TaskStatusUpdateEvent(task_id=task.id, context_id=task.context_id, status=task.status)


def artifact_update(
    task: Task, artifact: Artifact, *, append: bool = False, last: bool = False
) -> TaskArtifactUpdateEvent:
    return TaskArtifactUpdateEvent(
        task_id=task.id,
        context_id=task.context_id,
        artifact=artifact,
        append=append,
        last_chunk=last,
    )
