"""A task is a lane, and a context is a chain of follow-ups."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, suppress
from typing import Any

from a2a.types import Message, Role, Task, TaskState
from a2a.utils.errors import InvalidParamsError, UnsupportedOperationError
from attrs import evolve

from olane import Call, File, Host, Lane, LaneNode, LaneStatus, OlaneError
from olane.kit import (
    CAPABILITIES,
    LaneOptions,
    as_file,
    load_payload,
    outer_keys,
    scope_text,
    to_json,
    with_files,
)
from olane.plugins.a2a._parts import text_and_files, text_of
from olane.plugins.a2a._tasks import (
    ANSWER,
    ENDS_A_STREAM,
    Tasks,
    Update,
    answer,
    artifact_update,
    digest,
    file_artifact,
    message_in,
    set_status,
    status_update,
)
from olane.records import Wait

_STATES = {
    LaneStatus.COMPLETED: TaskState.TASK_STATE_COMPLETED,
    LaneStatus.FAILED: TaskState.TASK_STATE_FAILED,
    LaneStatus.CANCELLED: TaskState.TASK_STATE_CANCELED,
}
_WORKING = TaskState.TASK_STATE_WORKING
_NEEDS_APPROVAL = "A call waits for the approval of whoever runs this agent."
# Starts a key in the task's scope. `o://lane` takes only printable keys, so no lane can reach it.
_REPLY = "\ta2a reply "


class LaneTasks(Tasks):
    def __init__(self, caller: str, host: Host, node: LaneNode, options: LaneOptions) -> None:
        super().__init__(caller, node.address)
        self._lanes, self._router, self._node = host.lanes, host.router, node
        self._scope = (options.get("scope") or {}) | {"a2a": caller}
        self._caller = f"o://a2a/{caller}"
        self._options = options | {"scope": self._scope, "caller": self._caller}
        self._store = host.store
        self._scope_text = scope_text(self._scope)
        self._has_tidied = False

    async def _load(self, task_id: str) -> Lane:
        return await self._lanes.load(task_id, scope=self._scope)

    async def start(self, context: str, message: Message) -> str:
        if not self._has_tidied:  # after the tasks that ended, or were deleted, with no one asking
            self._has_tidied = True
            await self._forget_spent_replies(_REPLY)
        task_id = self.id_of(context, message)
        intent, files = text_and_files(message.parts)
        files = [*map(as_file, self._options.get("files") or ()), *files]
        if await self._lanes.list(prefix=task_id, limit=1):
            start = (await self._load(task_id)).state.start
            if start.intent != intent or {*start.files} != {file.attachment for file in files}:
                raise InvalidParamsError("That messageId was used for another message.")
            return task_id
        earlier = await self._lanes.list(prefix=self.prefix_of(context), scope=self._scope)
        previous = next((info.id for info in earlier if info.status.ended), None)
        own: LaneOptions = {"id": task_id, "request_id": context, "previous": previous}
        if files:
            own["files"] = files
        await self._submit(intent, self._options | own)
        return task_id

    async def _submit(self, intent: str, options: LaneOptions) -> None:
        """A call to the node's `intent`, for policies to judge, that does not wait for the lane."""

        async def submit(intent: str) -> None:
            await self._node.submit(intent, **options)

        target = self._router.registry.resolve(self._node.address, "intent")
        target = evolve(target, tool=evolve(target.tool, function=submit))
        call = Call(self._router, self._caller, approved=False)
        await self._router.dispatch(target, {"intent": intent}, call)

    async def reply(self, task: Task, message: Message) -> None:
        text = text_of(message.parts)
        lane = await self._load(task.id)
        # Sent twice, an answer must not land on the next question, even after a restart.
        sent = f"{_REPLY}{lane.id} {digest(str(lane.state.created), message.message_id)}"
        waits = await lane.open_waits()  # first, in case the repeat races with the original
        wait_id = load_payload(await self._store.get(self._scope_text, sent))
        if wait_id is None:
            if not (question := _question(waits)):
                raise UnsupportedOperationError(
                    "This task asks for no input. A client cannot approve a call."
                )
            wait_id = question[1].id
            await self._store.put(self._scope_text, sent, to_json(wait_id))
        for owner, wait in waits:
            if wait.id == wait_id:
                await owner.answer(text, wait.id, by=self._caller)
                await self._resume_with_own_objects(lane)

    async def _forget_spent_replies(self, prefix: str) -> None:
        """A task that has ended takes no message, so it need not know a repeat."""
        for key in await self._store.keys(self._scope_text, prefix):
            info = await self._store.info(key.removeprefix(_REPLY).split()[0])
            if info is None or info.status.ended:
                await self._store.put(self._scope_text, key, None)

    async def _resume_with_own_objects(self, lane: Lane) -> None:
        """After a restart, only this server has the objects that it gives its lanes."""
        given: Any = self._options
        objects = {
            name: given[name]
            for name in ("capabilities", "instructions", "middleware", "output", "prompt_loader")
            if given.get(name) and not isinstance(given[name], str)
        }
        if objects:
            with suppress(OlaneError):  # another host has it, or it stays blocked and says why
                await self._lanes.take_over(lane.id, **objects)

    async def cancel(self, task: Task) -> None:
        await (await self._load(task.id)).cancel()

    async def get(self, task_id: str) -> Task:
        lane = await self._load(task_id)
        if lane.info.blocked and not lane.state.last_status.error:
            await self._resume_with_own_objects(lane)
        return await self._task(lane)

    async def _task(self, lane: Lane) -> Task:
        if lane.status.ended:
            await lane.store()  # an end is told only once it is synced
            if lane.state.waits:
                await self._forget_spent_replies(f"{_REPLY}{lane.id} ")
        task = Task(id=lane.id, context_id=str(lane.state.start.request_id))
        task.history.append(message_in(task, Role.ROLE_USER, f"{lane.id}.intent", lane.intent))
        state, said = await self._state(lane)
        set_status(task, state, lane.info.updated, said)
        if state == TaskState.TASK_STATE_COMPLETED:
            task.artifacts.append(answer(_result(lane)))
            for number, file in enumerate(await _files_of_result(lane), 1):
                task.artifacts.append(file_artifact(number, file))
            task.metadata.update({"cid": lane.cid})
        return task

    async def _state(self, lane: Lane) -> tuple[TaskState, str | None]:
        if lane.status is not LaneStatus.WAITING:
            return _STATES.get(lane.status, _WORKING), lane.error
        # In this order, so that waits which an answer has overtaken are not asked again.
        if (await self._lanes.info(lane.id)).signalled:
            return _WORKING, None
        waits = await lane.open_waits()
        if question := _question(waits):
            return TaskState.TASK_STATE_INPUT_REQUIRED, question[1].question
        if any(_is_the_operators(owner, wait) for owner, wait in waits):
            return TaskState.TASK_STATE_AUTH_REQUIRED, _NEEDS_APPROVAL
        return _WORKING, None

    async def updates(self, task_id: str) -> AsyncGenerator[Update, None]:
        lane = await self._load(task_id)
        async with aclosing(lane.events(lane.position - 1, through_waits=True)) as events:
            await anext(events)  # from here on, deltas are kept for this reader
            yield (task := await self._task(lane))
            if task.status.state in ENDS_A_STREAM:
                return
            typed: list[str] = []
            async for event in events:
                if event.type == "delta" and not event.data.reset:
                    if event.data.text:  # a typed result goes only when it is whole and checked
                        yield artifact_update(task, answer(event.data.text), append=bool(typed))
                        typed.append(event.data.text)
                elif event.type == "delta" or (event.type == "reply" and event.data.calls):
                    typed = []  # that was not the answer, and the next text replaces it
                elif event.type == "status" and event.data is not lane.state.last_status:
                    if task.status.state != _WORKING:
                        set_status(task, _WORKING, event.time)
                        yield status_update(task)
                elif event.type == "status":
                    before, task = task.status.state, await self._task(lane)
                    for artifact in task.artifacts:
                        is_text_so_far = bool(typed) and artifact.artifact_id == ANSWER
                        told = is_text_so_far and "".join(typed) == _result(lane)
                        rest = answer("") if told else artifact
                        yield artifact_update(task, rest, append=told, last=True)
                    if task.status.state != before:
                        yield status_update(task)
                    if task.status.state in ENDS_A_STREAM:
                        return

    async def index(self, context: str) -> Sequence[tuple[str, TaskState, int]]:
        found, prefix = [], self.prefix_of(context)
        for info in await self._lanes.list(prefix=prefix, scope=self._scope, limit=None):
            state = _STATES.get(info.status, _WORKING)
            if info.status is LaneStatus.WAITING:
                state, _ = await self._state(await self._load(info.id))
            found.append((info.id, state, info.updated))
        return found


