"""A2A's methods, over the tasks of whoever calls."""

from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any, NoReturn

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers.request_handler import RequestHandler, validate_request_params
from a2a.types import Message, Task, TaskState
from a2a.utils import errors
from a2a.utils.task import apply_history_length, validate_history_length, validate_page_size

from olane import ErrorCode, OlaneError, StoreError
from olane.kit import logger, redacted_message
from olane.plugins.a2a._tasks import ENDED, Tasks, Update, digest

_PAGE = 50
_LONGEST_CONTEXT = 1024
_OUR_FAULTS = ErrorCode.NOT_CONFIGURED, ErrorCode.UNKNOWN


@contextmanager
def _as_a2a_errors() -> Iterator[None]:
    try:
        yield
    except OlaneError as error:
        if isinstance(error, StoreError) or error.code in _OUR_FAULTS:
            logger.error("An A2A request failed: %s", redacted_message(error))
            raise errors.InternalError("The agent failed. Its log has the cause.") from error
        if error.code is ErrorCode.NOT_FOUND:
            raise errors.TaskNotFoundError from error
        raise errors.InvalidParamsError(redacted_message(error)) from error


class Handler(RequestHandler):
    def __init__(self, by_caller: Mapping[str, Tasks], extended_card: types.AgentCard) -> None:
        self._by_caller, self._extended_card = by_caller, extended_card

    def _tasks(self, context: ServerCallContext) -> Tasks:
        return self._by_caller[context.user.user_name]

    async def _get(self, task_id: str, context: ServerCallContext) -> Task:
        tasks = self._tasks(context)
        if not task_id.startswith(tasks.prefix):
            raise errors.TaskNotFoundError
        with _as_a2a_errors():
            return await tasks.get(task_id)

    async def _take(self, params: types.SendMessageRequest, context: ServerCallContext) -> str:
        """Start a task with the message, or give it to the task that it names."""
        tasks, message = self._tasks(context), params.message
        validate_history_length(params.configuration)
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        if len(message.context_id) > _LONGEST_CONTEXT:
            raise errors.InvalidParamsError(f"A contextId has up to {_LONGEST_CONTEXT} characters.")
        if not message.task_id:
            new = digest(tasks.prefix, message.message_id)
            return await tasks.start(message.context_id or new, message)
        task = await self._get(message.task_id, context)
        if message.context_id not in ("", task.context_id):
            raise errors.InvalidParamsError("That task belongs to another context.")
        if task.status.state in ENDED:
            raise errors.UnsupportedOperationError("That task has ended. Send only its contextId.")
        await tasks.reply(task, message)
        return task.id

    @validate_request_params
    async def on_message_send(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> Task | Message:
        with _as_a2a_errors():
            tasks, task_id = self._tasks(context), await self._take(params, context)
            if not params.configuration.return_immediately:
                async with aclosing(tasks.updates(task_id)) as updates:
                    async for update in updates:
                        status = getattr(update, "status", None)
                        if status and status.state == TaskState.TASK_STATE_AUTH_REQUIRED:
                            break
            return apply_history_length(await tasks.get(task_id), params.configuration)

    @validate_request_params
    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Update, None]:
        with _as_a2a_errors():
            task_id = await self._take(params, context)
            async with aclosing(self._tasks(context).updates(task_id)) as updates:
                async for update in updates:
                    whole = isinstance(update, Task)
                    yield apply_history_length(update, params.configuration) if whole else update

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Update, None]:
        if (await self._get(params.id, context)).status.state in ENDED:
            raise errors.UnsupportedOperationError("That task has ended.")
        with _as_a2a_errors():
            async with aclosing(self._tasks(context).updates(params.id)) as updates:
                async for update in updates:
                    yield update

    @validate_request_params
    async def on_get_task(self, params: types.GetTaskRequest, context: ServerCallContext) -> Task:
        validate_history_length(params)
        return apply_history_length(await self._get(params.id, context), params)

    @validate_request_params
    async def on_cancel_task(
        self, params: types.CancelTaskRequest, context: ServerCallContext
    ) -> Task:
        if (task := await self._get(params.id, context)).status.state not in ENDED:
            with _as_a2a_errors():
                await self._tasks(context).cancel(task)
            task = await self._get(params.id, context)
        if task.status.state != TaskState.TASK_STATE_CANCELED:
            raise errors.TaskNotCancelableError("That task has ended.")
        return task

    @validate_request_params
    async def on_list_tasks(
        self, params: types.ListTasksRequest, context: ServerCallContext
    ) -> types.ListTasksResponse:
        validate_history_length(params)
        validate_page_size(size := params.page_size if params.HasField("page_size") else _PAGE)
        since = params.status_timestamp_after.ToMilliseconds()
        with _as_a2a_errors():
            index = await self._tasks(context).index(params.context_id)
        keys = [
            f"{time:015}/{task_id}"
            for task_id, state, time in index
            if params.status in (0, state) and time >= since
        ]
        rest = sorted((key for key in keys if key < (params.page_token or "~")), reverse=True)
        page = [await self._get(key.partition("/")[2], context) for key in rest[:size]]
        return types.ListTasksResponse(
            tasks=[apply_history_length(task, params) for task in page],
            next_page_token=rest[size - 1] if len(rest) > size else "",
            page_size=size,
            total_size=len(keys),
        )

    async def on_get_extended_agent_card(self, params: Any, context: Any) -> types.AgentCard:
        return self._extended_card

    async def _no_push(self, params: Any, context: Any) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push
