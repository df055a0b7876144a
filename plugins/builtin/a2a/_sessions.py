"""A task is a thread in a session's inbox, and the session's reply is its answer."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from datetime import datetime

from a2a.types import Message, Role, Task, TaskState
from a2a.utils.errors import TaskNotFoundError

from olane.plugins.a2a._parts import text_of
from olane.plugins.a2a._tasks import (
    ENDED,
    ENDS_A_STREAM,
    Tasks,
    Update,
    answer,
    artifact_update,
    digest,
    message_in,
    set_status,
    status_update,
)
from olane.plugins.agents import Broker, InboxMessage, Mail

_POLL_SECONDS = 0.25


class SessionTasks(Tasks):
    """The caller writes from an inbox of its own, `a2a.CALLER`, under the broker's limits."""

    def __init__(self, caller: str, broker: Broker, session: str) -> None:
        super().__init__(caller, session)
        self._broker, self._session = broker, session
        self._me = broker.mailbox(f"a2a.{caller}").address

    async def _send(self, message_id: str, text: str, **more: object) -> None:
        ends = {"id": message_id, "from": self._me, "to": self._session}
        letter = InboxMessage.from_json(ends | {"parts": [{"kind": "text", "text": text}]} | more)
        await asyncio.to_thread(self._broker.deliver, letter)

    async def start(self, context: str, message: Message) -> str:
        task_id, metadata = self.id_of(context, message), {"awaitsReply": True, "context": context}
        await self._send(task_id, text_of(message.parts), task={"id": task_id}, metadata=metadata)
        return task_id

    async def reply(self, task: Task, message: Message) -> None:
        await self._send(
            f"{task.id}.{digest(message.message_id)}",
            text_of(message.parts),
            correlationId=task.id,
            metadata={"awaitsReply": True},
        )

    async def cancel(self, task: Task) -> None:
        """What the session has not seen is withdrawn. If it has seen any, it is told."""
        mails = await self._thread(task.id)
        ended, notice = {"id": task.id, "state": "canceled"}, f"{task.id}.cancel"
        parts = [{"kind": "data", "data": {"task": ended}}]
        await self._send(notice, "", parts=parts, task=ended, correlationId=task.id)
        unseen = [m.id for m in mails if m.state == "queued" and m.message.sender == self._me]
        unseen += [notice] if len(unseen) == len(mails) else []
        await asyncio.to_thread(self._broker.acknowledge, self._session, unseen)

    async def _thread(self, task_id: str) -> list[Mail]:
        mails = await asyncio.to_thread(self._broker.log, who=self._me, thread=task_id)
        mails = [mail for mail in mails if self._session in (mail.message.sender, mail.message.to)]
        if not mails or mails[0].id != task_id:
            raise TaskNotFoundError
        return mails

    async def get(self, task_id: str) -> Task:
        mails = await self._thread(task_id)
        if read := [m.id for m in mails if m.message.to == self._me and m.state != "acknowledged"]:
            await asyncio.to_thread(self._broker.acknowledge, self._me, read)
        return self._task(mails)

    def _task(self, mails: Sequence[Mail]) -> Task:
        task = Task(id=mails[0].id, context_id=(mails[0].message.metadata or {}).get("context"))
        for mail in mails:
            mine = mail.message.sender == self._me
            state, role = _state(mail, mine), Role.ROLE_USER if mine else Role.ROLE_AGENT
            time = int(datetime.fromisoformat(mail.message.sent_at).timestamp() * 1000)
            done = state == TaskState.TASK_STATE_COMPLETED
            set_status(task, state, time, None if mine or done else mail.text)
            if done:
                task.artifacts.append(answer(mail.text))
            if state in ENDED:
                break
            task.history.append(message_in(task, role, mail.id, mail.text))
        return task

    async def updates(self, task_id: str) -> AsyncGenerator[Update, None]:
        yield (task := await self.get(task_id))
        while task.status.state not in ENDS_A_STREAM:
            await asyncio.sleep(_POLL_SECONDS)
            before, task = task.status, await self.get(task_id)
            for artifact in task.artifacts:
                yield artifact_update(task, artifact, last=True)
            if task.status != before:
                yield status_update(task)

    async def index(self, context: str) -> Sequence[tuple[str, TaskState, int]]:
        threads: dict[str, list[Mail]] = {}
        prefix = self.prefix_of(context)
        for mail in await asyncio.to_thread(self._broker.log, who=self._me):
            ours = self._session in (mail.message.sender, mail.message.to)
            if ours and mail.thread.startswith(prefix):
                threads.setdefault(mail.thread, []).append(mail)
        tasks = (self._task(mails) for first, mails in threads.items() if mails[0].id == first)
        return [(t.id, t.status.state, t.status.timestamp.ToMilliseconds()) for t in tasks]


def _state(mail: Mail, mine: bool) -> TaskState:
    said = mail.message.task.state if mail.message.task else None
    if mine and said != "canceled":
        said = "submitted" if mail.state == "queued" else "working"
    state: TaskState = getattr(
        TaskState, f"TASK_STATE_{said or 'completed'}".upper().replace("-", "_")
    )
    return state
