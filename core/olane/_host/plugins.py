"""Finding a host's plugins, and asking them for what they supply."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy
from attrs import frozen

from olane._host import hooks, supplies
from olane._host.guards import GUARD_HOOKS, may_be_a_guard
from olane._values.errors import ErrorCode, OlaneError, did_you_mean, logger
from olane._values.secrets import redacted_message


@frozen
class PluginInfo:
    """`error` says why a plugin did not load."""

    name: str
    source: str
    hooks: tuple[str, ...] = ()
    error: str | None = None


class Plugins:
    def __init__(
        self,
        host: Any,
        objects: Iterable[object],
        only: Iterable[str] | None,
        disable: Iterable[str],
    ) -> None:
        self._host = host
        self._manager = pluggy.PluginManager("olane")
        self._manager.add_hookspecs(hooks)
        self.found: dict[str, PluginInfo] = {}
        installed = sorted(entry_points(group="olane"), key=lambda entry: entry.name)
        names = {entry.name for entry in installed}
        self._asked_for = _names(only or (), names)
        self._entries: dict[str, EntryPoint] = {}
        self._guards: set[str] = set()
        self._broken_guard: OlaneError | None = None
        disabled = _names(disable, names)
        for entry in installed:
            is_wanted = only is None or entry.name in self._asked_for or may_be_a_guard(entry)
            if is_wanted and entry.name not in disabled:
                self._entries[entry.name] = entry
                self._add(entry.name, entry.value, entry.load)
        for plugin in objects:
            name = getattr(plugin, "__name__", type(plugin).__name__)
            name += f" ({len(self.found)})" if name in self.found else ""
            self._asked_for.add(name)
            self._add(name, "Host(plugins=...)", partial(supplies.as_plugin, plugin))

    def _add(self, name: str, source: str, load: Callable[[], object]) -> None:
        if name in self.found:
            raise _clash(f"The plugin name {name!r}", self.found[name].source, source)
        self.found[name] = PluginInfo(name, source)
        try:
            plugin = load()
            if any(hasattr(plugin, hook) for hook in GUARD_HOOKS):
                self._guards.add(name)
            if (version := getattr(plugin, "olane_api", 1)) > hooks.API_VERSION:
                raise OlaneError(f"It needs plugin API {version}, and this is {hooks.API_VERSION}.")
            if inspect.isclass(plugin):
                raise OlaneError("It is a class. Give an instance or a module.")
            self._manager.register(plugin, name)
            self.found[name] = PluginInfo(name, source, self._hooks_of(plugin))
            if name.startswith("policy.") and "olane_policy" not in self.found[name].hooks:
                raise OlaneError("It is named as a policy, and has no hook olane_policy.")
        except (Exception, SystemExit) as error:
            self._failed(name, error)

    def _hooks_of(self, plugin: object) -> tuple[str, ...]:
        callers = self._manager.get_hookcallers(plugin) or []
        known = [name for name in vars(hooks) if name.startswith("olane_")]
        unmarked = set(known).intersection(dir(plugin)) - {caller.name for caller in callers}
        if unmarked:
            raise OlaneError(f"{min(unmarked)} is no hook until it is marked with @olane.hookimpl.")
        if not callers:
            raise OlaneError("It has no hook. Mark each with @olane.hookimpl.")
        for caller in callers:
            if not caller.has_spec():
                raise OlaneError(
                    f"There is no hook {caller.name}.{did_you_mean(caller.name, known)}"
                )
            if inspect.iscoroutinefunction(getattr(plugin, caller.name, None)):
                raise OlaneError(f"{caller.name} must not be async.")
            own = [impl for impl in caller.get_hookimpls() if impl.plugin is plugin]
            if any(impl.wrapper or impl.hookwrapper for impl in own):
                raise OlaneError(
                    f"{caller.name} is a wrapper, and a hook cannot wrap other plugins' hooks. "
                    "To wrap model and tool calls, use olane.Middleware."
                )
        return tuple(sorted(caller.name for caller in callers))

    def _failed(self, name: str, cause: BaseException) -> None:
        source = self.found[name].source
        message = f"The plugin {name!r} failed to load: {redacted_message(cause)} (from {source})"
        error = OlaneError(message, ErrorCode.NOT_CONFIGURED)
        error.__cause__ = cause
        if name in self._asked_for:
            raise error
        if self._manager.has_plugin(name):
            self._manager.unregister(name=name)
        self.found[name] = PluginInfo(name, source, error=redacted_message(cause))
        if name in self._guards or may_be_a_guard(self._entries[name]):
            self._broken_guard = self._broken_guard or error
        else:
            logger.warning("%s", message)

    def check_guards(self) -> None:
        """With a broken policy or middleware a host can list its plugins, and cannot open."""
        if self._broken_guard:
            raise self._broken_guard

    def collect(self, hook: str, *, clashes_as_errors: bool = False) -> dict[str, Any]:
        """All that the plugins return from a hook, by name. No name may have two owners."""
        owners: dict[str, str] = {}
        found: dict[str, Any] = {}
        for impl in getattr(self._manager.hook, hook).get_hookimpls():
            try:
                value = impl.function(*(self._host for _ in impl.argnames))
                named = [] if value is None else _named(hook, value)
            except Exception as error:
                self._failed(impl.plugin_name, error)
                continue
            for name, item in named:
                if name in owners and found[name] is not item:
                    item = _clash(f"{name!r} ({hook})", owners[name], impl.plugin_name)
                    if not clashes_as_errors:
                        raise item
                owners[name] = impl.plugin_name
                found[name] = item
        return found

    def failures(self) -> str:
        """A sentence for errors that a broken plugin may have caused."""
        return "".join(
            f" The plugin {info.name!r} failed to load: {info.error}"
            for info in self.found.values()
            if info.error
        )


def _named(hook: str, value: Any) -> list[tuple[str, Any]]:
    try:
        return list(supplies.BY_NAME[hook](value))
    except (AttributeError, TypeError) as error:
        wanted = getattr(hooks, hook).__doc__
        raise OlaneError(
            f"{hook} returned {value!r:.80} ({error}). It must return: {wanted}"
        ) from error


def _names(given: Iterable[str], installed: set[str]) -> set[str]:
    names = {given} if isinstance(given, str) else set(given)
    if unknown := min(names - installed, default=None):
        message = f"No plugin {unknown!r} is installed.{did_you_mean(unknown, installed)}"
        raise OlaneError(message, ErrorCode.NOT_FOUND)
    return names


def _clash(what: str, first: str, second: str) -> OlaneError:
    ways = "Give one another name, uninstall one, or use Host(disable=...)."
    message = f"{what} is claimed by both {first} and {second}. {ways}"
    return OlaneError(message, ErrorCode.NOT_CONFIGURED)
