"""What a journal links to, and the check that a set of journals links to nothing outside it.

A store finds a lane by its id and a file by its CID, whoever stored them. So a link that an export
does not back up could lead to what another scope has.
"""

from collections.abc import Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

import msgspec

from olane import Answer, StoreError
from olane.kit import Block, Journal, LaneState
from olane.records import Attachment, Link, Notice, Prompt, Recap, Reply, Start, Turn

_RECAP = msgspec.json.Decoder(list[Notice | Reply | tuple[Answer, ...]])


def earlier_lanes(journal: Journal) -> Iterator[Link]:
    """The lanes whose conversation it carries on. One that had not ended has no CID."""
    for record in journal.entries:
        if type(record) is Start and (record.previous or record.previous_lane):
            yield Link(record.previous or b"", record.previous_lane, record.previous_position)
        elif type(record) is Turn and record.previous:
            yield record.previous
        elif type(record) is Recap:
            yield record.oldest


def ended_lanes(journal: Journal) -> list[bytes]:
    """Those that it links to by their last blocks."""
    whole = [link.cid for link in earlier_lanes(journal) if not link.lane]
    return [*whole, *journal.state.children.values()]


def turn_ahead(state: LaneState) -> str | None:
    """The id of the turn that it is still queued behind."""
    return state.start.after if state.is_queued else None


def check_links(journals: Sequence[Journal], blocks: Mapping[str, Sequence[Block]]) -> None:
    """`blocks` has each lane's own, by its id. Raises `StoreError` that names a bad link."""
    by_head = {journal.head: journal.id for journal in journals}
    files = {file.data for journal in journals for file in journal.state.files}
    earlier: dict[str, set[str]] = {}
    for journal in journals:
        _check_place_in_queue(journal.state.start)
        found = {_target(journal, link, by_head, blocks) for link in earlier_lanes(journal)}
        earlier[journal.id] = found | set(filter(None, [turn_ahead(journal.state)]))
        for file in _files_shown(journal):
            if file.data not in files:
                message = f"Lane {journal.id} shows the file {file.name!r:.80}, which no lane has."
                raise StoreError(message)
    try:
        TopologicalSorter(earlier).prepare()
    except CycleError as error:
        raise StoreError(f"Lane {error.args[1][0]} comes after itself.") from None


def _check_place_in_queue(start: Start) -> None:
    has_its_own_past = start.previous or start.fork_of
    if start.after and not has_its_own_past and start.previous_lane != start.after:
        raise StoreError(f"Lane {start.id} is queued behind a lane that it does not continue.")
    if start.previous_lane and not start.previous and start.previous_lane != start.after:
        raise StoreError(f"Lane {start.id} continues a lane that it is not queued behind.")


def _target(
    journal: Journal,
    link: Link,
    by_head: Mapping[bytes, str],
    blocks: Mapping[str, Sequence[Block]],
) -> str:
    if not link.lane:
        if link.position or link.cid not in by_head:
            raise StoreError(f"Lane {journal.id} links to a block that is not a lane's last.")
        return by_head[link.cid]
    if link.lane not in blocks:
        raise StoreError(f"Lane {journal.id} links to lane {link.lane!r:.150}, which is missing.")
    if link.cid or link.position or link.lane != journal.state.start.after:
        source = blocks[link.lane]
        if not 0 < link.position <= len(source) or source[link.position - 1][0] != link.cid:
            raise StoreError(
                f"Lane {journal.id} is a fork from block {link.position} of lane {link.lane}, "
                "which has no such block."
            )
    return link.lane


def _files_shown(journal: Journal) -> Iterator[Attachment]:
    """Those that its model is shown. The record that brought each may be another lane's."""
    for record in journal.entries:
        if isinstance(record, (Prompt, Notice)):
            yield from record.files
        elif type(record) is Recap:
            yield from _files_in_recap(journal, record)


def _files_in_recap(journal: Journal, recap: Recap) -> Iterator[Attachment]:
    try:
        messages = _RECAP.decode(recap.messages)
    except (msgspec.DecodeError, RecursionError) as error:
        raise StoreError(f"The recap of lane {journal.id} is malformed: {error}.") from error
    for message in messages:
        if isinstance(message, Notice):
            yield from message.files
        elif isinstance(message, tuple):
            yield from (file for answer in message for file in answer.files)