def _result(lane: Lane) -> Any:
    return load_payload(lane.state.steps[-1].record.value)


async def _files_of_result(lane: Lane) -> list[File]:
    """Not all that its tools returned: those were for the lane, and the client is a stranger."""
    result = _result(lane)
    if isinstance(result, str) or not lane.state.files:
        return []
    return list(dict.fromkeys(_files_in(with_files(result, await lane.files()))))


def _files_in(value: Any) -> Iterator[File]:
    if isinstance(value, File):
        yield value
    elif isinstance(value, (list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _files_in(item)


def _question(waits: Sequence[tuple[Lane, Wait]]) -> tuple[Lane, Wait] | None:
    """The first that is the client's to answer. One put to a session through the broker is not."""
    for owner, wait in waits:
        by_mail = _asker(owner, wait)[0] == "o://agents"
        if wait.kind == "answer" and not (by_mail or _is_the_operators(owner, wait)):
            return owner, wait
    return None


def _is_the_operators(owner: Lane, wait: Wait) -> bool:
    """A client may be a model, which must not choose a setting such as where a secret goes."""
    return wait.kind == "approval" or _asker(owner, wait) == (CAPABILITIES, "configure")


def _asker(owner: Lane, wait: Wait) -> tuple[str, str]:
    call = owner.state.calls.get(next(iter(outer_keys(wait.key)), ""))
    return (call.attempt.address, call.attempt.method) if call and call.attempt else ("", "")
