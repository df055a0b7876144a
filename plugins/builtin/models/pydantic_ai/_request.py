"""A conversation as pydantic-ai's messages."""

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from attrs import frozen
from pydantic_ai.messages import (
    BinaryContent,
    InstructionPart,
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ModelResponsePart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
)
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.native_tools import AbstractNativeTool

from olane import Answer, Conversation
from olane.kit import to_json
from olane.plugins.models._files import FileLimits
from olane.plugins.models._request import GrowingPrompt
from olane.plugins.models.pydantic_ai._files import media_type_of
from olane.plugins.models.pydantic_ai._native import arguments_to_send, restored
from olane.plugins.models.pydantic_ai._tools import definition, legal_name, sendable
from olane.records import Attachment, Notice, Reply

Ask: TypeAlias = Callable[[list[ModelMessage]], Awaitable[Reply]]


@frozen
class _WithFiles:
    """A message whose files are in memory only while a request is under way."""

    before: Sequence[ModelRequestPart]
    labelled_files: Sequence[tuple[str, Attachment]]
    text: str = ""

    def loaded(self, contents: Mapping[Attachment, bytes]) -> ModelRequest:
        content: list[UserContent] = []
        for label, file in self.labelled_files:
            loaded = BinaryContent(contents[file], media_type=media_type_of(file))
            content += [sendable(label), loaded]
        if self.text.strip():
            content.append(self.text)
        return ModelRequest([*self.before, UserPromptPart(content)])


_Encoded: TypeAlias = ModelMessage | _WithFiles


class Request(GrowingPrompt[_Encoded, Ask]):
    native_is_signed = True

    def __init__(
        self,
        conversation: Conversation,
        name: str,
        model: Model,
        limits: FileLimits,
        hosted_tools: Sequence[AbstractNativeTool],
    ) -> None:
        self.limits = limits
        self.tool_names = {legal_name(tool.name): tool.name for tool in conversation.tools}
        system = sendable(conversation.system)
        self.parameters = ModelRequestParameters(
            function_tools=[definition(tool, model) for tool in conversation.tools],
            native_tools=[] if conversation.aside else list(hosted_tools),
            instruction_parts=[InstructionPart(system)] if system.strip() else [],
        )
        super().__init__(conversation, model_name=name)

    @property
    def has_files(self) -> bool:
        return bool(self._files.shown)

    def user(self, notice: Notice) -> list[_Encoded]:
        text = sendable(notice.text)
        if not notice.files:
            return [ModelRequest([UserPromptPart(text)])]
        files = [(f"File {to_json(file.name)}:", file) for file in notice.files]
        return [_WithFiles((), files, text)]

    def assistant(self, reply: Reply, ids: list[str]) -> list[_Encoded]:
        if response := restored(reply, ids):
            return [response]
        parts: list[ModelResponsePart] = []
        if reply.text.strip():
            parts.append(TextPart(sendable(reply.text)))
        for call_id, call in zip(ids, reply.calls, strict=True):
            parts.append(ToolCallPart(legal_name(call.name), arguments_to_send(call), call_id))
        return [ModelResponse(parts)] if parts else []

    def answers(self, answers: tuple[Answer, ...], ids: list[str]) -> list[_Encoded]:
        parts = list(map(_tool_return, ids, answers))
        # Few models take every kind of file in a tool's result, and all do from the user.
        files = [
            (f"File {to_json(file.name)}, from the call {call_id} and not from the user:", file)
            for call_id, answer in zip(ids, answers, strict=False)
            for file in answer.files
        ]
        return [_WithFiles(parts, files) if files else ModelRequest(parts)]

    def ids_for(self, reply: Reply) -> list[str]:
        """Its own go back as they came. Nine letters and digits suit every API, Mistral's too."""
        ids = []
        for call in reply.calls:
            call_id = call.id
            is_usable = reply.model == self._model_name or re.fullmatch("[a-zA-Z0-9]{9}", call_id)
            number = len(self._ids)
            while not is_usable or call_id in self._ids:
                call_id = f"o{number:08}"
                is_usable = True
                number += 1
            self._ids.add(call_id)
            ids.append(call_id)
        return ids

    def _clear(self) -> None:
        self._history: list[_Encoded] = []

    def _add(self, messages: Iterable[_Encoded]) -> None:
        self._history += messages

    async def _post(self, post: Ask) -> Reply:
        files = {place.file for place in self._files.shown}
        contents = {file: (await self._read_file(file)).data for file in files}
        return await post(
            [
                each.loaded(contents) if isinstance(each, _WithFiles) else each
                for each in self._history
            ]
        )


def _tool_return(call_id: str, answer: Answer) -> ToolReturnPart:
    return ToolReturnPart(
        legal_name(answer.call.name),
        sendable(answer.text),
        call_id,
        outcome="failed" if answer.is_error else "success",
    )
