"""Finding a host's plugins, and asking them for what they supply."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import entry_points
from types import SimpleNamespace
from typing import Any

import pluggy
from attrs import frozen

from olane._host import hooks
from olane._lanes.capability import Capability
from olane._lanes.services import Observer
from olane._nodes.policy import Policy
from olane._values.errors import ErrorCode, OlaneError, did_you_mean, logger, redacted_message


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
        wanted, unwanted = _names(only or (), names), _names(disable, names)
        policies = {name for name in names if name.startswith("policy.")}
        self._asked_for = wanted
        self._broken_policy: OlaneError | None = None
        for entry in installed:
            if entry.name not in unwanted and (only is None or entry.name in wanted | policies):
                self._add(entry.name, entry.value, entry.load)
        for plugin in objects:
            name = getattr(plugin, "__name__", type(plugin).__name__)
            name += f" ({len(self.found)})" if name in self.found else ""
            self._asked_for.add(name)
            self._add(name, "Host(plugins=...)", partial(_as_plugin, plugin))

    def _add(self, name: str, source: str, load: Callable[[], object]) -> None:
        if name in self.found:
            raise _clash(f"The plugin name {name!r}", self.found[name].source, source)
        self.found[name] = PluginInfo(name, source)
        try:
            plugin = load()
            if hasattr(plugin, "olane_policy"):  # known now, in case the rest of it is faulty
                self.found[name] = PluginInfo(name, source, ("olane_policy",))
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
        for name in set(known).intersection(dir(plugin)) - {caller.name for caller in callers}:
            raise OlaneError(f"{name} is no hook until it is marked with @olane.hookimpl.")
        if not callers:
            raise OlaneError("It has no hook. Mark each with @olane.hookimpl.")
        for caller in callers:
            if not caller.has_spec():
                raise OlaneError(
                    f"There is no hook {caller.name}.{did_you_mean(caller.name, known)}"
                )
            if inspect.iscoroutinefunction(getattr(plugin, caller.name, None)):
                raise OlaneError(f"{caller.name} must not be async.")
        return tuple(sorted(caller.name for caller in callers))

    def _failed(self, name: str, cause: BaseException) -> None:
        source = self.found[name].source
        is_policy = name.startswith("policy.") or "olane_policy" in self.found[name].hooks
        message = f"The plugin {name!r} failed to load: {redacted_message(cause)} (from {source})"
        error = OlaneError(message, ErrorCode.NOT_CONFIGURED)
        error.__cause__ = cause
        if name in self._asked_for:
            raise error
        if self._manager.has_plugin(name):
            self._manager.unregister(name=name)
        self.found[name] = PluginInfo(name, source, error=redacted_message(cause))
        if is_policy:
            self._broken_policy = self._broken_policy or error
        else:
            logger.warning("%s", message)

    def check_policies(self) -> None:
        """A host with a broken policy can list its plugins and commands, and cannot open."""
        if self._broken_policy:
            raise self._broken_policy

    def collect(
        self,
        hook: str,
        items: Callable[[Any], Iterable[tuple[str, Any]]],
        *,
        clashes_as_errors: bool = False,
    ) -> dict[str, Any]:
        """All that the plugins return from a hook, by name. No name may have two owners."""
        owners: dict[str, str] = {}
        found = {}
        for impl in getattr(self._manager.hook, hook).get_hookimpls():
            try:
                value = impl.function(*(self._host for _ in impl.argnames))
                named = [] if value is None else _named(hook, value, items)
            except Exception as error:
                self._failed(impl.plugin_name, error)
                continue
            for name, item in named:
                if name in owners:
                    item = _clash(f"{name!r} ({hook})", owners[name], impl.plugin_name)
                    if not clashes_as_errors:
                        raise item
                owners[name], found[name] = impl.plugin_name, item
        return found

    def failures(self) -> str:
        """A sentence for errors that a broken plugin may have caused."""
        return "".join(
            f" The plugin {info.name!r} failed to load: {info.error}"
            for info in self.found.values()
            if info.error
        )


def _named(
    hook: str, value: Any, items: Callable[[Any], Iterable[tuple[str, Any]]]
) -> list[tuple[str, Any]]:
    try:
        return list(items(value))
    except (AttributeError, TypeError) as error:
        wanted = getattr(hooks, hook).__doc__
        raise OlaneError(
            f"{hook} returned {value!r:.80} ({error}). It must return: {wanted}"
        ) from error


def capabilities_by_name(given: Iterable[Any]) -> Iterable[tuple[str, Capability]]:
    """Checked as they load, since a faulty one would fail every lane."""
    for capability in given:
        name = _name_of(capability, Capability, "type", "run", "prepare")
        try:
            if capability.description:
                capability.tool  # noqa: B018
        except (NameError, TypeError) as error:
            hint = "Give a dataclass, a TypedDict or the like, or a JSON Schema."
            raise OlaneError(f"The parameters of {name!r}: {error}. {hint}") from error
        yield name, capability


def policy_by_name(policy: Any) -> Iterable[tuple[str, Policy]]:
    return [(_name_of(policy, Policy, "name", "check"), policy)]


def _name_of(given: Any, kind: type, attribute: str, *methods: str) -> str:
    if not isinstance(given, kind):
        raise OlaneError(f"{given!r:.80} is not an instance of {kind.__name__}.")
    own = type(given).__name__
    if not isinstance(name := getattr(given, attribute, None), str):
        raise OlaneError(f"{own} needs a string as its attribute {attribute!r}.")
    for method in methods:
        if not inspect.iscoroutinefunction(inspect.unwrap(getattr(given, method))):
            raise OlaneError(f"{own}.{method} must be async.")
    return str(name)


def _as_plugin(given: object) -> object:
    """A capability, a policy or an observer can stand for a plugin that supplies only it."""
    if isinstance(given, Capability):
        return SimpleNamespace(olane_capabilities=hooks.hookimpl(lambda: [given]))
    for kind, hook in ((Policy, "olane_policy"), (Observer, "olane_observer")):
        if isinstance(given, kind):
            return SimpleNamespace(**{hook: hooks.hookimpl(lambda: given)})
    return given


def _names(given: Iterable[str], installed: set[str]) -> set[str]:
    names = {given} if isinstance(given, str) else set(given)
    for name in sorted(names - installed):
        message = f"No plugin {name!r} is installed.{did_you_mean(name, installed)}"
        raise OlaneError(message, ErrorCode.NOT_FOUND)
    return names


def _clash(what: str, first: str, second: str) -> OlaneError:
    message = (
        f"{what} is claimed by both {first} and {second}. Uninstall one, or use Host(disable=...)."
    )
    return OlaneError(message, ErrorCode.NOT_CONFIGURED)
