"""A model that plays each lane's job, and checks all that it is told against the ledger.

Like a real one, it knows how far it has come only from the conversation.
"""

import asyncio
import re

from msgspec.structs import replace

from olane import Delta, Model, ModelError
from olane.kit import CAPABILITIES, to_json
from olane.records import Reply, ToolCall, Usage
from simulation.conversations import SUMMARY
from simulation.ledger import BLOCKED, BROKEN_OFF, TROUBLE
from simulation.money import PRICES, charge
from simulation.prompts import check_files, check_nothing_is_blocked, check_request
from simulation.scenario import Capability, ClientCall, Flow, Sleep, Spawn, Use
from simulation.steps import request_for

_PROGRESS = re.compile(r"(turn|flaw) <([^<>\s]+)> (\d+);")
_USAGE = Usage(100, 10)
_UNUSABLE = ("cut", "invalid")  # no call of such a reply may run


class SimulatedModel(Model):
    def __init__(self, name, endpoint, context_tokens):
        self.name = name
        self.price = PRICES[name]
        self._endpoint = endpoint
        self.context_tokens = context_tokens

    def identity(self):
        return {"endpoint": self._endpoint}

    def check_file(self, file):
        pass

    async def reply(self, conversation, emit):
        process = asyncio.get_running_loop()
        simulation = process.simulation
        simulation.on_event(process, "asks the model")
        if simulation.scenario.has_guardrails:
            check_nothing_is_blocked(simulation.ledger, conversation)
        natives = {each.native for each in conversation.messages if isinstance(each, Reply)}
        if natives - {None, to_json(self.name)}:
            simulation.ledger.fail(f"{self.name} was sent another model's native form.")
        lane = None
        if not conversation.aside:
            lane = check_request(simulation, conversation, self._endpoint)
            await check_files(simulation.ledger, lane, conversation)
        await asyncio.sleep(simulation.scheduler.uniform(0, 0.04))
        if simulation.is_down("model") or (
            self.name != "spare" and simulation.is_down("first model")
        ):
            raise ModelError(f"Overloaded ({TROUBLE}).", retry_after=0)
        simulation.ledger.charged[self.name] += charge(self.name, _USAGE)
        emit(Delta(usage=_USAGE))
        if simulation.is_down("stream"):
            emit(Delta(BROKEN_OFF))
            raise ConnectionResetError(TROUBLE)
        if lane is None:
            return _summary(conversation)
        reply = NextTurn(simulation, lane, conversation).reply()
        simulation.story.tell(process, "model replies", reply.text, reply.stop, reply.calls)
        emit(Delta(reply.text))
        return replace(reply, native=to_json(self.name))


def _summary(conversation):
    """How far each lane had come, since a result can quote another's words."""
    last = {found[2]: found[0] for found in _PROGRESS.finditer(conversation.messages[0].text)}
    return Reply(" ".join([SUMMARY, *last.values()]), usage=_USAGE)


def _garbled_calls(number):
    """With the turn's number, since one failing call that is repeated ends a lane."""
    return [
        ToolCall("garbled", f"invented_{number}", "{}"),
        ToolCall("garbled", "tool_0", "{\ud800" + str(number)),
        ToolCall("garbled", "read_result", to_json({"call": f"{number}.1"})),
    ]


