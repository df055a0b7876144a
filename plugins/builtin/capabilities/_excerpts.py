"""How much of a result the model is shown. The journal always has all of it."""

from olane import ErrorCode, OlaneError
from olane.kit import CallState, Runner, is_text, result_text
from olane.plugins.capabilities._files import with_text_files
from olane.plugins.capabilities._history import history_of
from olane.plugins.capabilities._loaders import prompts_of
from olane.plugins.capabilities._own_tools import READ_RESULT, ReadResult, name_of

ALWAYS_SHOWN = 400
# In characters. Each later turn pays for them again, however large the window.
_MOST_IN_A_TURN = 37_500


async def allowance(runner: Runner, calls: int) -> int:
    """Characters for each result of a turn.

    Results may fill half of the context, and one turn an eighth of what is left of that half.
    So they shrink as a lane goes on, and do not overflow it.
    """
    window = runner.model.context_tokens
    room = (window // 2 - (await history_of(runner)).tokens) * 3
    return max(min(room // 8, _MOST_IN_A_TURN) // calls, window // 200, ALWAYS_SHOWN)


async def excerpt(runner: Runner, text: str, size: int, call: str | None, start: int = 0) -> str:
    end = min(start + size, len(text))
    # Characters outside ASCII cost more tokens, about in step with their bytes.
    if (weight := len(text[start:end].encode(errors="replace"))) > size:
        end = start + (end - start) * size // weight
    return await prompts_of(runner).message(
        "excerpt",
        text=text[start:end],
        start=start,
        end=end,
        length=len(text),
        call=call,
        read_tool=name_of(runner.state, READ_RESULT),
    )


async def read_page(runner: Runner, request: ReadResult, size: int) -> str:
    key, offset = request["call"], request.get("offset", 0)
    # A model often gives the tool's name, and means its latest result.
    named = (each for each in reversed(runner.state.calls.values()) if each.result and each.request)
    key = next((each.key for each in named if each.name == key), key)
    call = await _find_call(runner, key)
    if not (call and call.result):
        raise OlaneError(
            f"{READ_RESULT}(): there is no result of a call {key!r:.80}.", ErrorCode.NOT_FOUND
        )
    files = [await runner.read_file(each) for each in call.result.files if is_text(each.media_type)]
    text = await with_text_files(runner, result_text(call.result), files)
    if not 0 <= offset < len(text):
        message = f"{READ_RESULT}(): 'offset' must be from 0 to {len(text) - 1}, got {offset}."
        raise OlaneError(message, ErrorCode.INVALID_PARAMETERS)
    return await excerpt(runner, text, max(size, runner.model.context_tokens // 25), key, offset)


async def _find_call(runner: Runner, key: str) -> CallState | None:
    """A key starts with the number of its turn, which tells how far back to look."""
    turn = key.partition(".")[0]
    is_of_a_turn = turn.isdecimal() and len(turn) < 12
    async for lane in (await history_of(runner)).lanes(runner.state):
        if key in lane.calls or not is_of_a_turn or lane.earlier_turns < int(turn):
            return lane.calls.get(key)
    return None
