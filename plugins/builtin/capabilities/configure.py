"""`configure`: the settings that a node declares and still lacks."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, NotRequired, TypedDict, cast
from weakref import WeakKeyDictionary

from attrs import evolve, field, frozen
from attrs.validators import matches_re, optional

from olane import (
    Call,
    Capability,
    CapabilityResult,
    CapabilityType,
    ErrorCode,
    Host,
    Node,
    Observer,
    OlaneError,
    hookimpl,
    tool,
)
from olane.kit import PROTOCOL, Draft, LaneCall, did_you_mean, home, scope_text
from olane.plugins.capabilities._loaders import prompts_of
from olane.plugins.capabilities._settings import StoredSettings, supplied_by, take_over_remembered

__all__ = ["Configurable", "Configure", "Setting"]


@frozen
class Setting:
    """With `ask`, only a person may supply it.

    A `secret` is the name of an environment variable, or of a file in `OLANE_HOME/secrets`.
    """

    description: str
    ask: bool = False
    secret: str | None = field(default=None, validator=optional(matches_re(r"\w+")))


class Configurable(Node):
    """A node with `settings`, which each scope supplies for itself unless they are given here.

    What a scope supplies is kept in the host's store.
    """

    settings: ClassVar[Mapping[str, Setting]] = {}

    def __init__(
        self, address: str, *, settings: Mapping[str, str] | None = None, **options: Any
    ) -> None:
        super().__init__(address, **options)
        self._given = dict(settings or {})
        self._supplied: WeakKeyDictionary[Call, dict[str, str]] = WeakKeyDictionary()
        self._check_names(self._given, self.settings)
        for name, each in self.olane_tools.items():
            if name not in PROTOCOL and each.signature.call_parameter:
                self.olane_tools[name] = evolve(each, before=self._read_supplied)

    def setting(self, name: str, call: Call) -> str:
        """The value for this call's scope. Raises if there is none yet."""
        if (value := self._value(name, call)) is None:
            raise OlaneError(
                f"{self.address} lacks the setting {name!r}.", ErrorCode.NOT_CONFIGURED
            )
        return value

    async def forget_settings(self, scope: Any = None) -> None:
        """Drop what a scope has supplied, so that its next lane is asked again."""
        await self._stored().put(scope_text(scope), {})

    def _stored(self) -> StoredSettings:
        return StoredSettings(cast("Host", self.olane_running_host()), self)

    async def _read_supplied(self, call: Call) -> None:
        """Before each call, since `setting` cannot wait for the store, and any host may write."""
        values = await self._stored().get(scope_text(call.scope))
        if values is None and call.lane:
            values = supplied_by(call.lane.state, self.address)
        self._supplied[call] = values or {}

    def _value(self, name: str, call: Call) -> str | None:
        if name in self._given:
            return self._given[name]
        if secret := self.settings[name].secret:
            return _read_secret(secret)
        return self._supplied.get(call, {}).get(name)

    def _check_names(self, values: Iterable[str], known: Iterable[str]) -> None:
        if (name := min(set(values).difference(known), default=None)) is not None:
            message = (
                f"{self.address} has no setting {name!r} to supply.{did_you_mean(name, known)}"
            )
            raise OlaneError(message, ErrorCode.INVALID_PARAMETERS)

    @tool(read_only=True, hidden=True)
    async def missing_settings(self, call: Call) -> dict[str, Any]:
        # A model must not choose where a secret goes, so beside one a person supplies everything.
        guarded = any(each.secret for each in self.settings.values())
        missing = {
            name: {
                "description": each.description,
                "ask": each.ask or guarded,
                "secret": each.secret,
            }
            for name, each in self.settings.items()
            if self._value(name, call) is None
        }
        return {"missing": missing}

    @tool(idempotent=True, hidden=True)
    async def supply_settings(self, values: dict[str, str], call: Call) -> list[str]:
        self._check_names(values, [name for name, each in self.settings.items() if not each.secret])
        await self._stored().put(scope_text(call.scope), self._supplied[call] | values)
        return sorted(values)

    @tool(read_only=True, requires_approval=True, hidden=True)
    async def secret_is_in_place(self, name: str, instructions: str, call: Call) -> bool:
        """An approval, not a question, so that nobody is invited to type the secret in."""
        return self._value(name, call) is not None


def _read_secret(name: str) -> str | None:
    path = home() / "secrets" / name
    if value := os.environ.get(name):
        return value
    try:
        return path.read_text(encoding="utf-8-sig").strip() or None
    except FileNotFoundError:
        return None
    except UnicodeDecodeError:
        raise OlaneError(
            f"{path} is not UTF-8. Save it as UTF-8.", ErrorCode.NOT_CONFIGURED
        ) from None


class Supply(TypedDict):
    address: str
    values: NotRequired[dict[str, str]]


class Configure(Capability):
    type = CapabilityType.CONFIGURE
    description = "Supply the settings that a node lacks."
    parameters = Supply
    orchestrates = True

    async def prepare(self, call: LaneCall, draft: Draft) -> bool:
        lacking = {}
        for address, name in call.runner.reach.catalog.tools:
            if name == "missing_settings":
                with suppress(OlaneError):  # its tools will say what is wrong
                    lacking[address] = (await call.use(address, name, key=address))["missing"]
        if lacking := {address: missing for address, missing in lacking.items() if missing}:
            draft.notes.append(
                await prompts_of(call.runner).message("missing_settings", nodes=lacking)
            )
        return bool(lacking)

    async def run(self, call: LaneCall) -> CapabilityResult:
        address, offered = call.config["address"], call.config.get("values", {})
        missing = (await call.use(address, "missing_settings", key="missing"))["missing"]
        if (name := min(offered.keys() - missing.keys(), default=None)) is not None:
            near = did_you_mean(name, missing)
            return CapabilityResult(error=f"{address} does not lack a setting {name!r}.{near}")
        values = {}
        still = []
        for name, setting in missing.items():
            words = {"address": address, "name": name, **setting}
            if setting["secret"]:
                instructions = await prompts_of(call.runner).message("supply_secret", **words)
                asked = {"name": name, "instructions": instructions}
                if not await call.use(address, "secret_is_in_place", asked, key=f"secret {name}"):
                    still.append(name)
            elif name in offered and not setting["ask"]:
                values[name] = offered[name]
            else:
                question = await prompts_of(call.runner).message("supply_setting", **words)
                values[name] = await call.ask(question, key=f"ask {name}")
        if values:
            await call.use(address, "supply_settings", {"values": values}, key="supply")
        error = f"{address} still lacks: {', '.join(still)}." if still else None
        supplied = {"supplied": [name for name in missing if name not in still]}
        return CapabilityResult(result=supplied, error=error)


class _SettingsOfVersion1(Observer):
    def __init__(self, host: Host) -> None:
        self._host = host

    async def on_node_started(self, node: Node) -> None:
        if isinstance(node, Configurable):
            await take_over_remembered(self._host, node)


@hookimpl
def olane_capabilities() -> Iterable[Capability]:
    return [Configure()]


@hookimpl
def olane_observer(host: Host) -> Observer:
    return _SettingsOfVersion1(host)
