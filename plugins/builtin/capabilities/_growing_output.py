"""A typed answer, streamed as it grows."""

from typing import Any

from olane import Delta
from olane.kit import Runner
from olane.plugins.capabilities._own_tools import FINAL_ANSWER

# It is read again when it has grown by this part, so a long answer costs no more than a few reads.
_GROWTH = 1 / 64


class GrowingOutput:
    def __init__(self, runner: Runner) -> None:
        assert runner.output
        self._runner = runner
        self._is_wrapped = runner.output.schema.get("type") != "object"
        self._text = bytearray()
        self._read_at = 0
        self._shown: Any = None

    def emit(self, delta: Delta) -> None:
        if delta.reset:
            self._text.clear()
            self._read_at = 0
            self._shown = None
        if delta.tool != FINAL_ANSWER:
            self._runner.emit(delta)
            return
        self._text += delta.arguments.encode(errors="replace")
        if len(self._text) - self._read_at < self._read_at * _GROWTH:
            return
        self._read_at = len(self._text)
        output = self._so_far()
        if output not in (None, {}) and output != self._shown:
            self._shown = output
            self._runner.emit(Delta(output=output))

    def _so_far(self) -> Any:
        import jiter  # only a typed lane needs it

        try:
            arguments = jiter.from_json(
                bytes(self._text), partial_mode="trailing-strings", allow_inf_nan=False
            )
        except ValueError:
            return None
        if not isinstance(arguments, dict):
            return None
        return arguments.get("value") if self._is_wrapped else arguments
