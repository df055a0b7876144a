"""What the requests of the two APIs have in common."""

import json
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

from attrs import evolve, frozen

from olane import Answer, Conversation
from olane.kit import to_json
from olane.plugins.models._body import base64_of
from olane.plugins.models._files import FileLimits
from olane.plugins.models._request import GrowingRequest
from olane.plugins.models._schemas import schema_for_openai
from olane.plugins.models._shared import arguments_of
from olane.plugins.models.openai._cut_prompts import PromptSize
from olane.plugins.models.openai._quirks import Quirk
from olane.records import Attachment, Reply, ToolCall, ToolSpec

_ONLY_WITH_TOOLS = ("tool_choice", "parallel_tool_calls", "max_tool_calls")


@frozen
class Options:
    """What a model puts into each of its requests."""

    model_name: str
    settings: Mapping[str, Any]
    hosted_tools: Sequence[Mapping[str, Any]]
    quirks: frozenset[Quirk]

    def with_quirk(self, quirk: Quirk) -> Self:
        return evolve(self, quirks=self.quirks | {quirk})


class OpenAIRequest(GrowingRequest):
    limits = FileLimits(
        image_bytes=20_000_000,
        request_bytes=36_000_000,  # 48 MB as base64, which leaves 2 MB for the text
        request_files=500,
    )

    def __init__(
        self,
        conversation: Conversation,
        options: Options,
        head: Mapping[str, Any],
        opening: Sequence[dict[str, Any]] = (),
    ) -> None:
        self._conversation = conversation
        self.options = options
        self.size = PromptSize()
        super().__init__(conversation, head, opening=opening, model_name=options.model_name)

    @abstractmethod
    def adapted_to(self, complaint: str) -> Self | None:
        """The same request in a form that avoids what a server has refused, if there is one."""

    def _encode_reply(self, index: int, reply: Reply) -> None:
        if reply.stop == "overflow":  # its text is for the user, and not the model's
            reply = Reply(calls=reply.calls, model=reply.model)
        super()._encode_reply(index, reply)

    def ids_for(self, reply: Reply) -> list[str]:
        """A server's own ids go back as they came. Others get the one form that Mistral takes."""
        ids = []
        for call in reply.calls:
            call_id = call.id if reply.model == self._model_name else ""
            number = len(self._ids)
            while not call_id or call_id in self._ids:
                call_id = f"c{number:08d}"
                number += 1
            self._ids.add(call_id)
            ids.append(call_id)
        return ids


def head_of(
    conversation: Conversation, options: Options, functions: list[dict[str, Any]]
) -> dict[str, Any]:
    """A request without its messages."""
    head = {**options.settings, "stream": True}
    hosted = () if conversation.aside else options.hosted_tools
    if functions or hosted:
        return head | {"tools": [*functions, *hosted]}
    return {name: value for name, value in head.items() if name not in _ONLY_WITH_TOOLS}


def native_of(reply: Reply) -> dict[str, Any]:
    """Version 1 of the journal did not record who gave a reply, so it may be another's form."""
    native = json.loads(reply.native or "{}")
    return native if isinstance(native, dict) else {}


def function_of(spec: ToolSpec) -> dict[str, Any]:
    parameters = schema_for_openai(spec)
    return {"name": spec.name, "description": spec.description, "parameters": parameters}


def arguments_text(call: ToolCall) -> str:
    """The model's own spelling keeps the server's cache warm, but broken JSON would be refused."""
    return call.arguments if arguments_of(call) else "{}"


def answer_text(answer: Answer) -> str:
    """Neither API has a flag for an error."""
    return to_json({"error": answer.text}) if answer.is_error else answer.text


def data_url(file: Attachment) -> str:
    return f"data:{file.media_type};base64,{base64_of(file)}"


def pdf_fields(file: Attachment) -> dict[str, str]:
    name = file.name if file.name.lower().endswith(".pdf") else f"{file.name}.pdf"
    return {"filename": name, "file_data": data_url(file)}
