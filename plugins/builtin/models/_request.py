"""A conversation as the body of a request, in the form that a subclass gives each message."""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

from msgspec.structs import replace

from olane import Answer, Conversation, Model
from olane.plugins.models._body import BodyWithFiles, json_bytes
from olane.plugins.models._files import FileLimits, FileRefusedError, FileWindow, Message, Place
from olane.plugins.models._shared import NO_USER_MESSAGE
from olane.records import Notice, Reply

Body: TypeAlias = bytes | BodyWithFiles
# Sends a body with some headers, and reads the reply.
Post: TypeAlias = Callable[[Body, dict[str, str]], Awaitable[Reply]]
_LEGAL_ID = re.compile(r"[a-zA-Z0-9_-]{1,40}")
Encoded = TypeVar("Encoded")
Sender = TypeVar("Sender")


class GrowingPrompt(ABC, Generic[Encoded, Sender]):
    """Each message is encoded once, however long the lane, unless a file has to be left out."""

    limits: FileLimits
    native_is_signed: ClassVar[bool] = False
    """Whether a reply's `native` is valid only after the very messages that led to it."""

    def __init__(
        self,
        conversation: Conversation,
        *,
        opening: Sequence[Encoded] = (),
        signed_from: int = 0,
        model_name: str = "",
    ) -> None:
        """`model_name` tells this model's earlier replies from those of other models."""
        self._model_name = model_name
        self._prompt = conversation.system, conversation.tools
        self._opening = opening
        self._messages = list(conversation.messages)
        self._read_file = conversation.read_file
        self._files = FileWindow(self.limits)
        self._admitted = 0
        self._signed_from = signed_from
        self._start_again()

    @abstractmethod
    def user(self, notice: Notice) -> list[Encoded]: ...

    @abstractmethod
    def assistant(self, reply: Reply, ids: list[str]) -> list[Encoded]: ...

    @abstractmethod
    def answers(self, answers: tuple[Answer, ...], ids: list[str]) -> list[Encoded]: ...

    @abstractmethod
    def _clear(self) -> None: ...

    @abstractmethod
    def _add(self, messages: Iterable[Encoded]) -> None: ...

    @abstractmethod
    async def _post(self, post: Sender) -> Reply:
        """Send all that was added, with the files that are shown."""

    def catch_up(self, conversation: Conversation) -> bool:
        """Take the new messages. False if a wrapper has changed what is already encoded."""
        known = len(self._messages)
        if (conversation.system, conversation.tools) != self._prompt:
            return False
        if conversation.messages[:known] != self._messages:
            return False
        self._messages += conversation.messages[known:]
        self._read_file = conversation.read_file
        return True

    def ids_for(self, reply: Reply) -> list[str]:
        return [self._unique(call.id) for call in reply.calls]

    async def send(self, post: Sender) -> Reply:
        self._admit_new_messages()
        try:
            return await self._send_once(post)
        except FileRefusedError:
            if reply := await self._send_with_fewer_files(post):
                return reply
            raise

    def _admit_new_messages(self) -> None:
        for index in range(self._admitted, len(self._messages)):
            if self._files.admit(index, self._messages[index]):
                self._signed_from = max(self._signed_from, index)
                self._start_again()
            self._admitted += 1
        if self._messages and isinstance(self._messages[-1], Notice):
            self._files.require_all(self._messages[-1])

    async def _send_once(self, post: Sender) -> Reply:
        self._encode_new_messages()
        reply = await self._post(post)
        # The next turn starts with all the files again, and this signature would not fit it.
        is_unfit = self._files.refused and self.native_is_signed
        # Named here, or a wrapper's name would make its `native` look like another model's.
        return replace(reply, native=None if is_unfit else reply.native, model=self._model_name)

    async def _send_with_fewer_files(self, post: Sender) -> Reply | None:
        """One unreadable file would otherwise fail every later turn of its thread.

        Those that the user has just sent stay in, so that the user gets the error.
        """
        just_sent = len(self._messages) - 1 if isinstance(self._messages[-1], Notice) else None
        known = self._files.refused
        reply = None
        try:
            for suspects in self._files.suspects(just_sent):
                self._leave_out(known | suspects)
                with suppress(FileRefusedError):
                    reply = await self._send_once(post)
                    break
        finally:
            if reply is None:
                self._leave_out(known)
        return reply

    def _leave_out(self, places: frozenset[Place]) -> None:
        self._files.refused = places
        self._start_again()

    def _start_again(self) -> None:
        self._clear()
        self._encoded = 0
        self._ids: set[str] = set()
        self._open_ids: list[str] = []
        self._is_users_turn = True
        self._add(self._opening)

    def _encode_new_messages(self) -> None:
        for index in range(self._encoded, len(self._messages)):
            self._encode(index, self._files.as_sent(index, self._messages[index]))
            self._encoded += 1
        self._let_the_user_speak()

    def _encode(self, index: int, message: Message) -> None:
        if isinstance(message, Reply):
            self._encode_reply(index, message)
        elif isinstance(message, tuple):
            self._add(self.answers(message, self._open_ids))
            self._is_users_turn = False
        elif message.text.strip() or message.files:
            self._add(self.user(message))
            self._is_users_turn = False

    def _encode_reply(self, index: int, reply: Reply) -> None:
        is_unfit = self.native_is_signed and (index < self._signed_from or self._files.refused)
        if is_unfit or self._is_foreign(reply):
            # A paused turn can be taken up only from its native form.
            reply = replace(reply, native=None, stop="end")
        self._open_ids = self.ids_for(reply)
        if messages := self.assistant(reply, self._open_ids):
            self._let_the_user_speak()
            self._add(messages)
            self._is_users_turn = reply.stop != "paused"

    def _is_foreign(self, reply: Reply) -> bool:
        return bool(self._model_name) and reply.model not in ("", self._model_name)

    def _let_the_user_speak(self) -> None:
        """A given history may start with the assistant, and a fork may end with it."""
        if self._is_users_turn:
            self._add(self.user(Notice(NO_USER_MESSAGE)))
            self._is_users_turn = False

    def _unique(self, given: str) -> str:
        """Another provider's ids, in a lane that this one follows, may be illegal or repeated."""
        number = len(self._ids)
        while given in self._ids or not _LEGAL_ID.fullmatch(given):
            given, number = f"olane_{number}", number + 1
        self._ids.add(given)
        return given


