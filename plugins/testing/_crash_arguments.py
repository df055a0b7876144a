"""The arguments of `crash_test`, and errors for those of the wrong kind."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from attrs import frozen

from olane import Host, Lane
from olane.kit import LaneOptions
from olane.records import Wait

_SET_BY_THE_TEST = frozenset({"store", "adopt"})
_OF_A_HOST = frozenset(inspect.signature(Host).parameters)


@frozen(kw_only=True)
class Application:
    intent: str
    setup: Callable[[], Any]
    nodes: Callable[[Any], Any]
    check: Callable[[Any, Lane], Any]
    answer: Callable[[Any, Lane, Wait], Any] | None
    host_options: Callable[[Any], Any] | None
    timeout: float
    options: Mapping[str, Any]

    def __attrs_post_init__(self) -> None:
        _check_function("setup", self.setup, [], "Bank()")
        _check_function("nodes", self.nodes, ["state"], "LaneNode(...)")
        _check_function("check", self.check, ["state", "lane"], "...")
        if self.answer is not None:
            _check_function("answer", self.answer, ["state", "lane", "wait"], "lane.answer(...)")
        if self.host_options is not None:
            _check_function("host_options", self.host_options, ["state"], '{"deps": ...}')
        if type(self.timeout) not in (int, float) or not self.timeout > 0:
            raise TypeError(f"timeout must be a number of seconds above 0, got {self.timeout!r}.")
        _refuse_what_the_test_sets(self.options)
        misplaced = _OF_A_HOST.intersection(self.options) - LaneOptions.__optional_keys__
        if name := min(misplaced, default=None):
            way = f'host_options=lambda state: {{"{name}": ...}}'
            raise TypeError(f"{name} is an argument of the host. Give it as {way}.")


def check_host_options(options: object) -> None:
    if not isinstance(options, Mapping):
        raise TypeError(f"host_options must return a dict for Host, got {options!r:.80}.")
    _refuse_what_the_test_sets(options)
    if name := min(options.keys() - _OF_A_HOST, default=None):
        known = ", ".join(sorted(_OF_A_HOST - _SET_BY_THE_TEST))
        raise TypeError(f"host_options returned {name!r}, and a host takes only {known}.")
    if options.get("deps") is not None:
        _check_function("The deps of host_options", options["deps"], ["scope"], "state")


def _refuse_what_the_test_sets(options: Mapping[str, Any]) -> None:
    if name := min(_SET_BY_THE_TEST.intersection(options), default=None):
        raise TypeError(f"crash_test sets each host's {name} itself. Leave it out.")


def _check_function(name: str, function: Any, parameters: list[str], body: str) -> None:
    if not (callable(function) and _takes(function, parameters)):
        example = f"{' '.join(['lambda', ', '.join(parameters)]).strip()}: {body}"
        raise TypeError(f"{name} must be a function such as `{example}`, got {function!r:.80}.")


def _takes(function: Callable[..., Any], parameters: list[str]) -> bool:
    try:
        inspect.signature(function).bind(*parameters)
    except ValueError:  # it has no signature, as `dict` has none
        return True
    except TypeError:
        return False
    return True
