"""`crash_test` passes honest tools, and names the tool and the point of each kind of lie."""

import asyncio
import itertools
import subprocess
import sys
import threading
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from helpers import by_intent
from olane import Call, LaneNode, Node, OlaneError, UnknownOutcomeError, tool
from olane.plugins.policy import PatternPolicy
from olane.plugins.prompts import JinjaPromptLoader
from olane.testing import CrashTestError, ScriptedModel, crash_test
from test_docs import blocks

SHOP = "o://shop"
# Most of a run's time would go to loading the other plugins, and compiling the prompts.
LEAN_HOST = {
    "only": ["capability.evaluate", "capability.execute", "capability.time"],
    "prompt_loader": JinjaPromptLoader(),
}


class Bank:
    """The world outside, which outlasts a host."""

    def __init__(self):
        self.payments = []
        self.keys = set()
        self.log = []

    def pay(self, key=None):
        if key is None or key not in self.keys:
            self.keys.add(key)
            self.payments.append(100)


def paid_once(bank, lane):
    assert bank.payments == [100]
    assert lane.result == "Done."


def calling(*names):
    return ScriptedModel([[(name, {}) for name in names], "Done."])


async def crash(make_tools, *names, check=paid_once, **options):
    """`make_tools` makes the tools from the bank, and the model calls those in `names`."""
    options.setdefault("model", calling(*names))
    return await crash_test(
        "Do main",
        setup=Bank,
        nodes=lambda bank: LaneNode(SHOP, tools=make_tools(bank)),
        check=check,
        host_options=lambda _: LEAN_HOST,
        **options,
    )


async def caught(*arguments, **options):
    with pytest.raises(CrashTestError) as raised:
        await crash(*arguments, **options)
    return raised.value


def paying(*, is_async=False, uses_key=False, **flags):
    def make_tools(bank):
        def pay(call: Call) -> str:
            bank.pay(call.idempotency_key if uses_key else None)
            return "paid"

        async def pay_async(call: Call) -> str:
            await asyncio.sleep(0)
            return pay(call)

        return [tool(pay_async if is_async else pay, name="pay", **flags)]

    return make_tools


def inside_checkout(make_inner, **flags):
    async def checkout(call: Call) -> str:
        return await call.use(SHOP, "pay")

    return lambda bank: [tool(checkout, **flags), *make_inner(bank)]


# Honest tools


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "flags", [{}, {"requires_approval": True}, {"idempotent": True, "uses_key": True}], ids=str
)
async def test_an_honest_tool_passes_and_is_checked_after_each_crash(is_async, flags):
    banks = []

    def check(bank, lane):
        banks.append(bank)
        paid_once(bank, lane)

    report = await crash(paying(is_async=is_async, **flags), "pay", check=check)
    assert {
        "just before pay() (call 1.1)",
        "just after pay() (call 1.1)",
        "before write 1 to the store",
        "after write 3 to the store",
    } <= set(report.checked)
    assert len(set(banks)) == len(banks) > len(report.checked)
    is_cut_off = is_async and "idempotent" not in flags
    assert ("at await 1 in pay() (call 1.1)" in report.unresolved) == is_cut_off
    assert bool(report.unresolved) == is_cut_off


@pytest.mark.outside
async def test_inner_calls_sub_lanes_questions_approvals_and_timers_pass_together():
    def make_tools(bank):
        @tool(idempotent=True)
        async def delegate(call: Call) -> str:
            assert await call.ask("Sure?") == "Yes."
            return (await call.spawn("Do part")).result

        @tool(read_only=True)
        async def checkout(call: Call) -> str:
            await call.wait_until(datetime.now(UTC) + timedelta(days=30))
            return await call.use(SHOP, "pay")

        return [delegate, checkout, *paying(requires_approval=True)(bank)]

    async def answer(bank, lane, wait):
        if wait.kind == "answer":
            await lane.answer("Yes.", wait.call)

    model = by_intent(main=[[("delegate", {})]], part=[[("checkout", {})]])
    report = await crash(make_tools, model=model, answer=answer)
    assert "just after pay() (call 1.1.2/1.1.2)" in report.checked
    assert any(point.endswith("losing what was not synced") for point in report.checked)
    assert not report.unresolved


@pytest.mark.outside
async def test_a_model_s_wait_takes_no_time():
    model = ScriptedModel([[("wait", {"seconds": 86400})], [("pay", {})], "Done."])
    assert (await crash(paying(), model=model, offer=["wait"])).checked


