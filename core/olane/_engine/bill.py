"""The requests that a run has paid for and not yet recorded. Each is recorded once."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from olane._engine.prices import Prices
from olane._values.model import Delta, Model
from olane._values.money import dollars_text, is_sound, to_nanodollars
from olane.records import NO_USAGE, Dollars, Prompt, Reply, Spent


class Request:
    """One request to a model, whose `emit` notes how many tokens it has cost so far."""

    __slots__ = ("_emit", "is_over", "model", "reply", "usage")

    def __init__(self, model: Model, emit: Callable[[Delta], None]) -> None:
        self._emit = emit
        self.model = model
        self.usage = NO_USAGE
        self.reply: Reply | None = None  # with its model and its cost
        self.is_over = False

    def emit(self, delta: Delta) -> None:
        if delta.usage is None:
            self._emit(delta)
        else:
            self.usage = delta.usage


class Bill:
    __slots__ = ("_prices", "_requests", "stayed_for")

    def __init__(self, prices: Prices) -> None:
        self._prices = prices
        self._requests: list[Request] = []
        # Turns that stay for a late reply, and so record no wait, with their models' names.
        self.stayed_for: dict[object, str] = {}

    def open(self, model: Model, emit: Callable[[Delta], None]) -> Request:
        request = Request(model, emit)
        self._requests.append(request)
        return request

    def answer(self, request: Request, reply: Reply) -> Reply:
        name = reply.model or str(request.model.name)
        cost = reply.cost
        if cost is None and reply.stop == "overflow" and reply.usage == NO_USAGE:
            cost = "0"  # the request was turned away
        elif cost is None:
            cost = self._prices.cost(name, reply.usage, request.model)
        request.reply = replace(reply, model=name, cost=cost)
        return request.reply

    def price(self, record: Reply | Prompt) -> tuple[Reply | Prompt, Sequence[Request]]:
        """The record with what it cost, and the requests that it thus accounts for.

        The requests decide, whatever a middleware or a capability has made of their replies.
        """
        if len(self._requests) == 1 and self._requests[0].reply is record:
            return record, self._requests
        answered = [(each, each.reply) for each in self._requests if each.reply]
        if not answered or (type(record) is Prompt and record.usage is NO_USAGE):
            return self._without_a_request(record), ()
        if isinstance(record, Reply):
            its_own = [
                (request, reply)
                for request, reply in answered
                if (reply.model, reply.usage) == (record.model, record.usage)
            ]
            answered = (its_own or answered)[-1:]
        model = answered[-1][1].model
        replies = [reply for _, reply in answered if reply.model == model]
        usage = sum((reply.usage for reply in replies), NO_USAGE)
        priced = replace(record, model=model, usage=usage, cost=_total_cost(replies))
        return priced, [request for request, reply in answered if reply.model == model]

    def _without_a_request(self, record: Reply | Prompt) -> Reply | Prompt:
        if isinstance(record, Prompt) and record.usage is NO_USAGE:
            return record
        if record.usage == NO_USAGE or record.cost is not None:
            return replace(record, cost="0")  # it was made up, or is from a cache
        return replace(record, cost=self._prices.cost(record.model, record.usage))

    def settle(self, recorded: Sequence[Request]) -> Sequence[Spent]:
        """A record for each of the other requests that are over."""
        if recorded is self._requests:
            self._requests = []
            return ()
        others = [each for each in self._requests if each not in recorded]
        self._requests = [each for each in others if not each.is_over]
        return [spent for each in others if each.is_over and (spent := self._spent(each))]

    def close(self) -> Sequence[Spent]:
        for request in self._requests:
            request.is_over = True
        unread = [Spent(NO_USAGE, model, unread=True) for model in self.stayed_for.values()]
        return [*self.settle(()), *unread]

    def _spent(self, request: Request) -> Spent | None:
        reply = request.reply
        usage = reply.usage if reply else request.usage
        if not is_sound(usage):
            return Spent(NO_USAGE, str(request.model.name))
        if reply is None:
            name = str(request.model.name)
            cost = self._prices.cost(name, usage, request.model)
            return Spent(usage, name, cost) if usage != NO_USAGE else None
        if usage == NO_USAGE and reply.cost == "0":
            return None
        return Spent(usage, str(reply.model), _total_cost([reply]))


def _total_cost(replies: Sequence[Reply]) -> Dollars | None:
    total = 0
    for reply in replies:
        if reply.cost is None:
            return None
        try:
            total += to_nanodollars(reply.cost)
        except ValueError:
            return None
    return dollars_text(total)
