"""What each lane is to do. It follows from the seed and the lane's name, and from no journal."""

import random
import re

from olane.records import Reply
from olane.testing import FunctionModel

SIDE_EFFECTS = ("mail", "label", "refund")
_IN_A_SUB_LANE = (*SIDE_EFFECTS, "look", "charge", "confirm")
_TOOLS = (*_IN_A_SUB_LANE, "mail", "checkout", "delegate")


def intent_of(lane):
    return f"Do <<{lane}>>."


class Plans:
    def __init__(self, seed):
        self._seed = seed

    def _chance(self, *words):
        return random.Random(f"{self._seed} {words}")

    def conversation(self, job):
        """The names of a job's lane and of its follow-ups."""
        return [f"{job}/{turn}" for turn in range(self._chance(job).choice([1, 1, 2, 3]))]

    def turns(self, lane):
        """The model's calls, turn by turn, as tools and the names that they are given."""
        chance = self._chance(lane)
        tools = _IN_A_SUB_LANE if lane.count("delegate") > 1 else _TOOLS
        turns = []
        for turn in range(chance.randint(1, 3)):
            chosen = chance.choices(tools, k=chance.choice([1, 1, 2, 3]))
            turns.append([(tool, f"{lane}/{turn}.{n}{tool}") for n, tool in enumerate(chosen)])
        return turns

    def inner_calls(self, name):
        """Those of a call of `checkout`."""
        tools = self._chance(name).sample(["mail", "charge", "label", "refund"], 3)
        return [(tool, f"{name}/{tool}") for tool in tools]

    def is_approved(self, name):
        return self._chance("approval", name).random() < 0.8

    def effects(self, lane):
        """The calls that must reach the world for a lane and its sub-lanes."""
        calls = [call for turn in self.turns(lane) for call in turn]
        for tool, name in calls:
            if tool == "delegate":
                yield from self.effects(name)
            elif tool == "checkout":
                calls += self.inner_calls(name)
            elif tool in ("mail", "label", "charge") or (
                tool == "refund" and self.is_approved(name)
            ):
                yield tool, name

    def model(self, think):
        """It plays the turns, and then answers with all that its tools told it."""

        async def next_turn(conversation):
            await think()
            turns = []
            told = []
            played = 0
            for message in conversation.messages:
                if isinstance(message, Reply):
                    played += 1
                elif isinstance(message, tuple):
                    told += [answer.text for answer in message]
                elif named := re.search("<<(.*)>>", message.text):
                    turns = self.turns(named[1])
                    played = 0
                    told = []
            if played == len(turns):
                return " ".join(told)
            return [(tool, {"name": name}) for tool, name in turns[played]]

        return FunctionModel(next_turn)
