"""A running lane at a terminal."""

from olane import Event, Lane
from olane.kit import one_line, printable, result_text
from olane.plugins.cli.support import Console


class Progress:
    def __init__(self, console: Console, lane: Lane) -> None:
        self._console, self._lane = console, lane
        self._streams = console.out.isatty()
        self._typed = ""
        self.last_text = ""

    def show(self, event: Event) -> None:
        if event.type == "delta" and not event.data.reset:
            return self._type(event.data.text)
        self._end_line()
        if event.type == "delta":
            self._console.note("  (the model's reply failed; asking again)", dim=True)
        elif event.type == "attempt":
            self._console.note(
                f"> {one_line(f'{event.data.method} {event.data.arguments}', 160)}", fg="cyan"
            )
        elif event.type == "result":
            call = self._lane.state.calls[event.data.call]
            # Say whose result it is, unless it comes right after its call.
            named = (
                ""
                if call.attempt and len(self._lane.state.turn) < 2
                else f"{one_line(call.name, 64)}: "
            )
            self._console.note(
                f"  {named}{one_line(result_text(event.data), 160)}",
                fg="red" if event.data.error else None,
                dim=not event.data.error,
            )
        elif event.type == "step" and event.data.error and event.data.type != "stop":
            self._console.note(f"  {one_line(event.data.error)}", fg="yellow")
        return None

    def _type(self, text: str) -> None:
        if self._streams:
            self._typed += text
            print(printable(text), end="", file=self._console.out, flush=True)

    def _end_line(self) -> None:
        if self._typed:
            print(
                end="" if self._typed.endswith("\n") else "\n", file=self._console.out, flush=True
            )
            self.last_text, self._typed = self._typed, ""
