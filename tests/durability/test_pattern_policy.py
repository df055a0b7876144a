import pytest

from olane import Host, OlaneError, ProposedCall, tool
from olane.plugins.policy import PatternPolicy

RULES = 'allow = ["o://shop/refund"]\nask = "*/mail"\ndeny = ["*/delete_*"]\n'


async def decide(policy, path):
    address, _, method = path.rpartition("/")
    return await policy.check(ProposedCall(None, address, method, {}, False, False))


@pytest.mark.parametrize("decision", ["allow", "ask", "deny"])
@pytest.mark.parametrize(
    ("pattern", "hit", "miss"),
    [
        ("o://shop/refund", "o://shop/refund", "o://shop/refund_all"),
        ("o://shop", "o://shop/refund", "o://shopping/refund"),
        ("o://shop/", "o://shop/refund", "o://other/shop"),
        ("o://shop/eu", "o://shop/eu/refund", "o://shop/us/refund"),
        ("o://shop/*", "o://shop/refund", "o://other/refund"),
        ("o://shop*", "o://shopping/refund", "o://other/shop"),
        ("*/read*", "o://a/b/read_file", "o://readers/delete"),
        (" O://Leader/Shop/REFUND ", "o://shop/Refund", "o://other/refund"),
        ("*", "o://shop/refund", None),
    ],
)
async def test_a_pattern_matches_what_it_names(decision, pattern, hit, miss):
    policy = PatternPolicy(**{decision: [pattern]})
    assert await decide(policy, hit) == decision
    assert not (miss and await decide(policy, miss))


async def test_a_pattern_with_two_readings_allows_the_narrow_one_and_denies_both():
    path, pattern = "o://shop/getters/delete", "o://shop/get*"
    assert await decide(PatternPolicy(allow=pattern), path) is None
    assert await decide(PatternPolicy(deny=pattern), path) == "deny"


async def test_deny_beats_ask_and_ask_beats_allow():
    policy = PatternPolicy(allow="*", ask="o://shop", deny="*/refund")
    paths = ("o://shop/refund", "o://shop/order", "o://other/order")
    assert [await decide(policy, path) for path in paths] == ["deny", "ask", "allow"]


@pytest.mark.parametrize("pattern", ["refund", "*refund*", "shop/refund", "", "o://a b", "o://", 3])
def test_a_pattern_that_is_unclear_is_refused(pattern):
    with pytest.raises(OlaneError, match="is not a pattern"):
        PatternPolicy(deny=[pattern])


@pytest.mark.parametrize(
    ("name", "text"),
    [("policy.toml", RULES), ("Policy.TOML", "\ufeff" + RULES.upper().replace("\n", "\r\n"))],
)
async def test_the_file_in_olane_home_rules_every_lane(site, olane_home, name, text):
    olane_home.mkdir()
    (olane_home / name).write_bytes(text.encode())
    ran, names = [], ("refund", "delete_all", "mail")
    tools = [
        tool(lambda name=name: ran.append(name), name=name, requires_approval=name == "refund")
        for name in names
    ]
    turns = [[(name, {}) for name in names], "Done."]
    async with site.host(turns, tools) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        assert (ran, [wait.method for wait in lane.waiting_on]) == (["refund"], ["mail"])
        assert "'policy.toml' denies" in lane.state.calls["1.2"].result.error
    (olane_home / name).unlink()
    async with site.host(turns, tools) as host:
        with pytest.raises(OlaneError, match=r"'policy\.toml' is missing"):
            await host.lanes.resume(lane.id)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'denny = ["*"]', "Did you mean deny"),
        (b"deny = [*]", "line 1"),
        (b'[deny]\nshop = "*"', "not a pattern"),
        (RULES.encode("utf-16"), "not UTF-8"),
    ],
)
async def test_a_host_does_not_start_with_a_faulty_file(olane_home, content, cause):
    olane_home.mkdir()
    (olane_home / "policy.toml").write_bytes(content)
    with pytest.raises(OlaneError, match=rf"policy\.toml.*{cause}"):
        async with Host(store="memory:"):
            pass
    async with Host(store="memory:", disable=["policy.patterns"]):
        pass