class NextTurn:
    def __init__(self, simulation, lane, conversation):
        self._simulation = simulation
        self._lane = lane
        self._messages = conversation.messages
        self._names = {(spec.address, spec.method): spec.name for spec in conversation.tools}
        self._own_tools = {spec.name for spec in conversation.tools if not spec.address}

    def _progress(self):
        """The number of the next turn, and whether its flaw has been played."""
        for message in reversed(self._messages):
            found = [] if isinstance(message, tuple) else _PROGRESS.findall(message.text)
            for word, label, number in reversed(found):
                if label == self._lane.plays:
                    return (int(number), True) if word == "flaw" else (int(number) + 1, False)
        return 0, False

    def _reply(self, word, number, calls=(), stop="end"):
        # Twice, since a summary is made from parts, and a cut may go through one.
        text = f"{word} <{self._lane.plays}> {number}; " * 2
        return Reply(text, tuple(calls), stop, _USAGE)

    def reply(self):
        number, has_had_its_flaw = self._progress()
        turns = self._lane.job.turns
        if number == len(turns) and self._may_hand_off():
            call = self._call("handoff", CAPABILITIES, "handoff", {"to": "o://expert"})
            return self._reply("turn", number, [call])
        if number >= len(turns):
            return self._answer(number, is_second_try=has_had_its_flaw)
        turn = turns[number]
        flaw = None if has_had_its_flaw else turn.flaw
        if flaw == "refused":
            return self._reply("flaw", number, stop="refused")
        if flaw == "overflow" and isinstance(self._messages[-1], tuple):
            return self._reply("flaw", number, stop="overflow")
        if flaw == "paused":
            return self._reply("flaw", number, stop="paused")
        if flaw == "garbled":
            return self._reply("flaw", number, _garbled_calls(number))
        mark = "!" if flaw in _UNUSABLE else ""
        calls = [
            call
            for index, action in enumerate(turn.calls)
            for call in self._calls(f"{self._lane.label}/{number}.{index}{mark}", action)
        ]
        if flaw in _UNUSABLE:
            return self._reply("flaw", number, calls, flaw)
        return self._reply("turn", number, calls)

    def _may_hand_off(self):
        return self._lane.job.hands_off is not None and (CAPABILITIES, "handoff") in self._names

    def _answer(self, number, *, is_second_try):
        text = f"done <{self._lane.answer}>"
        is_rude = self._lane.job.is_rude
        if is_rude == "always" or (is_rude and self._simulation.scheduler.chance(0.5)):
            return Reply(BLOCKED, usage=_USAGE)
        # A specialist gets the schema of the output, and not the check in its code.
        is_second_try |= self._lane.is_a_handoff
        if "final_answer" not in self._own_tools:
            return Reply(text, usage=_USAGE)
        answer = {"text": text if is_second_try else "DROP TABLE"}
        return self._reply("flaw", number, [ToolCall("answer", "final_answer", to_json(answer))])

    def _calls(self, purpose, action):
        if action == ClientCall() and (CAPABILITIES, "locate") not in self._names:
            action = Capability(name="search")
        entry = self._simulation.ledger.plan_call(purpose, self._lane, action)
        match action:
            case Use() | Flow():
                amount = self._simulation.scheduler.random.randrange(1, 1000)
                return [self._call(purpose, *request_for(self._simulation.scenario, entry, amount))]
            case Sleep():
                return [self._call(purpose, CAPABILITIES, "wait", {"seconds": action.seconds})]
            case Spawn():
                return [self._spawn(entry)]
            case Capability(name="configure"):
                supply = {"address": "o://reports", "values": {"region": self._lane.scope}}
                return [
                    self._call(purpose, CAPABILITIES, "configure", supply),
                    self._call(purpose, "o://reports", "report", {}),
                ]
            case ClientCall():
                return [self._call(purpose, CAPABILITIES, "locate", {"purpose": purpose})]
            case Capability(name="search"):
                return [self._call(purpose, CAPABILITIES, "search", {"query": "something"})]
        return [self._call(purpose, CAPABILITIES, "audit", {"purpose": purpose})]

    def _spawn(self, entry):
        action = entry.action
        steps = []
        for index in range(len(action.jobs)):
            child = self._simulation.plan_sub_lane(entry, index)
            step = {"id": f"s{index}", "intent": f"Do job <{child.plays}>"}
            if action.node == "expert":
                step["node"] = "o://expert"
            if action.chained and index:
                step["needs"] = [f"s{index - 1}"]
            steps.append(step)
        if len(steps) == 1 and "node" in steps[0] and ("o://expert", "intent") in self._names:
            return self._call(entry.purpose, "o://expert", "intent", {"intent": steps[0]["intent"]})
        return self._call(entry.purpose, CAPABILITIES, "multiple_step", {"steps": steps})

    def _call(self, purpose, address, method, values):
        """It tries a tool that it was not offered too."""
        if (address, method) not in self._names and "use" in self._own_tools:
            use = {"address": address, "method": method, "params": values}
            return ToolCall(purpose, "use", to_json(use))
        return ToolCall(purpose, self._names.get((address, method), method), to_json(values))
