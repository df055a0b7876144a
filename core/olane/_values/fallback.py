"""A list of models as one model: each turn goes to the first that is up and can take it."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from attrs import evolve
from msgspec.structs import replace

from olane._values.errors import ErrorCode, ModelError, OlaneError, is_transient
from olane._values.model import Conversation, Delta, Message, Model
from olane._values.model_text import with_settings
from olane._values.outages import Outages
from olane._values.secrets import redacted_message
from olane.records import Attachment, Notice, Reply

ModelChoice: TypeAlias = str | Model | Sequence[str | Model]
Ask: TypeAlias = Callable[[Model, Conversation], Awaitable[Reply]]

SEPARATOR = " | "
# The key, the credit and the model itself. Each can be taken away, and put back.
TAKEN_AWAY = (ErrorCode.INVALID_CREDENTIALS, ErrorCode.NOT_AUTHORIZED, ErrorCode.NOT_FOUND)


def model_names(name: str) -> list[str]:
    """Those of the models that a lane's `model` stands for, in order."""
    return name.split(SEPARATOR)


def members_of(model: Model) -> Sequence[Model]:
    return model.models if isinstance(model, FallbackModel) else (model,)


def model_text(model: Model) -> str:
    """What to give a host for this model: its name, with any settings that came with that."""
    texts = (with_settings(each.name, each.given_settings) for each in members_of(model))
    return SEPARATOR.join(texts)


def objects_in(choice: ModelChoice | None) -> Iterator[Model]:
    """The models that were given as objects, and not by name."""
    if isinstance(choice, Model):
        yield from members_of(choice)
    elif isinstance(choice, (list, tuple)):
        for each in choice:
            yield from objects_in(each)


class FallbackModel(Model):
    """Its window is that of its first model, so that a small spare does not cramp every lane."""

    def __init__(self, models: Sequence[Model], outages: Outages) -> None:
        self.models = tuple(models)
        self.name = SEPARATOR.join(model.name for model in models)
        self.context_tokens = models[0].context_tokens
        self._outages = outages

    def identity(self) -> Mapping[str, Any]:
        return {"models": [model.identity() for model in self.models]}

    def check_file(self, file: Attachment) -> None:
        reasons = [_why_not_taken(model, [file]) for model in self.models]
        if all(reasons):
            raise ModelError(" ".join(dict.fromkeys(map(str, reasons))))

    async def close(self) -> None:
        for model in self.models:
            await model.close()

    async def reply(self, conversation: Conversation, emit: Callable[[Delta], None]) -> Reply:
        async def ask(model: Model, shown: Conversation) -> Reply:
            try:
                reply = await model.reply(shown, emit)
            except Exception as error:
                raise as_model_error(error) or error from None
            return reply if reply.model else replace(reply, model=model.name)

        return await self.take_turn(conversation, emit, ask)

    async def take_turn(
        self,
        conversation: Conversation,
        emit: Callable[[Delta], None],
        ask: Ask,
        is_from: Callable[[Model, ModelError], bool] = lambda _model, _error: True,
        owing: str = "",
    ) -> Reply:
        """`is_from` tells a model's own errors from those of whatever `ask` puts around it.

        The model named `owing` may have the reply already, so it is asked first, up or down.
        """
        down: list[tuple[Model, ModelError]] = []
        overflow = Reply(stop="overflow", cost="0")
        has_asked = False
        able = self._that_take_the_files(conversation)
        for model in sorted(able, key=lambda model: model.name != owing):
            is_smaller = model.context_tokens < self.context_tokens
            if is_smaller and _least_tokens(conversation) > model.context_tokens:
                continue
            if model.name != owing and (error := self._outages.why_to_pass_over(model)):
                down.append((model, error))
                continue
            if has_asked:
                emit(Delta(reset=True))
            has_asked = True
            with self._outages.asking(model):
                try:
                    reply = await ask(model, self._as_shown_to(model, conversation))
                except ModelError as failure:
                    if not (_means_it_is_down(failure) and is_from(model, failure)):
                        raise
                    self._outages.note_failure(model, failure)
                    down.append((model, self._outages.why_to_pass_over(model) or failure))
                    continue
            if not (reply.stop == "overflow" and is_smaller):
                return reply
            overflow = reply
        if down:
            raise _all_are_down(down)
        return overflow

    def _that_take_the_files(self, conversation: Conversation) -> Sequence[Model]:
        files = [file for message in conversation.messages for file in _files_of(message)]
        if not files:
            return self.models
        reasons = [_why_not_taken(model, files) for model in self.models]
        if all(reasons):
            raise ModelError(
                f"No one of the models takes all the conversation's files. "
                f"{' '.join(map(str, reasons))}"
            )
        return [model for model, why in zip(self.models, reasons, strict=True) if not why]

    def _as_shown_to(self, model: Model, conversation: Conversation) -> Conversation:
        """Without the others' native forms. It grows in step, so the model's cache stays good."""
        others = frozenset(each.name for each in self.models) - {model.name}
        key = FallbackModel, others
        shown: Conversation | None = conversation.cache.get(key)
        if shown is None:
            shown = conversation.cache[key] = evolve(conversation, messages=[])
        for message in conversation.messages[len(shown.messages) :]:
            if isinstance(message, Reply) and message.native and message.model in others:
                message = replace(message, native=None)
            shown.messages.append(message)
        return shown


def as_model_error(error: Exception, deps: Any = None) -> ModelError | None:
    """A model of the user's own may let a library's network error through."""
    if isinstance(error, OlaneError) or not is_transient(error):
        return None
    return ModelError(redacted_message(error, deps), retry_after=0)


def _means_it_is_down(error: ModelError) -> bool:
    return error.retry_after is not None or error.code in TAKEN_AWAY


def _all_are_down(down: Sequence[tuple[Model, ModelError]]) -> ModelError:
    reasons = " ".join(f"{model.name}: {error.message.rstrip('.')}." for model, error in down)
    message = f"No model that can take this turn is up. {reasons}"
    passing = [error for _, error in down if error.retry_after is not None]
    first = min(passing, key=lambda error: error.retry_after or 0, default=down[0][1])
    return ModelError(message, first.code, retry_after=first.retry_after)


def _why_not_taken(model: Model, files: Sequence[Attachment]) -> str | None:
    for file in files:
        try:
            model.check_file(file)
        except ModelError as error:
            return f"{model.name}: {error.message}"
    return None


def _files_of(message: Message) -> Sequence[Attachment]:
    if isinstance(message, Reply):
        return ()
    if isinstance(message, Notice):
        return message.files
    return [file for answer in message for file in answer.files]


def _least_tokens(conversation: Conversation) -> int:
    """A low estimate. A model that gets too much after all says so itself."""
    characters = len(conversation.system)
    file_tokens = 0
    for message in conversation.messages:
        file_tokens += sum(file.tokens for file in _files_of(message))
        if isinstance(message, tuple):
            characters += sum(len(each.text) + len(each.call.arguments) for each in message)
        else:
            characters += len(message.text)
    return characters // 4 + file_tokens