async def test_the_new_host_is_told_what_an_interrupted_side_effect_really_did():
    def make_tools(bank):
        def refuse() -> None:
            raise OlaneError("The card is blocked.")

        return [refuse, *paying()(bank)]

    def check(bank, lane):
        results = [call.result for call in lane.state.calls.values()]
        assert [results[0].error, results[1].value] == ["The card is blocked.", '"paid"']
        paid_once(bank, lane)

    model = ScriptedModel([[("refuse", {})], [("pay", {})], "Done."])
    await crash(make_tools, model=model, check=check)


async def test_answer_can_deny_and_can_resolve_a_call_that_was_cut_off():
    async def deny(bank, lane, wait):
        await lane.deny(wait.call)

    async def look_at_the_bank(bank, lane, wait):
        await lane.resolve(wait.call, **{"result": "paid"} if bank.payments else {"retry": True})

    gated = paying(requires_approval=True)
    await crash(gated, "pay", answer=deny, check=lambda bank, _: not bank.payments)
    report = await crash(paying(is_async=True), "pay", answer=look_at_the_bank)
    assert "at await 1 in pay() (call 1.1)" in report.checked
    assert not report.unresolved


async def test_each_host_gets_its_options_and_all_the_nodes():
    async def open_bank():
        return Bank()

    def pay(call: Call) -> None:
        call.deps.pay()

    async def check(bank, lane):
        paid_once(bank, lane)
        assert (lane.scope, len(lane.state.signals) > 0) == ("north", True)

    await crash_test(
        "Pay.",
        setup=open_bank,
        nodes=lambda _: [LaneNode(SHOP), Node("o://bank", tools=[pay])],
        host_options=lambda bank: {
            **LEAN_HOST,
            "deps": lambda _: bank,
            "plugins": [PatternPolicy(ask=["o://bank"])],
        },
        check=check,
        model=calling("pay"),
        scope="north",
    )


@pytest.mark.outside
@pytest.mark.parametrize("sends_its_key", [True, False])
async def test_a_tool_that_calls_a_real_server_is_judged_by_what_the_server_did(sends_its_key):
    httpx = pytest.importorskip("httpx2")
    banks = []

    async def serve(reader, writer):
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            _, path, _ = (await reader.readuntil(b"\r\n\r\n")).decode().split(" ", 2)
            _, number, key = path.split("/")
            banks[int(number)].pay(key or None)
            writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")

    def make_tools(bank):
        banks.append(bank)

        @tool(idempotent=True)
        async def pay(call: Call) -> None:
            key = call.idempotency_key if sends_its_key else ""
            async with httpx.AsyncClient(trust_env=False) as client:
                await client.post(f"http://127.0.0.1:{port}/{banks.index(bank)}/{key}")

        return [pay]

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        if sends_its_key:
            assert "after await 3 in pay() (call 1.1)" in (await crash(make_tools, "pay")).checked
        else:
            assert (await caught(make_tools, "pay")).tool == "pay"


# Lies


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("flag", ["read_only", "idempotent"])
async def test_an_untrue_flag_is_named_with_its_tool_and_point(flag, is_async):
    error = await caught(paying(is_async=is_async, **{flag: True}), "pay")
    assert (error.tool, error.point) == ("pay", "just after pay() (call 1.1)")
    assert f"pay() is marked {flag}, but" in str(error)
    assert "[100, 100] == [100]" in str(error.__cause__)


async def test_a_tool_that_is_idempotent_only_when_it_is_not_interrupted_is_caught():
    def make_tools(bank):
        @tool(idempotent=True)
        async def pay(call: Call) -> None:
            if call.idempotency_key not in bank.keys:
                bank.pay()
                await asyncio.sleep(0)
                bank.keys.add(call.idempotency_key)

        return [pay]

    error = await caught(make_tools, "pay")
    assert (error.tool, error.point) == ("pay", "at await 1 in pay() (call 1.1)")


async def in_a_task_group(work):
    async with asyncio.TaskGroup() as group:
        group.create_task(work)


@pytest.mark.parametrize(
    "in_a_task",
    [
        asyncio.gather,
        in_a_task_group,
        lambda work: asyncio.wait_for(work, 5),
        lambda work: asyncio.gather(in_a_task_group(work)),
    ],
)
async def test_a_lie_inside_a_task_of_the_tool_is_caught(in_a_task):
    def make_tools(bank):
        async def charge(key):
            if key not in bank.keys:
                bank.pay()
                await asyncio.sleep(0)
                bank.keys.add(key)

        @tool(idempotent=True)
        async def pay(call: Call) -> None:
            await in_a_task(charge(call.idempotency_key))

        return [pay]

    error = await caught(make_tools, "pay")
    assert (error.tool, "await" in error.point) == ("pay", True)


