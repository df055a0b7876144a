"""How files are shown to a model: text as text, and one that it cannot take as a note."""

from collections.abc import Sequence

from msgspec.structs import replace

from olane import File, ModelError
from olane.kit import Runner, is_text
from olane.plugins.capabilities._chat import Message
from olane.plugins.capabilities._loaders import prompts_of
from olane.records import Attachment, Notice


async def with_files_shown(runner: Runner, message: Message) -> Message:
    """It keeps only the files that the model takes as they are."""
    if isinstance(message, Notice) and message.files:
        return Notice(*await _shown(runner, message.text, message.files))
    if not isinstance(message, tuple):
        return message
    answers = []
    for answer in message:
        if answer.files:
            text, files = await _shown(runner, answer.text, answer.files)
            answer = replace(answer, text=text, files=files)
        answers.append(answer)
    return tuple(answers)


async def _shown(
    runner: Runner, text: str, files: Sequence[Attachment]
) -> tuple[str, tuple[Attachment, ...]]:
    parts = [text] if text else []
    taken = []
    for file in files:
        if is_text(file.media_type):
            parts.append(await _as_text(runner, await runner.read_file(file)))
        elif why := _why_not_taken(runner, file):
            parts.append(await prompts_of(runner).message("file_left_out", file=file, why=why))
        else:
            taken.append(file)
    return "\n\n".join(parts) or ", ".join(file.name for file in taken), tuple(taken)


def _why_not_taken(runner: Runner, file: Attachment) -> str | None:
    try:
        runner.model.check_file(file)
    except ModelError as error:
        return error.message
    return "It is too long." if file.tokens > runner.model.context_tokens else None


async def _as_text(runner: Runner, file: File) -> str:
    return await prompts_of(runner).message("text_file", name=file.name, text=file.text)


async def with_text_files(runner: Runner, text: str, files: Sequence[File]) -> str:
    """The whole of a result, to cut an excerpt from."""
    texts = [await _as_text(runner, file) for file in files if is_text(file.media_type)]
    return "\n\n".join([text, *texts]) if texts else text