class GrowingRequest(GrowingPrompt[dict[str, Any], Post]):
    """The messages as JSON text, in the body of an HTTP request."""

    messages_field: ClassVar[str] = "messages"

    def __init__(
        self,
        conversation: Conversation,
        head: Mapping[str, Any],
        *,
        opening: Sequence[dict[str, Any]] = (),
        signed_from: int = 0,
        model_name: str = "",
    ) -> None:
        self._head = json_bytes(head)[:-1] + f',"{self.messages_field}":['.encode()
        super().__init__(
            conversation, opening=opening, signed_from=signed_from, model_name=model_name
        )

    def _clear(self) -> None:
        self._body = bytearray(self._head)

    def _add(self, messages: Iterable[dict[str, Any]]) -> None:
        for message in messages:
            self._body += b"" if self._body.endswith(b"[") else b","
            self._body += json_bytes(message)

    def _text(self) -> bytes:
        return b"".join((self._body, b"]}"))

    async def _post(self, post: Post) -> Reply:
        text = self._text()
        files = {place.file.data: place.file for place in self._files.shown}
        if not files:
            return await post(text, {})
        body = BodyWithFiles(
            text, {link: (await self._read_file(file)).data for link, file in files.items()}
        )
        try:
            return await post(body, {"Content-Length": str(body.size)})
        finally:
            body.release()


AnyRequest = TypeVar("AnyRequest", bound=GrowingPrompt[Any, Any])


def cached_request(
    model: Model, conversation: Conversation, make: Callable[[], AnyRequest]
) -> AnyRequest:
    """The request that this model sent last for this conversation, grown, or else a new one."""
    request: AnyRequest | None = conversation.cache.get(model)
    if request is None or not request.catch_up(conversation):
        request = conversation.cache[model] = make()
    return request
