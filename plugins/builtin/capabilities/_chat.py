"""Between the messages that a model gets, and a conversation as JSON data."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from olane import Answer
from olane.kit import Runner, describe, load_payload, result_text, to_json
from olane.plugins.capabilities._names import legal_names
from olane.records import Attachment, Messages, Notice, Reply, Result, ToolCall

Message: TypeAlias = Notice | Reply | tuple[Answer, ...]
GIVEN = "chat_history"  # stands for the model of a reply that a lane's caller gave
_NO_RESULT = "No result was kept."


def files_of(message: Message) -> tuple[Attachment, ...]:
    if isinstance(message, tuple):
        return tuple(file for answer in message for file in answer.files)
    return message.files if isinstance(message, Notice) else ()


def from_chat(given: Messages, first_turn: int) -> list[Message]:
    """`first_turn` keeps the ids of its calls apart from those of another lane's history."""
    files = {describe(file)["cid"]: file for file in given.files}
    messages: list[Message] = []
    for number, message in enumerate(load_payload(given.messages)):
        text = message["content"] if message["content"].strip() else ""
        if "output" in message:
            text = f"{text}\n{to_json(message['output'])}".lstrip()
        attached = tuple(files[each["cid"]] for each in message.get("files", ()))
        answers = tuple(
            _answer(call, f"given_{first_turn}_{number}_{place}")
            for place, call in enumerate(message.get("calls", ()))
        )
        if message["role"] == "user" and (text or attached):
            messages.append(Notice(text, attached))
        elif text or answers:
            messages.append(Reply(text, tuple(each.call for each in answers), model=GIVEN))
        if answers:
            messages.append(answers)
    return messages


def _answer(call: dict[str, Any], call_id: str) -> Answer:
    (name,) = legal_names([("", call["name"])], ())
    arguments = call.get("arguments")
    asked = ToolCall(call_id, name, to_json(arguments if isinstance(arguments, dict) else {}))
    if "result" in call:
        return Answer(asked, result_text(Result("", to_json(call["result"]))), False)
    return Answer(asked, str(call.get("error") or _NO_RESULT), True)


async def as_chat(runner: Runner, messages: Sequence[Message]) -> list[dict[str, Any]]:
    """What `chat_history` takes. The files that calls returned follow as the user's."""
    chat: list[dict[str, Any]] = []
    for message in messages:
        files = [await runner.read_file(each) for each in files_of(message)]
        if isinstance(message, Reply):
            chat.append({"role": "assistant", "content": message.text})
        elif isinstance(message, Notice):
            chat.append({"role": "user", "content": message.text, "files": files})
        else:
            chat[-1]["calls"] = [_call(answer) for answer in message]
            chat += [{"role": "user", "files": files}] if files else []
    return chat


def _call(answer: Answer) -> dict[str, Any]:
    try:
        arguments = load_payload(answer.call.arguments)
    except ValueError:
        arguments = {}
    outcome = "error" if answer.is_error else "result"
    return {"name": answer.call.name, "arguments": arguments, outcome: answer.text}
