"""Any model of pydantic-ai's, with none of its agent."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from pydantic_ai import models
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.messages import ModelMessage
from pydantic_ai.settings import ModelSettings

from olane import Conversation, Delta, Model
from olane.plugins.models._files import FileRefusedError, is_about_a_file
from olane.plugins.models._request import cached_request
from olane.plugins.models.pydantic_ai import _providers
from olane.plugins.models.pydantic_ai._errors import as_model_error, is_overflow
from olane.plugins.models.pydantic_ai._files import file_limits
from olane.plugins.models.pydantic_ai._reply import ReplyReader
from olane.plugins.models.pydantic_ai._request import Request
from olane.plugins.models.pydantic_ai._settings import (
    HostedTool,
    check_settings,
    checked_hosted_tools,
    recorded,
)
from olane.plugins.prices import context_window
from olane.records import Attachment, Reply

_UNKNOWN_CONTEXT_TOKENS = 128_000


class PydanticAIModel(Model):
    """`model` is `PROVIDER:MODEL` or a pydantic-ai model. `settings` are its `ModelSettings`.

    `hosted_tools` are pydantic-ai's native tools, such as `WebSearchTool()`, or their fields.
    """

    def __init__(
        self,
        model: str | models.Model,
        *,
        hosted_tools: Sequence[HostedTool] = (),
        context_tokens: int | None = None,
        **settings: Any,
    ) -> None:
        if context_tokens is not None and (type(context_tokens) is not int or context_tokens < 1):
            raise TypeError(f"context_tokens must be a positive integer, got {context_tokens!r}.")
        self._given = model
        built = _providers.build(model)
        model_id = model if isinstance(model, str) else built.model_id
        self.name = f"pydantic-ai:{model_id}"
        check_settings(built, settings)
        self._settings = {**(built.settings or {}), **settings}
        self._hosted_tools = checked_hosted_tools(built, hosted_tools)
        self._limits = file_limits(built)
        self.context_tokens = (
            context_tokens
            or built.context_window
            or context_window(self.name)
            or _UNKNOWN_CONTEXT_TOKENS
        )
        # A window from a table is left out, or a newer table would stop a lane from resuming.
        own = {"context_tokens": context_tokens, "hosted_tools": self._hosted_tools}
        own = {name: value for name, value in own.items() if value}
        self._identity = _providers.whereabouts(built) | recorded(self._settings | own)
        self._unused = [built]
        # A client belongs to one event loop, and `olane.run` in two threads has two.
        self._opening: dict[asyncio.AbstractEventLoop, asyncio.Future[models.Model]] = {}

    def identity(self) -> Mapping[str, Any]:
        return self._identity

    def check_file(self, file: Attachment) -> None:
        self._limits.check(file)

    async def reply(self, conversation: Conversation, emit: Callable[[Delta], None]) -> Reply:
        model = await self._opened()
        make = partial(Request, conversation, self.name, model, self._limits, self._hosted_tools)
        request = cached_request(self, conversation, make)
        settings = self._settings_for(model, conversation)
        return await request.send(partial(self._ask, model, settings, request, emit))

    async def close(self) -> None:
        if opening := self._opening.pop(asyncio.get_running_loop(), None):
            model = await opening
            await model.__aexit__(None, None, None)
            self._unused.append(model)

    async def _opened(self) -> models.Model:
        loop = asyncio.get_running_loop()
        if loop not in self._opening:
            try:
                model = self._unused.pop()
            except IndexError:
                model = _providers.build(self._given)
            self._opening[loop] = asyncio.ensure_future(model.__aenter__())
        opening = self._opening[loop]
        return opening.result() if opening.done() else await asyncio.shield(opening)

    def _settings_for(self, model: models.Model, conversation: Conversation) -> ModelSettings:
        settings = dict(self._settings)
        has_cache_setting = any("cache" in name for name in settings)
        # Nothing reads a summary's request again, so writing it to a cache would only cost more.
        if model.profile.get("supports_cache") and not (has_cache_setting or conversation.aside):
            settings["cache"] = True
        if "max_retries" not in _providers.unwrapped(model).unsupported_settings:
            settings["max_retries"] = 0
        if not conversation.tools and "tool_choice" in settings:
            settings["tool_choice"] = "auto"
        return cast(ModelSettings, settings)

    async def _ask(
        self,
        model: models.Model,
        settings: ModelSettings,
        request: Request,
        emit: Callable[[Delta], None],
        messages: list[ModelMessage],
    ) -> Reply:
        reader = ReplyReader(emit, request.tool_names)
        options: dict[str, Any] = {
            "model_settings": settings,
            "model_request_parameters": request.parameters,
            "instrument": False,  # or `Agent.instrument_all` would export every prompt
        }
        try:
            with _providers.no_retries():
                if _providers.can_stream(model):
                    async with model_request_stream(model, messages, **options) as stream:
                        response = await reader.read(stream)
                else:
                    response = await model_request(model, messages, **options)
            return reader.reply(response, needs_finish_reason=model.provider is not None)
        except Exception as error:
            if is_overflow(error):
                return Reply(stop="overflow")
            secrets = _providers.secrets(model, settings, self._hosted_tools)
            failure = as_model_error(error, self.name, secrets)
            status = getattr(error, "status_code", 0)
            if request.has_files and is_about_a_file(status, str(getattr(error, "body", ""))):
                raise FileRefusedError(failure.message) from None
            if status == 413:
                return Reply(stop="overflow")
            raise failure from None
