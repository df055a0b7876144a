"""The check of each request that the model gets, against the ledger."""

import asyncio
import re

from olane.kit import from_json
from olane.records import Notice, Reply
from simulation.conversations import SUMMARY, Marks
from simulation.files import check_file, files_of_an_intent
from simulation.ledger import BLOCKED, CARD, TROUBLE
from simulation.scenario import ClientCall, Spawn

_SCOPE = re.compile(r"\b(north|south)(?=[\d.])")


def check_request(simulation, conversation, endpoint):
    """Returns the lane that asks."""
    ledger = simulation.ledger
    lane = ledger.by_id[conversation.system.rpartition("You are lane ")[2].split()[0]]
    ledger.lane_runs(lane, is_in_an_erased_scope=lane.scope in simulation.erased_scopes)
    if not asyncio.get_running_loop().was_cut_off:
        ledger.turn_is_taken(lane)
        if simulation.scheduler.chance(0.1):
            _check_runs_only_here(simulation, lane)
    if endpoint != lane.release.endpoint:
        ledger.fail(f"{lane.label} was sent to another endpoint than it started on.")
    _check_newest(ledger, lane, conversation.messages)
    speaks_for = lane.parent if lane.is_a_handoff else lane
    if not speaks_for.place.is_erased:
        _check_past(simulation, speaks_for, conversation.messages)
    return lane


def check_nothing_is_blocked(ledger, conversation):
    for text in _texts(conversation.messages):
        if BLOCKED in text:
            ledger.fail(f"A model was shown text that a guardrail refuses: {text[:300]}")


async def check_files(ledger, lane, conversation):
    for each in _parts(conversation.messages):
        for attachment in getattr(each, "files", ()):
            check_file(ledger, lane, await conversation.read_file(attachment))


def _parts(messages):
    for message in messages:
        yield from message if isinstance(message, tuple) else [message]


def _texts(messages):
    for each in _parts(messages):
        yield each.text
        if isinstance(each, Reply):
            yield from (f"{call.id} {call.arguments}" for call in each.calls)


def _check_runs_only_here(simulation, lane):
    for process in simulation.cluster.serving:
        if process is not asyncio.get_running_loop() and not process.was_cut_off:
            active = process.host.lanes.active_lanes
            if any((each.id, each.status) == (lane.id, "running") for each in active):
                simulation.ledger.fail(f"{lane.label} runs in {process} too.")


def _check_newest(ledger, lane, messages):
    for each in _parts(reversed(messages)):
        if isinstance(each, Reply):
            break
        if set(_SCOPE.findall(each.text)) - {lane.scope}:
            ledger.fail(f"{lane.label} was shown another scope's text: {each.text[:300]}")
        if not isinstance(each, Notice):
            _check_answer(ledger, lane, each)


def _check_answer(ledger, lane, answer):
    entry = lane.calls.get(answer.call.id)
    if entry is None:
        return
    if CARD in answer.text and lane.release.lacks != "middleware":
        ledger.fail(f"The result of {entry.purpose} got past its lane's middleware.")
    if answer.call.name.startswith("tool_") and re.match(r"o://\w+ has no tool", answer.text):
        ledger.fail(f"{entry.purpose} was offered a tool, and then told that there is none.")
    arguments = from_json(answer.call.arguments, 10)
    amount = arguments.get("params", arguments).get("amount")
    ledger.check_told(entry, amount, answer.text, is_error=answer.is_error)
    was_put_to_the_client = isinstance(entry.action, ClientCall) and "!" not in entry.purpose
    if was_put_to_the_client and answer.text not in entry.answers:
        ledger.fail(f"{entry.purpose} got a result that its client never gave: {answer.text}")
    if isinstance(entry.action, Spawn):
        for label in re.findall(r"done <(\S+?)>", answer.text):
            if not label.startswith(entry.purpose):
                ledger.fail(f"{entry.purpose} was given the result of {label}.")
        if TROUBLE in answer.text:
            ledger.fail(f"Trouble that passes ended a step of {entry.purpose}: {answer.text}")


def _check_past(simulation, lane, messages):
    ledger = simulation.ledger
    marks = Marks.of_a_request(messages)
    if not marks.lead_up_to(lane.place):
        ledger.fail(f"{lane.label} was shown another conversation than its own: {marks}")
    if not (lane.effects_to_know or lane.request.has_files):
        return
    text = "\n".join(_texts(messages))
    for purpose in lane.effects_to_know:
        if purpose not in text and SUMMARY not in text:
            ledger.fail(f"{lane.label} was not told that {purpose} had run, and would repeat it.")
    names = {file.name for each in _parts(messages) for file in getattr(each, "files", ())}
    for file in files_of_an_intent(simulation.scenario, lane):
        is_shown = file.text in text if file.name.endswith(".txt") else file.name in names
        if not is_shown:
            ledger.fail(f"{lane.label} was not shown its file {file.name}.")
