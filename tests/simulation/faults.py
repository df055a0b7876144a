"""Faults that Olane once had, each as an edit of today's source that puts it back."""

from typing import NamedTuple


class Edit(NamedTuple):
    file: str  # within the package
    right: str
    wrong: str


FAULTS = {
    "a capability is replaced by another of its name": [
        Edit(
            "_engine/equipment.py",
            'if classes.get(name, "") in ("", class_name(each))]',
            "]",
        )
    ],
    "a model is only its name": [
        Edit(
            "_engine/equipment.py",
            " and (settings is None or settings == model_settings(model))",
            "",
        )
    ],
    "a restart skips the output's validators": [
        Edit(
            "_engine/equipment.py", "if found is None and state.definition.validators:", "if False:"
        )
    ],
    "an old release runs a tool that the new one gates": [
        Edit("_engine/calls.py", "flags.tighten(target, self._state.definition.flags)", "target")
    ],
    "a follow-up with reach=None reaches everything": [
        Edit(
            "_engine/inheritance.py",
            '    if "use_stream" in previous.objects:',
            '    named["reach"] = list(services.router.registry.nodes)\n'
            '    if "use_stream" in previous.objects:',
        )
    ],
    "previous= crosses scopes": [
        Edit(
            "_lanes/creating.py",
            'getattr(given, "id", given), scope)',
            'getattr(given, "id", given), ANY_SCOPE)',
        )
    ],
    "other lane nodes are in the default reach": [
        Edit(
            "_engine/reach.py",
            "if not (node.system_node or takes_intents(node))",
            "if not node.system_node",
        )
    ],
    "a lane goes on without its policy": [
        Edit("_engine/resuming.py", "    if missing:\n", "    if False:\n")
    ],
    "a tool runs with its approver's context variables": [
        Edit(
            "_lanes/supervisor.py",
            "lane.context or contextvars.Context()",
            "contextvars.copy_context()",
        )
    ],
    "a repeated answer reaches the next sub-lane's call": [
        Edit(
            "_journal/state.py",
            'return start.path or (f"{start.id}/" if start.parent else "")',
            'return ""',
        )
    ],
    "a repeated answer with no name reaches the next call": [
        Edit(
            "_lanes/answers.py",
            "if len(current) > 1 or (current and current[0].wait.id in shown):",
            "if current:",
        )
    ],
    "a policy does not see defaults": [
        Edit(
            "_engine/approvals.py",
            "proposal.call, proposal.values, runner.lane",
            "proposal.call, proposal.call.values, runner.lane",
        )
    ],
    "a call by sub-path gets another call's result": [
        Edit(
            "_engine/inner_calls.py",
            "return recorded if resolved == recorded else asked",
            "return recorded",
        )
    ],
    "a tool can swallow a wait": [
        Edit(
            "_engine/inner_calls.py",
            "if self._must_wait or self._difference:",
            "if self._difference:",
        )
    ],
    "a skipped step shifts the keys": [
        Edit(
            "_engine/inner_calls.py",
            "self._difference or recovery.difference(runner.state, asked, self._asked)",
            "None",
        )
    ],
    "a call that had started is reported as denied": [
        Edit("_engine/recovery.py", "if is_lost or was_refused:", "if is_lost:")
    ],
    "an id that is used again gets the old idempotency keys": [
        Edit("_journal/state.py", "{self.start.id}{self.start.nonce}", "{self.start.id}")
    ],
    "a cancel returns before another host has stopped": [
        Edit(
            "_lanes/cancelling.py",
            "_cancel(supervisor, lane, wait=True))",
            "_cancel(supervisor, lane, wait=False))",
        )
    ],
    "a model's outage fails lanes": [
        Edit("_engine/model_calls.py", "_GIVE_UP_SECONDS = 24 * 3600", "_GIVE_UP_SECONDS = 8")
    ],
    "a token in an error reaches the store": [
        Edit("_values/secrets.py", "    if deps is not None:\n", "    if False:\n")
    ],
    "a fork of a fork forgets the effects that it was given": [
        Edit("_engine/forking.py", " or self._inherited.get(key)", "")
    ],
    "a workflow reads the clock afresh on each run": [
        Edit(
            "_engine/lane_call.py",
            "        return datetime.fromtimestamp(milliseconds / 1000, UTC)",
            "        return datetime.fromtimestamp(world.now_ms() / 1000, UTC)",
        )
    ],
    "a turn does not wait behind one that was cancelled in the queue": [
        Edit("_lanes/threads.py", "if not earlier.state.was_withdrawn:", "if True:")
    ],
    "a cancel in time gets an intent past its guardrail": [
        Edit("plugins/capabilities/_past.py", "return bool(unheard - harmless)", "return False")
    ],
    "a fork is not told of its lane's later effects": [
        Edit(
            "plugins/capabilities/_prompt.py",
            "calls=effects[-_EFFECTS_LISTED:]",
            "calls=[]",
        )
    ],
    "prune erases a conversation that was continued meanwhile": [
        Edit("_journal/store.py", 'if earlier := by_ref.get(info.previous or ""):', "if False:")
    ],
    "a spare is sent the first model's native forms": [
        Edit("_values/fallback.py", "message.native and message.model in others", "False")
    ],
    "a try that broke off is free": [
        Edit("_engine/bill.py", "if usage != NO_USAGE else None", "if False else None")
    ],
    "a cost_budget stops nothing": [
        Edit("_engine/budgets.py", "if (DOLLARS.left(self._state) or 0) > 0:", "if True:")
    ],
}
