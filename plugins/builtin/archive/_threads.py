"""Whether imported turns become threads of the store.

By default they do not. A file could otherwise put words into a conversation, or leave an unfinished
turn in it for all later ones to queue behind.
"""

from collections.abc import Sequence

from attrs import evolve

from olane import ErrorCode, OlaneError
from olane.kit import Batch, LaneInfo, LaneQuery, Store


def outside_its_thread(batch: Batch) -> Batch:
    """Only the index changes. Its journal still says which turn it was."""
    assert batch.info
    return evolve(batch, info=evolve(batch.info, thread=None, turn=0))


async def check_threads_are_free(store: Store, lanes: Sequence[LaneInfo]) -> None:
    """Each is new to the store, or is there with all these turns."""
    threads: dict[tuple[str, str], list[LaneInfo]] = {}
    for info in lanes:
        if info.thread:
            threads.setdefault((info.scope, info.thread), []).append(info)
    for (scope, thread), turns in threads.items():
        if not store.has_threads:
            message = f"The store {type(store).__name__} does not keep threads. Upgrade its plugin."
            raise OlaneError(message, ErrorCode.NOT_IMPLEMENTED)
        if len({info.turn for info in turns}) < len(turns):
            raise _refusal(f"It has one turn of the thread {thread!r} twice.")
        stored = {info.id for info in await store.lanes(LaneQuery(scope=scope, thread=thread))}
        for info in turns:
            if stored and info.id not in stored:
                raise _refusal(f"The store already has a thread {thread!r} in that scope.")
            if not stored and await store.info(info.id):
                raise _refusal(f"The store already has lane {info.id}, outside any thread.")


def _refusal(cause: str) -> OlaneError:
    message = f"The export cannot be imported with its threads. {cause}"
    return OlaneError(message, ErrorCode.INVALID_STATE)
