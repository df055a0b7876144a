"""Which models are down, for all the lanes of one host: a circuit breaker for each."""

from collections.abc import Iterator
from contextlib import contextmanager

from attrs import define

from olane._values import world
from olane._values.errors import ModelError, Suspended, logger
from olane._values.model import Model
from olane._values.secrets import redacted_message

_FIRST_PAUSE_MS = 5_000
_LONGEST_PAUSE_MS = 300_000
_DAY_MS = 24 * 3600_000


@define
class Outage:
    model: Model  # held, so that no other model gets its `id`
    error: ModelError
    pause_ms: int
    since: int
    until: int
    is_being_probed: bool = False

    def ms_left(self) -> int:
        """None are, if the clock has been set back past the start of the pause."""
        now = world.now_ms()
        return self.until - now if self.since <= now < self.until else 0


class Outages:
    """By object and not by name, since one tenant's key says nothing of another's."""

    def __init__(self) -> None:
        self._by_model: dict[int, Outage] = {}

    def why_to_pass_over(self, model: Model) -> ModelError | None:
        """Its last error, with the time that is left as `retry_after`."""
        outage = self._by_model.get(id(model))
        if outage is None:
            return None
        seconds_left = outage.ms_left() / 1000
        if not (seconds_left or outage.is_being_probed):
            return None
        error = outage.error
        is_transient = error.retry_after is not None
        return ModelError(
            error.message, error.code, retry_after=seconds_left if is_transient else None
        )

    @contextmanager
    def asking(self, model: Model) -> Iterator[None]:
        """Around a request. The first one after a pause is the probe, and the others keep away."""
        outage = self._by_model.get(id(model))
        if outage is None:
            yield
            return
        outage.is_being_probed = True
        try:
            yield
        except Suspended:  # it has taken the request, and will reply later
            self._end_if_due(model, outage)
            raise
        finally:
            outage.is_being_probed = False
        self._end_if_due(model, outage)

    def _end_if_due(self, model: Model, outage: Outage) -> None:
        if not outage.ms_left():  # or else the probe failed, and a new pause has begun
            self._by_model.pop(id(model), None)

    def note_failure(self, model: Model, error: ModelError) -> None:
        now = world.now_ms()
        known = self._by_model.get(id(model))
        if known and known.ms_left():
            return  # the request was under way when the model went down
        pause = min(known.pause_ms * 2, _LONGEST_PAUSE_MS) if known else _FIRST_PAUSE_MS
        asked_for = int(min((error.retry_after or 0) * 1000, _DAY_MS))
        # Without its traceback, which holds the conversation.
        kept = ModelError(error.message, error.code, retry_after=error.retry_after)
        until = now + (asked_for or pause)
        if known:
            known.error = kept
            known.pause_ms = pause
            known.since = now
            known.until = until
        else:
            self._forget_unused(now)
            self._by_model[id(model)] = Outage(model, kept, pause, now, until)
        seconds = (until - now) / 1000
        cause = redacted_message(error)
        logger.warning("The model %s is passed over for %g s. %s", model.name, seconds, cause)

    def _forget_unused(self, now: int) -> None:
        """An application may make a new model for each lane."""
        for key, outage in list(self._by_model.items()):
            if outage.until + _LONGEST_PAUSE_MS < now and not outage.is_being_probed:
                del self._by_model[key]