async def test_a_tool_that_keeps_its_keys_in_the_host_s_memory_is_caught():
    def make_tools(bank):
        seen = set()

        @tool(idempotent=True)
        def pay(call: Call) -> None:
            if call.idempotency_key not in seen:
                seen.add(call.idempotency_key)
                bank.pay()

        return [pay]

    assert (await caught(make_tools, "pay")).tool == "pay"


async def test_an_idempotent_tool_whose_repeat_raises_is_caught():
    def make_tools(bank):
        @tool(idempotent=True)
        def pay(call: Call) -> None:
            if call.idempotency_key in bank.keys:
                raise KeyError("duplicate key")
            bank.pay(call.idempotency_key)

        return [pay]

    error = await caught(make_tools, "pay")
    assert (error.tool, error.point) == ("pay", "just after pay() (call 1.1)")
    assert "its repeat raised" in str(error)


async def test_an_inner_liar_is_named_and_not_the_honest_tool_around_it():
    error = await caught(inside_checkout(paying(idempotent=True), idempotent=True), "checkout")
    assert (error.tool, error.point) == ("pay", "just after pay() (call 1.1.1)")


@pytest.mark.parametrize("lies_first", [False, True])
async def test_an_outer_liar_is_named_and_not_the_honest_tool_inside_it(lies_first):
    def make_tools(bank):
        @tool(idempotent=True)
        async def checkout(call: Call) -> None:
            bank.log += ["mail"] * lies_first
            await call.use(SHOP, "pay")
            bank.log += ["mail"] * (not lies_first)

        return [checkout, *paying(idempotent=True, uses_key=True)(bank)]

    def check(bank, lane):
        assert (bank.log, bank.payments) == (["mail"], [100])

    error = await caught(make_tools, "checkout", check=check)
    where = "at await 1 in" if lies_first else "just after"
    assert (error.tool, error.point) == ("checkout", f"{where} checkout() (call 1.1)")


async def test_a_liar_in_a_sub_lane_is_named():
    async def delegate(call: Call) -> str:
        return (await call.spawn("Do part")).result

    error = await caught(
        lambda bank: [tool(delegate, idempotent=True), *paying(read_only=True)(bank)],
        model=by_intent(main=[[("delegate", {})]], part=[[("pay", {})]]),
    )
    assert (error.tool, error.point) == ("pay", "just after pay() (call 1.1.1/1.1)")


@pytest.mark.parametrize("order", [("look", "pay"), ("pay", "look")])
async def test_of_two_threads_side_by_side_the_liar_is_named(order):
    def make_tools(bank):
        has_looked = threading.Event()

        @tool(read_only=True)
        def look() -> None:
            has_looked.set()

        @tool(read_only=True)
        def pay() -> None:
            has_looked.wait(0.02)
            bank.pay()

        return [look, pay]

    assert (await caught(make_tools, *order)).tool == "pay"


async def test_a_lie_that_a_wait_shows_is_named_with_no_crash():
    def make_tools(bank):
        @tool(read_only=True)
        async def pay(call: Call) -> None:
            bank.pay()
            await call.wait_until(datetime(2999, 1, 1, tzinfo=UTC))

        return [pay]

    error = await caught(make_tools, "pay")
    assert (error.tool, error.point) == ("pay", None)


def straying(**flags):
    """`checkout` passes a new value to its inner call each time that it runs."""
    receipts = itertools.count()

    def make_tools(bank):
        def pay(receipt: int) -> None:
            bank.pay()

        async def checkout(call: Call) -> None:
            await call.use(SHOP, "pay", {"receipt": next(receipts)})

        async def delegate(call: Call) -> None:
            await call.spawn("Do part")

        return [pay, tool(checkout, **flags), tool(delegate, idempotent=True)]

    return make_tools


@pytest.mark.parametrize(("first", "path"), [("checkout", ""), ("delegate", "1.1.1/")])
async def test_code_that_strays_from_its_record_is_named(first, path):
    model = by_intent(main=[[(first, {})]], part=[[("checkout", {})]])
    error = await caught(straying(idempotent=True), model=model)
    assert (error.tool, error.point) == ("checkout", f"just before pay() (call {path}1.1.1)")
    assert "now has other arguments" in str(error)


