"""The people who answer waits. They answer what they were shown: late, twice or at once."""

import asyncio
import json
from contextlib import suppress
from functools import partial

from olane import ErrorCode, OlaneError, StoreError
from simulation.ledger import BY_HAND
from simulation.scenario import Use

_FOR_PEOPLE = ("approval", "answer", "result", "outcome")


def may_pass(error):
    """Whether a client would send its request again."""
    return isinstance(error, (ConnectionError, StoreError)) or "host is closed" in str(error)


async def _stay_with(lane):
    """Waiting for a lane is one way in which a host comes to resume it."""
    with suppress(OlaneError):
        await lane.wait()


class People:
    def __init__(self, simulation):
        self._simulation = simulation
        self._ledger = simulation.ledger
        self._taken = set()  # the waits that somebody has in hand

    async def look_at(self, lane_id, delay=0):
        """Open a lane, as after a notification, and answer what it shows."""
        await asyncio.sleep(delay)
        while self._simulation.disk.peek("info", lane_id):
            try:
                return await self._simulation.cluster.ask(partial(self._show, lane_id))
            except (OlaneError, ConnectionError) as error:
                if not may_pass(error):
                    return None
            await asyncio.sleep(0.5)
        return None

    async def _show(self, lane_id, host):
        answered = set(self._ledger.answered)
        lane = await host.lanes.load(lane_id)
        for owner, wait in await lane.open_waits():
            if (owner.id, wait.id) in answered:
                self._ledger.fail(f"The answer to {wait.id} was acknowledged, and is lost.")
            self.see(lane_id, owner.id, wait)

    def see(self, lane_id, owner_id, wait):
        """`lane_id` is the lane that they opened, and `owner_id` the one whose wait it is."""
        if wait.kind in _FOR_PEOPLE and (owner_id, wait.id) not in self._taken:
            self._taken.add((owner_id, wait.id))
            self._ledger.counts["waits"] += 1
            self._simulation.story.tell(
                None, "a person sees", wait.id, wait.arguments, wait.question
            )
            self._simulation.in_background(self._decide(lane_id, owner_id, wait))

    async def _decide(self, lane_id, owner_id, wait):
        await Decision(self._simulation, lane_id, owner_id, wait).make()
        self._taken.remove((owner_id, wait.id))


class Decision:
    def __init__(self, simulation, lane_id, owner_id, wait):
        self._simulation = simulation
        self._ledger = simulation.ledger
        self._lane_id = lane_id
        self._owner_id = owner_id
        self._wait = wait
        self._person = simulation.scheduler.random.choice(simulation.scenario.people)
        self._values = json.loads(wait.arguments or "{}")
        purpose = self._values.get("purpose") or wait.question.removeprefix("What about ")
        self._entry = self._ledger.by_id[owner_id].calls.get(purpose)
        self._ledger.check_text(wait.question, "a person")
        if (wait.kind, wait.method) == ("outcome", "job"):
            self._ledger.fail(f"A person was asked how a workflow went: {wait.question}")

    def _is_known_to_a_host(self):
        """Whether the call runs or has returned in a living host, so that nobody need answer."""
        entry = self._entry
        if not (self._wait.kind == "outcome" and entry and entry.runs):
            return False
        if entry.inherited_runs == len(entry.runs):
            return False
        run = entry.runs[-1]
        if not isinstance(entry.action, Use) or entry.action.steps or entry.runs_allowed > 1:
            return False
        is_plain = not (run.is_on_a_thread or run.is_idempotent)
        return is_plain and run.process.is_serving and (run.has_returned or not run.is_over)

    def _check_it_is_about_to_say(self):
        """Promise 4. Only a host that the store had cut off can be late with a result."""
        simulation = self._simulation
        quiet = simulation.scheduler.time - simulation.last_activity
        is_late = simulation.is_trouble_over.is_set() and quiet > 15
        if is_late or not self._entry.runs[-1].process.was_cut_off:
            self._ledger.fail(f"A person was asked how {self._entry.purpose} went. Its host knows.")

    async def make(self):
        if self._is_known_to_a_host():
            self._check_it_is_about_to_say()
            return
        person = self._person
        await asyncio.sleep(person.delay)
        verdicts = ["yes", "no"] if person.verdict == "both" else [person.verdict]
        answers = [self._answer(verdict) for verdict in verdicts]
        await asyncio.gather(*(self._send(*each) for each in zip(verdicts, answers, strict=True)))
        if person.repeats_after is not None:
            await asyncio.sleep(person.repeats_after)
            await self._send(verdicts[0], answers[0])

    def _answer(self, verdict):
        """Enter it in the ledger. Returns the method that gives it, with its keywords."""
        wait = self._wait
        entry = self._entry
        purpose = entry.purpose if entry else "something else"
        if wait.kind in ("answer", "result"):
            text = f"{verdict} to {purpose}"
            if entry:
                entry.answers.add(text)
            if wait.kind == "result":
                return "resolve", {"failed" if verdict == "no" else "result": text}
            return "answer", {"text": text}
        if wait.kind == "outcome":
            if verdict == "edit" and entry and len(entry.retries) < 2:
                entry.retries.add(wait.id)
                return "resolve", {"retry": True}
            if entry and verdict != "yes":
                entry.has_failed = True
            return "resolve", {"result" if verdict == "yes" else "failed": f"{purpose} {BY_HAND}"}
        if verdict == "no" or entry is None:
            return "deny", {}
        approved = entry.approvals.setdefault(wait.id, [])
        if verdict == "yes":
            approved.append(self._values)
            return "approve", {}
        edited = self._values | {"amount": 5000}
        approved.append(edited)
        entry.edits.add(5000)
        return "approve", {"arguments": edited}

    async def _send(self, verdict, answer):
        wait = self._wait
        method, keywords = answer
        naming = self._person.naming
        if self._simulation.has_cleanups:
            naming = "id"  # after a delete, a new lane of this id has the same names for its calls

        async def give(host):
            lane = await host.lanes.load(self._lane_id)
            name = {"id": wait.id, "call": wait.call, "nothing": None}[naming]
            answered = await getattr(lane, method)(call=name, by="operator", **keywords)
            if self._person.stays:
                asyncio.get_running_loop().create_task(_stay_with(lane))
            return answered

        while True:
            try:
                answered = await self._simulation.cluster.ask(give, "operator")
                break
            except (OlaneError, ConnectionError) as error:
                self._simulation.story.tell(None, method, wait.id, "raised", error)
                if may_pass(error) and getattr(error, "code", None) is not ErrorCode.NOT_FOUND:
                    await asyncio.sleep(0.5)
                elif naming == "nothing":
                    naming = "id"
                elif "Approve it as it is" in str(error):
                    method, keywords = self._answer("yes")
                else:
                    return
        self._simulation.story.tell(None, method, wait.id, "by", naming, "is acknowledged")
        if answered.id != wait.id:
            self._ledger.fail(f"An answer to {wait.id} landed on {answered.id}.")
        self._ledger.answered.add((self._owner_id, wait.id))
        if method == "deny" and self._entry:
            self._entry.approvals.pop(wait.id, None)
