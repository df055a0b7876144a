"""What each schedule starts, as named values in the store.

A plan is stored under its lanes' scope, so it is erased with that scope. Temporal tells a worker
only the schedule's name, and a store cannot list its scopes, so a pointer holds each name's scope.
"""

import hashlib
from collections.abc import AsyncIterator, Sequence

from olane.kit import Store, from_json, scope_text

# It is not JSON, so it is no lane's scope.
_POINTERS = "olane.temporal.pointers"
_PLANS_OF_0_1_0 = scope_text({"olane-temporal": "schedules"})


class Plans:
    """A plan is the JSON of an intent, a node and options."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def read(self, name: str) -> str | None:
        await self._upgrade(name)
        for pointer in await self._pointers(name):
            scope = await self._store.get(_POINTERS, pointer)
            if scope and (plan := await self._store.get(scope, _key(name))):
                return plan
        return None

    async def write(self, name: str, plan: str) -> None:
        scope = await self._scope_of(plan)
        # Each scope has a pointer of its own, so that dropping an old one never hides a new one.
        pointer = f"{name} {hashlib.sha256(scope.encode()).hexdigest()[:24]}"
        older = [each for each in await self._pointers(name) if each != pointer]
        await self._store.put(scope, _key(name), plan)
        await self._store.put(_POINTERS, pointer, scope)
        await self._remove(name, older)

    async def remove(self, name: str) -> None:
        await self._remove(name, await self._pointers(name))

    async def erased(self) -> AsyncIterator[str]:
        """The names of those that were erased with their scopes. `forget` each."""
        for pointer in await self._store.keys(_POINTERS, ""):
            name = pointer.split()[0]
            scope = await self._store.get(_POINTERS, pointer)
            if scope and not await self._store.get(scope, _key(name)):
                yield name

    async def forget(self, name: str) -> None:
        """Drop the pointers that lead nowhere, since each names a scope that was erased."""
        for pointer in await self._pointers(name):
            scope = await self._store.get(_POINTERS, pointer)
            if scope and not await self._store.get(scope, _key(name)):
                await self._store.put(_POINTERS, pointer, None)
                if await self._store.get(scope, _key(name)):  # it was made again meanwhile
                    await self._store.put(_POINTERS, pointer, scope)
        await self._store.purge()

    async def upgrade(self) -> None:
        """Move the plans that 0.1.0 stored outside their scopes."""
        for name in await self._store.keys(_PLANS_OF_0_1_0, ""):
            await self._upgrade(name)

    async def _upgrade(self, name: str) -> None:
        if plan := await self._store.get(_PLANS_OF_0_1_0, name):
            await self.write(name, plan)

    async def _pointers(self, name: str) -> Sequence[str]:
        return await self._store.keys(_POINTERS, f"{name} ")

    async def _remove(self, name: str, pointers: Sequence[str]) -> None:
        await self._store.put(_PLANS_OF_0_1_0, name, None)
        for pointer in pointers:
            if scope := await self._store.get(_POINTERS, pointer):
                await self._store.put(scope, _key(name), None)
                await self._store.put(_POINTERS, pointer, None)

    async def _scope_of(self, plan: str) -> str:
        _, _, options = from_json(plan)
        # With no scope of its own, a lane has that of the lane which it joins or continues.
        related = options.get("parent_lane_id") or options.get("previous")
        if "scope" not in options and related and (info := await self._store.info(related)):
            return info.scope
        return scope_text(options.get("scope"))


def _key(name: str) -> str:
    # `o://lane` takes only printable keys, so no lane can read or write this one.
    return f"\ttemporal schedule {name}"
