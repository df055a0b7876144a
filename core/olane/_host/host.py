"""The host: nodes, lanes, a store and plugins in one process."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self, TypeVar

from olane._engine.capability import Capability
from olane._engine.capability_set import CapabilitySet
from olane._engine.middleware import Middleware
from olane._engine.prices import Prices
from olane._engine.services import Services
from olane._host import defaults
from olane._host.models import HostModels
from olane._host.plugins import PluginInfo, Plugins
from olane._host.transport import Transport
from olane._journal.store import Store
from olane._lanes.adoption import Adopter
from olane._lanes.family import Family
from olane._lanes.manager import LaneManager
from olane._lanes.supervisor import Supervisor
from olane._lanes.workflow_lanes import run_as_a_lane
from olane._nodes.call import Call
from olane._nodes.node import Node
from olane._nodes.policy import Policy
from olane._nodes.router import Router
from olane._values.errors import ErrorCode, OlaneError, did_you_mean, logger
from olane._values.fallback import ModelChoice, members_of
from olane._values.limits import Limits
from olane._values.model import Model
from olane._values.prompt_loader import PromptLoader
from olane._values.secrets import redacted_message

N = TypeVar("N", bound=Node)
_GRACE_SECONDS = 10
_HINTS = {
    "store": "A store is a URL that starts with its kind. ",
    "model": (
        "A model is named PROVIDER:MODEL, and any settings follow as name=value. For an object of "
        "your own, give it again, or offer it with the hook olane_models. "
    ),
}


def home() -> Path:
    """The folder for Olane's state. Whoever creates it makes it owner-only."""
    return Path(os.environ.get("OLANE_HOME") or "~/.olane").expanduser().absolute()


