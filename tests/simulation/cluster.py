"""The processes that run the application, and the trouble that strikes them."""

import asyncio
import contextvars

from olane import OlaneError
from simulation.loop import Loop, settle
from simulation.scenario import ClockJump, Freeze, Outage, PowerCut, Restart, pick
from simulation.tools import CLIENT


class Process(Loop):
    def __init__(self, simulation, release):
        super().__init__(simulation.scheduler)
        self.name = f"host{len(simulation.cluster.all)}"
        self.simulation = simulation
        self.release = release
        self.application = simulation.application(release)
        self.store = simulation.disk.connect()
        self.store.process = self
        self.host = self.application.host(self.store)
        self.is_serving = False
        self.was_cut_off = False
        self._replies = []

    def __repr__(self):
        return self.name

    def request(self, handler, client=None):
        """Run `handler(host)` here, as a web server would. Returns its task and a future.

        The future is the caller's. It gets a `ConnectionError` if this process dies first.
        """
        reply = asyncio.get_running_loop().create_future()
        self._replies.append(reply)

        async def serve():
            CLIENT.set(client)
            try:
                value = await handler(self.host)
            except OlaneError as error:
                self.simulation.ledger.check_text(error.message, "a client's error")
                settle(reply, None, error)
            except Exception as error:
                self.scheduler.crash(error)
            else:
                settle(reply, value, None)

        def hang_up(_):
            self._replies.remove(reply)
            settle(reply, None, ConnectionError("The request was cancelled."))

        task = self.create_task(serve(), context=contextvars.Context())
        task.add_done_callback(hang_up)
        if not self.is_alive:
            reply.set_exception(ConnectionError("The host is gone."))
        return task, reply

    async def start(self):
        async def open_host(host):
            await host.__aenter__()
            for node in self.application.nodes():
                await host.start(node)

        await self.request(open_host)[1]
        self.is_serving = True

    async def close(self):
        self.is_serving = False
        self.simulation.story.tell(self, "closes")
        await self.request(lambda host: host.__aexit__())[1]
        self.kill()

    def kill(self):
        if self.is_alive:
            self.simulation.story.tell(self, "is gone")
            self.is_serving = False
            self.die()
            self.store.die()
            for reply in self._replies:
                settle(reply, None, ConnectionError("The host died."))


class Cluster:
    def __init__(self, simulation):
        self.all = []
        self.deaths = 0  # that were no orderly close
        self._simulation = simulation
        self._scheduler = simulation.scheduler
        self._releases = simulation.scenario.releases
        self._slots = [None] * simulation.scenario.hosts

    @property
    def serving(self):
        return [process for process in self.all if process.is_serving]

    async def start(self):
        for slot in range(len(self._slots)):
            await self._start(slot, self._releases[0])

    async def add(self, release):
        self._slots.append(None)
        await self._start(len(self._slots) - 1, release)

    async def _start(self, slot, release):
        process = self._slots[slot] = Process(self._simulation, release)
        self.all.append(process)
        self._simulation.story.tell(process, "starts", release)
        try:
            await process.start()
        except ConnectionError:
            return  # whatever killed it starts another

    async def any_host(self):
        while not self.serving:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        return self._scheduler.random.choice(self.serving)

    async def ask(self, handler, client=None):
        """One request to whichever host the load balancer picks."""
        return await (await self.any_host()).request(handler, client)[1]

    async def strike(self, trouble):
        await asyncio.sleep(trouble.at)
        await self._simulation.after_events(trouble.after)
        self._simulation.story.tell(None, trouble)
        self._simulation.ledger.counts["troubles"] += 1
        match trouble:
            case Restart():
                await self._restart(trouble)
            case Freeze():
                process = pick(self._slots, trouble.host)
                process.freeze()
                await asyncio.sleep(trouble.seconds)
                process.thaw()
            case PowerCut():
                await self._cut_power(trouble)
            case Outage():
                self._simulation.outages.append(trouble)
                await asyncio.sleep(trouble.seconds)
                self._simulation.outages.remove(trouble)
            case ClockJump():
                self._scheduler.clock_error += trouble.by
                if trouble.lasts is not None:
                    await asyncio.sleep(trouble.lasts)
                    self._scheduler.clock_error -= trouble.by

    async def _restart(self, restart):
        slot = restart.host % self._simulation.scenario.hosts
        old = self._slots[slot]
        release = pick(self._releases, restart.release)
        if restart.how == "rolling":
            await self._start(slot, release)
            await asyncio.sleep(restart.seconds)
        if restart.how != "kill" and old.is_serving:
            try:
                await old.close()
            except ConnectionError:
                return
        elif old.is_alive:
            self.deaths += 1
            old.kill()
        if restart.how != "rolling":
            await asyncio.sleep(restart.seconds)
            if not self._slots[slot].is_alive:
                await self._start(slot, release)

    async def _cut_power(self, cut):
        self.deaths += 1
        for process in self.all:
            process.was_cut_off = True
            if not cut.hosts_survive:
                process.kill()
        self._simulation.disk.lose_power()
        self._simulation.on_power_lost()
        for slot, process in enumerate(self._slots):
            if not (cut.hosts_survive or self._slots[slot].is_alive):
                await self._start(slot, process.release)
