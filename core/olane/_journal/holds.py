"""A hold keeps a lane from resuming until a person releases it. Both are signals, in pairs."""

from collections.abc import Sequence

from olane._journal.signals import signal_record, stored_answer
from olane._schema.json import load_payload
from olane.records import Signal

_HOLD = "hold:"
_RELEASE = "release:"


def why_held(signals: Sequence[Signal]) -> str | None:
    """The reason of the hold among a lane's stored signals that has no release, if one has none."""
    wanted = f"{_HOLD}{_releases(signals) + 1}"
    for signal in signals:
        if signal.id == wanted:
            return str(load_payload(signal_record(signal).value))
    return None


def hold_signal(signals: Sequence[Signal], why: str, by: str) -> Signal:
    """Storing it changes nothing if the lane with these signals is held already."""
    return stored_answer(f"{_HOLD}{_releases(signals) + 1}", why, by)


def release_signal(signals: Sequence[Signal], by: str) -> Signal:
    """For a lane that these signals hold."""
    return stored_answer(f"{_RELEASE}{_releases(signals) + 1}", "Released.", by)


def _releases(signals: Sequence[Signal]) -> int:
    return sum(signal.id.startswith(_RELEASE) for signal in signals)
