"""The host: nodes, lanes, a store and plugins in one process."""

import asyncio
import inspect
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from importlib.util import find_spec
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self, TypeVar

from olane._host.plugins import PluginInfo, Plugins, capabilities_by_name, policy_by_name
from olane._journal.store import Store
from olane._lanes.capability import Capability
from olane._lanes.manager import LaneManager
from olane._lanes.prompts import PromptLoader
from olane._lanes.services import Services
from olane._lanes.watching import watch
from olane._nodes.call import Call
from olane._nodes.node import Node
from olane._nodes.policy import Policy
from olane._nodes.router import Router
from olane._nodes.transport import Transport
from olane._values.errors import ErrorCode, OlaneError, did_you_mean, logger, redacted_message
from olane._values.limits import Limits
from olane._values.model import Model

N = TypeVar("N", bound=Node)
_GRACE_SECONDS = 10
_HINTS = {
    "store": "A store is a URL, such as sqlite:///lanes.db. ",
    "model": "Give an object of that name again, or offer it with the hook olane_models. ",
}


def home() -> Path:
    """The folder for Olane's state. Whoever creates it makes it owner-only."""
    return Path(os.environ.get("OLANE_HOME") or "~/.olane").expanduser().absolute()


class Host:
    """Use it with `async with`. `docs/host.md` describes the arguments."""

    def __init__(
        self,
        *,
        model: str | Model | None = None,
        store: str | Store | None = None,
        transport: str | Transport | None = None,
        prompt_loader: PromptLoader | None = None,
        deps: Callable[[Any], Any] | None = None,
        plugins: Iterable[object] = (),
        only: Iterable[str] | None = None,
        disable: Iterable[str] = (),
        max_lanes: int = 100,
        limits: Limits | None = None,
        adopt: bool = True,
    ) -> None:
        if type(max_lanes) is not int or max_lanes < 1:
            raise OlaneError(f"max_lanes must be a whole number above 0, got {max_lanes!r}.")
        self.router = Router(limits or Limits())
        self._default_model, self._given_store, self._transport = model, store, transport
        self._prompt_loader, self.deps = prompt_loader, deps
        self._max_lanes, self.adopts = max_lanes, adopt
        self._plugins = Plugins(self, plugins, only, disable)
        self._models: dict[str, Model] = {}
        self._lanes: LaneManager | None = None
        self._exit: AsyncExitStack | None = None

    @property
    def lanes(self) -> LaneManager:
        if self._lanes is None:
            raise OlaneError("The host is not open. Use `async with`.", ErrorCode.INVALID_STATE)
        return self._lanes

    @property
    def store(self) -> Store:
        return self.lanes._store

    @property
    def nodes(self) -> Mapping[str, Node]:
        return MappingProxyType(self.router.registry.nodes)

    @property
    def plugins(self) -> Sequence[PluginInfo]:
        return list(self._plugins.found.values())

    @property
    def capabilities(self) -> Mapping[str, Capability]:
        return MappingProxyType(self.lanes._services.capabilities)

    @property
    def policies(self) -> Sequence[Policy]:
        return self.lanes._services.policies

    def commands(self) -> Mapping[str, Any]:
        """By name. One that two plugins claim has that error in its place, so the rest work."""
        return self._plugins.collect(
            "olane_commands", lambda found: found.items(), clashes_as_errors=True
        )

    async def __aenter__(self) -> Self:
        if self._exit:
            raise OlaneError("The host is already open.", ErrorCode.INVALID_STATE)
        self._plugins.check_policies()
        services = self._gather_services()
        async with AsyncExitStack() as stack:
            self._plugins.check_policies()
            await services.store.open()
            stack.push_async_callback(services.store.close)
            await self._join(stack)
            stack.push_async_callback(self._stop_all)
            self._lanes = LaneManager(services, self._max_lanes)
            stack.push_async_callback(self._lanes._owner.close, _GRACE_SECONDS)
            self._lanes._owner.adopts = self.adopts
            system = self._plugins.collect("olane_nodes", lambda all: ((n.address, n) for n in all))
            self._plugins.check_policies()
            for node in system.values():
                await self.start(node, public=False)  # every host has its own
            stack.callback(asyncio.create_task(watch(self._lanes)).cancel)
            self._exit = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        """Release the running lanes, for this host or another to resume."""
        stack, self._exit = self._exit, None
        if stack:
            await stack.aclose()

    async def _join(self, stack: AsyncExitStack) -> None:
        transport = self._transport
        if isinstance(transport, str):
            transport = self._factory("transport", transport)(transport)
        if isinstance(transport, Transport):
            stack.push_async_callback(transport.close)
            await transport.open(self)
            self.router.transport = transport

    def _gather_services(self) -> Services:
        collect = self._plugins.collect
        default = collect("olane_prompt_loader", lambda one: [("default", one)]).values()
        policies = collect("olane_policy", policy_by_name)
        self.router.policies = list(policies.values())
        self.router.tracer = collect("olane_tracer", lambda one: [("tracer", one)]).get("tracer")
        if self._default_model:
            self.model(None)  # a mistyped name is reported now, not at the first lane
        store = self._given_store or os.environ.get("OLANE_STORE") or "sqlite:"
        if not isinstance(store, Store):
            store = self._factory("store", str(store))(str(store))
        return Services(
            router=self.router,
            store=store,
            model=self.model,
            prompt_loaders=list(filter(None, (self._prompt_loader, *default))),
            capabilities=collect("olane_capabilities", capabilities_by_name),
            policies=self.router.policies,
            observers=list(collect("olane_observer", lambda one: [(str(id(one)), one)]).values()),
            deps=self.deps_for if self.deps else None,
        )

    def _factory(self, kind: str, text: str) -> Any:
        factories = self._plugins.collect(f"olane_{kind}s", lambda found: found.items())
        name = text.partition(":")[0].strip().lower()
        if name not in factories:
            raise OlaneError(
                f"No plugin has the {kind} {name!r:.100}.{did_you_mean(name, factories)} "
                f"{_HINTS.get(kind, '')}There are: {', '.join(factories)}."
                f"{self._plugins.failures()}",
                ErrorCode.NOT_CONFIGURED,
            )
        return factories[name]

    def model(self, wanted: str | Model | None = None) -> Model:
        """The model of this name, or the default one."""
        default = self._default_model
        wanted = wanted or default or os.environ.get("OLANE_MODEL") or _available_model()
        if isinstance(wanted, Model):
            return wanted
        if isinstance(default, Model) and wanted == default.name:
            return default
        if wanted not in self._models:
            model = self._factory("model", str(wanted))(wanted.partition(":")[2].strip())
            self._models[wanted] = self._models.setdefault(model.name, model)
        return self._models[wanted]

    async def _stop_all(self) -> None:
        async with AsyncExitStack() as stack:  # so that one failure does not skip the rest
            stack.callback(self.router.close)
            for model in {*self._models.values(), self._default_model}:
                if isinstance(model, Model):
                    stack.push_async_callback(model.close)
            for node in self.nodes.values():
                stack.push_async_callback(self.stop, node)

    async def start(self, node: N, *, public: bool = True) -> N:
        """Give a node its address: in this host and, if it is `public`, on the transport."""
        if not isinstance(node, Node) or not hasattr(node, "olane_tools"):
            raise TypeError("start() takes a Node, whose __init__ calls super().__init__(address).")
        owner = self.lanes._owner
        owner.check_open()
        self.router.registry.check_free(node)
        if node.olane_host:
            raise OlaneError(f"{node.address} is running in another host.", ErrorCode.INVALID_STATE)
        owner.starting += 1
        try:
            await self._add(node, public)
        finally:
            owner.starting, owner.started_at = owner.starting - 1, time.monotonic()
        owner.refused.clear()
        return node

    @property
    def settled(self) -> bool:
        """Whether it has gone a moment without starting a node, so unattended work may begin."""
        return self.lanes._owner.settled

    async def _add(self, node: Node, public: bool) -> None:
        node.olane_host = self
        try:
            await node.on_start()
            self.router.registry.add(node)
        except BaseException:
            node.olane_host = None
            raise
        if public and self.router.transport:
            try:
                await self.router.transport.announce(str(node.address))
            except BaseException:
                await self.stop(node)
                raise
        for observer in self.lanes._services.observers:
            try:
                await observer.on_node_started(node)
            except Exception as error:
                logger.warning("%s failed: %s", type(observer).__name__, redacted_message(error))

    async def stop(self, node: Node) -> None:
        """Release a node's lanes, and take its address back."""
        owner, address = self.lanes._owner, str(node.address)
        if self.nodes.get(address) is not node or address in owner.leaving:
            return
        owner.leaving.add(address)
        try:
            # It keeps its address meanwhile, since a side effect that is ending may call it.
            if self.router.transport:
                await self.router.transport.withdraw(address)
            await owner.release(address, _GRACE_SECONDS)
        finally:
            self.router.registry.remove(node)
            owner.leaving.discard(address)
        try:
            await node.on_stop()
        finally:
            node.olane_host = None

    async def use(
        self,
        address: str,
        method: str | None = None,
        params: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
    ) -> Any:
        """Call a tool as the application, which needs no approval. Returns JSON data or raises."""
        return await self.router.use(address, method, params, Call(self.router), timeout)

    async def request(
        self, address: str, method: str | None = None, params: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """As `use`, but returns the JSON-RPC envelope, also for an error."""
        return await self.router.request(self.use(address, method, params))

    async def addresses(self) -> Sequence[str]:
        """Those of this host's nodes, and of all that other processes have announced."""
        remote = await self.router.transport.addresses() if self.router.transport else ()
        return sorted({*self.nodes, *remote})

    async def deps_for(self, scope: Any) -> Any:
        """What the `deps` factory makes of a scope."""
        made = self.deps(scope) if self.deps else None
        return await made if inspect.isawaitable(made) else made


def _available_model() -> str:
    if os.environ.get("ANTHROPIC_API_KEY", "").strip():
        return "anthropic"
    if find_spec("xllamacpp"):
        return "local"
    raise OlaneError(
        "There is no model. Set ANTHROPIC_API_KEY, or install the local one, which needs no key: "
        'pip install ".[local]"',
        ErrorCode.NOT_CONFIGURED,
    )