class Host:
    """Use it with `async with`. `docs/host.md` describes the arguments."""

    def __init__(
        self,
        *,
        model: ModelChoice | None = None,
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
        self.deps = deps
        self.adopts = adopt
        self._given_model = model
        self._given_store = store
        self._given_transport = transport
        self._prompt_loader = prompt_loader
        self._max_lanes = max_lanes
        self._plugins = Plugins(self, plugins, only, disable)
        self._models = HostModels(
            model, partial(self._factory, "model"), partial(self._default, "model")
        )
        self._node_models: list[Model] = []
        self._transport: Transport | None = None
        self._opened: tuple[Supervisor, LaneManager] | None = None
        self._exit: AsyncExitStack | None = None

    def _parts(self) -> tuple[Supervisor, LaneManager]:
        if self._opened is None:
            raise OlaneError("The host is not open. Use `async with`.", ErrorCode.INVALID_STATE)
        self.router.check_not_inherited()
        return self._opened

    @property
    def _supervisor(self) -> Supervisor:
        return self._parts()[0]

    @property
    def lanes(self) -> LaneManager:
        return self._parts()[1]

    @property
    def store(self) -> Store:
        return self._supervisor.store

    @property
    def nodes(self) -> Mapping[str, Node]:
        return MappingProxyType(self.router.registry.nodes)

    @property
    def plugins(self) -> Sequence[PluginInfo]:
        return list(self._plugins.found.values())

    @property
    def capabilities(self) -> Mapping[str, Capability]:
        return MappingProxyType(self._supervisor.services.capabilities.by_name)

    @property
    def policies(self) -> Sequence[Policy]:
        return self._supervisor.services.policies

    @property
    def middleware(self) -> Sequence[Middleware]:
        return self._supervisor.services.middleware

    def commands(self) -> Mapping[str, Any]:
        """By name. One that two plugins claim has that error in its place, so the rest work."""
        return self._plugins.collect("olane_commands", clashes_as_errors=True)

    async def __aenter__(self) -> Self:
        self.router.check_not_inherited()
        if self._exit:
            raise OlaneError("The host is already open.", ErrorCode.INVALID_STATE)
        self._plugins.check_guards()
        services = self._gather_services()
        observers = list(self._plugins.collect("olane_observer").values())
        self._plugins.check_guards()
        async with AsyncExitStack() as stack:
            self.router.opened_by = os.getpid()
            stack.callback(setattr, self.router, "opened_by", None)
            await services.store.open()
            stack.push_async_callback(services.store.close)
            await self._join(stack)
            stack.push_async_callback(self._stop_all)
            supervisor = Supervisor(
                services,
                Family,
                observers=observers,
                remote=self._transport,
                max_lanes=self._max_lanes,
                adopts=self.adopts,
            )
            self._opened = supervisor, LaneManager(supervisor)
            self.router.run_workflow = partial(run_as_a_lane, self._opened[1])
            stack.push_async_callback(supervisor.close, _GRACE_SECONDS)
            system_nodes = self._plugins.collect("olane_nodes")
            self._plugins.check_guards()
            for node in system_nodes.values():
                await self.start(node, public=False)  # every host has its own
            # The supervisor waits for its end, so that it does not outlive the store.
            stack.callback(supervisor.in_background(Adopter(supervisor).watch()).cancel)
            self._exit = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        """Release the running lanes, for this host or another to resume."""
        if self.router.opened_by != os.getpid():
            return  # a forked child leaves its parent's lanes, files and connections alone
        stack = self._exit
        self._exit = None
        if stack:
            await stack.aclose()

    async def _join(self, stack: AsyncExitStack) -> None:
        transport = self._given_transport
        if isinstance(transport, str):
            transport = self._factory("transport", transport)(transport)
        if isinstance(transport, Transport):
            stack.push_async_callback(transport.close)
            await transport.open(self)
            self.router.transport = self._transport = transport

    def _gather_services(self) -> Services:
        collect = self._plugins.collect
        default_loaders = collect("olane_prompt_loader").values()
        self.router.policies = list(collect("olane_policy").values())
        self.router.tracer = collect("olane_tracer").get("tracer")
        if self._given_model not in (None, ""):
            self.model(self._given_model)  # a mistyped name is reported now, not at the first lane
        store = self._given_store or os.environ.get("OLANE_STORE") or self._default("store")
        proposed = [each.name for each in self._proposals() if each.kind == "store"]
        is_default_store = isinstance(store, str) and store in proposed
        if not isinstance(store, Store):
            store = self._factory("store", str(store))(str(store))
        return Services(
            router=self.router,
            store=store,
            is_default_store=is_default_store,
            models=self._models,
            prices=Prices(list(collect("olane_prices").values()), self._plugins.failures),
            prompt_loaders=list(filter(None, (self._prompt_loader, *default_loaders))),
            capabilities=CapabilitySet(collect("olane_capabilities")),
            policies=self.router.policies,
            middleware=tuple(collect("olane_middleware").values()),
            deps=self.deps_for if self.deps else None,
        )

    def _proposals(self) -> Iterable[defaults.Default]:
        return self._plugins.collect("olane_defaults").values()

    def _default(self, kind: str) -> str:
        return defaults.choose(kind, self._proposals(), self._plugins.failures())

    def _factory(self, kind: str, text: str) -> Any:
        factories = self._plugins.collect(f"olane_{kind}s")
        name = text.partition(":")[0].strip().lower()
        if name not in factories:
            raise OlaneError(
                f"No plugin has the {kind} {name!r:.100}.{did_you_mean(name, factories)} "
                f"{_HINTS.get(kind, '')}There are: {', '.join(factories)}."
                f"{self._plugins.failures()}",
                ErrorCode.NOT_CONFIGURED,
            )
        return factories[name]

    def model(self, wanted: ModelChoice | None = None, *, node: str | None = None) -> Model:
        """The model of this name, or the default one. A `node`'s own models are looked at first."""
        defaults = self.nodes[node].olane_defaults if node and node in self.nodes else {}
        return self._models.get(wanted, defaults.get("model"))

    async def _stop_all(self) -> None:
        async with AsyncExitStack() as stack:  # so that one failure does not skip the rest
            stack.callback(self.router.threads.close)
            models = (*self._models.all(), *self._node_models)
            for model in {id(each): each for each in models}.values():
                stack.push_async_callback(model.close)
            for node in self.nodes.values():
                stack.push_async_callback(self.stop, node)

    async def start(self, node: N, *, public: bool = True) -> N:
        """Give a node its address: in this host and, if it is `public`, on the transport."""
        if not isinstance(node, Node) or not hasattr(node, "olane_tools"):
            raise TypeError("start() takes a Node, whose __init__ calls super().__init__(address).")
        with self._supervisor.starting_node():
            self.router.registry.check_free(node)
            if node.olane_host:
                message = f"{node.address} is running in another host. Give each host its own node."
                raise OlaneError(message, ErrorCode.INVALID_STATE)
            await self._add(node, public)
        return node

    @property
    def settled(self) -> bool:
        """Whether it has gone a moment without starting a node, so unattended work may begin."""
        return self._supervisor.settled

    async def _add(self, node: Node, public: bool) -> None:
        node.olane_defaults = node.olane_read_defaults()
        if model := node.olane_defaults.get("model"):
            self._node_models += members_of(self.model(model))  # a mistyped name is reported now
        node.olane_host = self
        try:
            await node.on_start()
            self.router.registry.add(node)
        except BaseException:
            node.olane_host = None
            raise
        if public and self._transport:
            try:
                await self._transport.announce(str(node.address))
            except BaseException:
                await self.stop(node)
                raise
        for observer in self._supervisor.observers:
            try:
                await observer.on_node_started(node)
            except Exception as error:
                logger.warning("%s failed: %s", type(observer).__name__, redacted_message(error))

    async def stop(self, node: Node) -> None:
        """Release a node's lanes, and take its address back."""
        supervisor = self._supervisor
        address = str(node.address)
        if self.nodes.get(address) is not node or not supervisor.has_node(address):
            return
        with supervisor.stopping_node(address):
            try:
                # It keeps its address meanwhile, since a side effect that is ending may call it.
                if self._transport:
                    await self._transport.withdraw(address)
                await supervisor.release(address, _GRACE_SECONDS)
            finally:
                self.router.registry.remove(node)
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
        self.router.check_not_inherited()
        remote = await self._transport.addresses() if self._transport else ()
        return sorted({*self.nodes, *remote})

    async def deps_for(self, scope: Any) -> Any:
        """What the `deps` factory makes of a scope."""
        made = self.deps(scope) if self.deps else None
        return await made if inspect.isawaitable(made) else made