async def test_code_that_strays_when_a_person_retries_it_is_named():
    async def retry_once(bank, lane, wait):
        await lane.resolve(wait.call, retry=True)

    error = await caught(straying(), "checkout", answer=retry_once)
    assert (error.tool, error.point) == ("checkout", "just before pay() (call 1.1.1)")


async def test_state_that_died_with_the_host_is_not_blamed_on_a_flag():
    def make_tools(bank):
        cart = []

        def add() -> None:
            cart.append("teapot")

        @tool(idempotent=True)
        def pay(call: Call) -> None:
            if cart:
                bank.pay(call.idempotency_key)

        return [add, pay]

    error = await caught(make_tools, "add", "pay")
    assert (error.tool, error.point) == (None, "just after add() (call 1.1)")
    assert "state that only the dead host had" in str(error)


# A dead host


async def test_a_dead_host_runs_no_finally_and_no_other_task_before_the_check():
    def make_tools(bank):
        host = len(bank.log)
        bank.log.append(("start", host))

        async def step(name):
            for _ in range(2):
                bank.log.append((name, host))
                await asyncio.sleep(0)

        @tool(idempotent=True)
        async def work() -> None:
            try:
                await asyncio.gather(step("one"), step("other"))
            finally:
                bank.log.append(("finally", host))

        return [work]

    def check(bank, lane):
        hosts = [host for _, host in bank.log]
        assert hosts == sorted(hosts)
        seen.append(list(bank.log))

    seen = []
    await crash(make_tools, "work", check=check)
    assert any(("start", 1) in log and ("finally", 0) not in log for log in seen)


async def test_a_dead_host_s_finally_never_makes_a_call(caplog):
    def make_tools(bank):
        @tool(idempotent=True)
        async def checkout(call: Call) -> None:
            try:
                await asyncio.sleep(0)
            finally:
                await call.use(SHOP, "pay")

        banks.add(bank)
        return [checkout, *paying()(bank)]

    banks = set()
    tasks = asyncio.all_tasks()
    await asyncio.gather(crash(make_tools, "checkout"), crash(paying(), "pay"))
    assert {len(bank.payments) for bank in banks} == {1}  # even after the hosts are cleaned up
    assert asyncio.all_tasks() == tasks
    assert asyncio.get_running_loop().get_task_factory() is None
    assert not caplog.records


# Mistakes in the test itself


async def ask(call: Call) -> str:
    return await call.ask("Which order?")


async def hang() -> None:
    await asyncio.Future()


def lose_contact() -> None:
    raise UnknownOutcomeError("The line dropped.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": calling("ask")}, r"asks 'Which order\?'. Answer it in `answer=`"),
        ({"model": calling("lose_contact")}, "Resolve it in `answer=`"),
        ({"model": calling("hang"), "timeout": 0.1}, "did not end within timeout=0.1"),
        ({"model": ScriptedModel([])}, "The lane failed: The script has 0 turns"),
        ({"model": calling("pay"), "check": lambda *_: False}, "The check returned False"),
        ({"model": calling("pay"), "check": lambda *_: pytest.fail("No.")}, "Failed: No."),
    ],
)
async def test_a_run_that_goes_wrong_with_no_crash_says_why(options, message):
    tools = [tool(ask, read_only=True), tool(hang, read_only=True), lose_contact]
    with pytest.raises(CrashTestError, match=f"(?s)even with no crash.*{message}"):
        await crash(lambda bank: [*tools, *paying()(bank)], **options)


def use_deps(call: Call) -> None:
    call.deps.pay()


@pytest.mark.parametrize("verdict", [True, False])
@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ([("pay", {}), ("pya", {})], r"pya\(\) failed: "),
        ([("pay", {"cents": 1})], r"pay\(\) failed: .*'cents' is not expected"),
        ([("ask", {})], r"ask\(\) failed: .*Mark that tool read_only or idempotent"),
        ([("use_deps", {})], r"use_deps\(\) failed: .*call.deps is None.*host_options="),
    ],
)
async def test_a_tool_that_did_not_run_fails_the_test_with_its_error(calls, message, verdict):
    with pytest.raises(CrashTestError, match=f"(?s)even with no crash.*{message}"):
        await crash(
            lambda bank: [ask, tool(use_deps, idempotent=True), *paying()(bank)],
            model=ScriptedModel([calls, "Done."]),
            check=lambda *_: verdict,
        )


async def test_a_model_that_calls_no_tool_tests_nothing():
    error = await caught(paying(), model=ScriptedModel(["Done."]), check=lambda *_: True)
    assert "called no tool" in str(error)


