"""What happened in a simulation, for whoever reads its failure."""

from olane.kit import Batch


class Story:
    def __init__(self, scheduler):
        self._scheduler = scheduler
        self._events = []

    def tell(self, process, *parts):
        """The parts become words only if the story is read, which few are."""
        if not self._scheduler.is_over:
            self._events.append((self._scheduler.time, process or "", parts))

    def lines(self):
        for time, process, parts in self._events:
            words = (_words(each) for each in parts if each not in (None, "", ()))
            yield f"{time:9.4f} {process!s:6} {' '.join(words)}"


def _words(value):
    if not isinstance(value, Batch):
        return str(value)[:400]
    flags = [name for name in ("sync", "release") if getattr(value, name)]
    state = f"{value.info.status} {value.info.blocked or ''}" if value.info else ""
    return f"{value.lane} {value.position}+{len(value.blocks)} {' '.join(flags)} {state}"
