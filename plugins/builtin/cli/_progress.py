"""A running lane at a terminal."""

from olane import Event, Lane
from olane.kit import WORKFLOW_KEY, one_line, printable, result_text
from olane.plugins.cli.support import Console
from olane.records import Attempt, Result


class Progress:
    def __init__(self, console: Console, lane: Lane) -> None:
        self._console, self._lane = console, lane
        self._streams = console.out.isatty()
        self._typed = ""
        self._last_call = ""  # the key of the call on the last line
        self.last_text = ""

    def show(self, event: Event) -> None:
        if event.type == "delta" and not event.data.reset:
            return self._type(event.data.text)
        self._end_line()
        if event.type == "delta":
            self._console.note("  (the model's reply failed; asking again)", dim=True)
        elif event.type == "attempt":
            self._show_start(event.data)
        elif event.type == "result":
            self._show_result(event.data)
        elif event.type == "step" and event.data.error and event.data.type != "stop":
            self._console.note(f"  {one_line(event.data.error)}", fg="yellow")
        return None

    def _is_the_workflow(self, key: str) -> bool:
        """It starts again after each wait, and its result is the lane's."""
        return key == WORKFLOW_KEY and bool(self._lane.state.start.workflow)

    def _show_start(self, attempt: Attempt) -> None:
        if attempt.reaches_tool and not self._is_the_workflow(attempt.call):
            line = one_line(f"{attempt.method} {attempt.arguments}", 160)
            self._console.note(f"> {line}", fg="cyan")
            self._last_call = attempt.call

    def _show_result(self, result: Result) -> None:
        if self._is_the_workflow(result.call):
            return
        state = self._lane.state
        call = state.calls[result.call]
        name = one_line(call.name or call.key, 64)
        if state.start.fork_of and not (call.request or call.attempt or result.error):
            name += " (kept)"
        # Say whose result it is, unless it comes right after its call.
        is_alone = self._last_call == call.key and len(state.turn) < 2
        self._last_call = ""
        self._console.note(
            f"  {'' if is_alone else f'{name}: '}{one_line(result_text(result), 160)}",
            fg="red" if result.error else None,
            dim=not result.error,
        )

    def _type(self, text: str) -> None:
        # A delta of a typed result has no text. That result is printed once it is checked.
        if self._streams and text:
            self._typed += text
            print(printable(text), end="", file=self._console.out, flush=True)

    def _end_line(self) -> None:
        if self._typed:
            print(
                end="" if self._typed.endswith("\n") else "\n", file=self._console.out, flush=True
            )
            self.last_text, self._typed = self._typed, ""