async def test_a_call_that_the_model_corrects_or_a_policy_denies_is_an_outcome():
    async def with_a_policy(_):
        return {**LEAN_HOST, "plugins": [PatternPolicy(deny=[f"{SHOP}/hang"])]}

    report = await crash_test(
        "Pay.",
        setup=Bank,
        nodes=lambda bank: LaneNode(SHOP, tools=[hang, *paying()(bank)]),
        check=paid_once,
        host_options=with_a_policy,
        model=ScriptedModel([[("hang", {}), ("pay", {"cents": 1})], [("pay", {})], "Done."]),
    )
    assert report.checked


async def test_a_lock_that_the_dead_host_holds_is_named_as_the_likely_cause():
    def make_tools(bank):
        lock = vars(bank).setdefault("lock", asyncio.Lock())

        @tool(idempotent=True)
        async def pay(call: Call) -> None:
            async with lock:
                await asyncio.sleep(0)
                bank.pay(call.idempotency_key)

        return [pay]

    error = await caught(make_tools, "pay", timeout=1.5)
    assert "pay() is still running. Does it wait for a lock" in str(error)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"setup": Bank()}, "setup must be a function such as `lambda: "),
        ({"nodes": LaneNode(SHOP)}, "nodes must be a function such as `lambda state: "),
        ({"nodes": lambda: LaneNode(SHOP)}, "nodes must be a function"),
        ({"check": lambda _: True}, "check must be a function such as `lambda state, lane: "),
        ({"answer": "Yes."}, "answer must be a function"),
        ({"timeout": "3"}, "timeout must be a number"),
        ({"host_options": {"deps": print}}, "host_options must be a function"),
        ({"host_options": lambda _: None}, "host_options must return a dict"),
        ({"host_options": lambda bank: {"deps": bank}}, "deps of host_options must be a function"),
        ({"host_options": lambda _: {"scope": 1}}, "host_options returned 'scope'"),
        ({"host_options": lambda _: {"store": "memory:"}}, "sets each host's store itself"),
        ({"store": "memory:"}, "sets each host's store itself"),
        ({"deps": print}, "deps is an argument of the host. Give it as host_options="),
    ],
)
async def test_an_argument_of_the_wrong_kind_is_named_with_the_way_out(wrong, message):
    right = {"setup": Bank, "nodes": lambda _: LaneNode(SHOP), "check": paid_once}
    with pytest.raises(TypeError, match=message):
        await crash_test("Pay.", **right | wrong)


async def test_nodes_that_are_not_new_or_take_no_intent_are_refused():
    node = LaneNode(SHOP, tools=paying()(Bank()))
    for nodes, message in [(node, "anew each time"), (Node(SHOP), "must return a LaneNode")]:
        with pytest.raises(TypeError, match=message):
            await crash_test(
                "Go.",
                setup=Bank,
                nodes=lambda _, nodes=nodes: nodes,
                check=lambda *_: None,
                model=calling("pay"),
            )


async def test_state_that_is_shared_between_runs_is_not_blamed_on_a_crash():
    bank = Bank()
    error = await caught(
        lambda _: paying(idempotent=True, uses_key=True)(bank),
        "pay",
        check=lambda _, lane: paid_once(bank, lane),
    )
    assert "`setup` must make all the state anew" in str(error)


def test_it_needs_none_of_the_test_extra():
    extra = "{'pytest', 'hypothesis', 'pydantic'}"
    code = (
        f"import sys; from olane.testing import crash_test; assert not {extra} & {{*sys.modules}}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_manual_s_example_passes_as_a_test_of_its_own():
    first = next(blocks(Path(__file__).parents[1] / "docs" / "testing.md"))
    example = {}
    exec(first, example)
    example["test_a_refund_is_paid_once"]()


@pytest.mark.outside
async def test_the_refund_service_s_tools_pass(tmp_path, monkeypatch):
    pytest.importorskip("fastapi")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "docs" / "examples")
    from refund_service import Shop

    refunds = tmp_path / "refunds.jsonl"
    monkeypatch.setenv("REFUNDS_FILE", str(refunds))
    order = {"order_id": "A17"}
    report = await crash_test(
        "Refund order A17.",
        setup=lambda: refunds.write_text(""),
        nodes=lambda _: Shop(SHOP),
        check=lambda _, lane: len(refunds.read_text().splitlines()) == 1 and not lane.error,
        model=ScriptedModel([[("order", order)], [("refund", order | {"cents": 2400})], "Done."]),
        scope="north",
    )
    assert "just after refund() (call 2.1)" in report.checked
    assert not report.unresolved
