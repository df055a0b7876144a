"""A node's own model, beside a recorded change of a lane's."""

from rules_support import REFUND, Shop, Watched, delegating, refusal, running, say_yes

from olane import ModelError
from olane.testing import FunctionModel


def model_named(name):
    return Watched(name, job=[REFUND], elsewhere=[delegating("job", "o://billing")])


async def test_a_waiting_lane_does_not_move_to_its_nodes_new_model_unasked():
    shop = Shop()
    async with running(shop.node(model=model_named("retired"))) as host:
        await host.lanes.run("job", "o://shop", id="job")
    await say_yes("job")

    async with running(shop.node(model=model_named("new"))) as host:
        assert "needs the model 'retired'" in await refusal(host.lanes.resume("job"))
        assert shop.done == []
        lane = await host.lanes.resume("job", model="new")
    assert (lane.result, shop.done) == ("new", ["refund 5"])


async def test_a_follow_up_keeps_a_change_of_model_over_its_nodes():
    async with running(Shop().node(model=model_named("retired"))) as host:
        lane = await host.lanes.run("job", "o://shop", id="job")
        await lane.approve()
        lane = await host.lanes.resume("job", model=model_named("new"))
        later = await lane.follow_up("next")
    assert (lane.result, later.result) == ("new", "new")


async def test_a_specialist_keeps_its_own_model_when_its_parents_changes():
    def nodes():
        return Shop().node(), Shop().node("o://billing", model=model_named("specialist"))

    async with running(*nodes(), model=model_named("retired")) as host:
        await host.lanes.run("elsewhere", "o://shop", id="job", reach=["o://billing/intent"])
    await say_yes("job")

    async with running(*nodes()) as host:
        lane = await host.lanes.resume("job", model=model_named("new"))
    assert (lane.sequence[1].result, lane.result) == (["specialist"], "new")


async def test_a_specialist_whose_node_names_its_parents_old_model_keeps_it():
    private = model_named("private")
    nodes = Shop().node(), Shop().node("o://billing", model=private)
    async with running(*nodes, model=private) as host:
        lane = await host.lanes.run("elsewhere", "o://shop", reach=["o://billing/intent"])
        await lane.approve()
        lane = await host.lanes.resume(lane.id, model=model_named("public"))
    assert (lane.sequence[1].result, lane.result) == (["private"], "public")


async def test_a_lane_that_waits_for_its_model_goes_on_at_once_with_another():
    down = FunctionModel(lambda _: ModelError("Overloaded.", retry_after=3600), name="down")
    async with running(Shop().node(), model=down) as host:
        lane = await host.lanes.run("Hello.", "o://shop")
        assert [wait.kind for wait in lane.waiting_on] == ["model"]
        lane = await host.lanes.resume(lane.id, model=model_named("new"))
    assert lane.result == "new"
