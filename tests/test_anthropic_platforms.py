"""Claude on its own API, Bedrock, Vertex and Foundry, through each one's real client."""

import os

import anthropic
import pytest

import billing_server
import real_services
from fake_anthropic import KEY, failure, files_in, text, thinking, turn, use
from fake_claude_clouds import AWS_KEY_ID, FakeBedrock, FakeFoundry, FakeVertex
from helpers import add
from olane import ErrorCode, File, Host, LaneFailedError, LaneNode, OlaneError
from olane.plugins.models.anthropic import AnthropicModel

DONE = turn(text("Done."))
ORDERING = [
    turn(thinking("It is red."), use("order_paint", {"colour": "red"})),
    turn(thinking("That worked."), text("It is order 7351.")),
    turn(text("7351.")),
]


async def run(model, **options):
    async with Host(store="memory:", model=model) as host:
        return await (await host.start(LaneNode("o://agent", tools=[add]))).run("Go.", **options)


async def failing(model):
    with pytest.raises(LaneFailedError) as caught:
        await run(model)
    return caught.value


def asking_for(server, model):
    passed = server.environment.items()
    return {"OLANE_CHECK_MINE": model} | {f"OLANE_CHECK_MINE__{k}": v for k, v in passed}


@pytest.mark.outside
def test_a_tool_a_file_an_approval_a_restart_and_a_follow_up(platform, capsys):
    """Only the first of the four processes is told the model and its setting."""
    platform.script = list(ORDERING)
    status = real_services.main(asking_for(platform, f"{platform.model} max_tokens=900"))

    printed = capsys.readouterr().out
    assert (status, printed.splitlines()[-1]) == (0, "MINE: passed"), printed
    assert "OPENAI: skipped, since OLANE_CHECK_OPENAI is not set" in printed
    assert [request["max_tokens"] for request in platform.requests] == [900] * 3
    assert [len(files_in(request)) for request in platform.requests] == [1] * 3
    assert str(platform.requests[-1]).count("'signature'") == 2


@pytest.mark.outside
def test_the_check_of_real_services_waits_for_batches(capsys):
    def order(request):
        if billing_server.turns_taken(request):
            return [billing_server.text("It is order 7351.")]
        return [billing_server.use("order_paint", colour="red")]

    with billing_server.BillingServer(order) as server:
        model = "anthropic-batch gather_seconds=0.01 poll_seconds=0.01"
        assert real_services.main(asking_for(server, model)) == 0, capsys.readouterr().out
    assert not server.refusals


def test_the_check_of_real_services_fails_a_model_that_did_not_see_the_image(api, capsys):
    api.script = [turn(use("order_paint", {"colour": "blue"})), *ORDERING[1:]]

    assert real_services.main(asking_for(api, "anthropic")) == 1
    assert "ordered ['blue']" in capsys.readouterr().out


def test_the_check_of_real_services_uses_no_key_but_its_own(api, capsys):
    only_a_url = {"OLANE_CHECK_MINE": "anthropic", "OLANE_CHECK_MINE__ANTHROPIC_BASE_URL": api.url}

    assert real_services.main({**os.environ, **only_a_url}) == 1
    assert "Set ANTHROPIC_API_KEY" in capsys.readouterr().out
    assert not api.requests


async def test_each_turn_reads_the_last_from_the_cache(platform):
    platform.script = [turn(thinking("Hm."), use("add", {"a": 1, "b": 2})), DONE]
    lane = await run(platform.model)

    assert lane.usage.cache_read_tokens > 0
    assert lane.state.model == lane.sequence[0].reply.model == platform.model


async def test_throttling_before_a_stream_and_inside_one_is_retried(platform):
    platform.script = [failure(429, "rate_limit_error"), turn(text("Do"), fault="error"), DONE]
    assert (await run(platform.model)).result == "Done."


async def test_a_forbidden_request_gives_its_cause_and_its_id(platform):
    platform.script = [failure(403, "permission_error", message="No access to this model")]
    error = await failing(platform.model)

    assert error.code == ErrorCode.NOT_AUTHORIZED
    assert "(403): No access to this model. Request id: req_011." in str(error)
    assert "key" not in str(error)


async def test_a_prompt_that_is_too_long_is_an_overflow(platform):
    platform.script = [failure(400, "invalid_request_error", message="prompt is too long")]
    assert (await failing(platform.model)).details["reason"] == "overflow"


def bedrock(url, secret):
    pytest.importorskip("boto3")
    return anthropic.AsyncAnthropicBedrock(
        aws_access_key=AWS_KEY_ID, aws_secret_key=secret, aws_region="eu-west-1", base_url=url
    )


def bedrock_with_a_key(url, secret):
    pytest.importorskip("boto3")
    return anthropic.AsyncAnthropicBedrock(api_key=secret, aws_region="eu-west-1", base_url=url)


def vertex(url, secret):
    return anthropic.AsyncAnthropicVertex(
        access_token=secret, region="europe-west1", project_id="shop", base_url=f"{url}/v1"
    )


def foundry_with_entra(url, secret):
    return anthropic.AsyncAnthropicFoundry(
        azure_ad_token_provider=lambda: secret, base_url=f"{url}/anthropic"
    )


@pytest.mark.parametrize(
    ("fake", "make_client"),
    [
        (FakeBedrock, bedrock),
        (FakeBedrock, bedrock_with_a_key),
        (FakeVertex, vertex),
        (FakeFoundry, foundry_with_entra),
    ],
)
async def test_a_client_of_your_own_names_the_model(fake, make_client, tmp_path, monkeypatch):
    if fake is FakeVertex:
        pytest.importorskip("cryptography")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    model_id = fake.model.partition(":")[2]
    with fake(tmp_path) as server:
        server.script = [DONE]
        async with make_client(server.url, KEY) as client:
            lane = await run(AnthropicModel(model_id, client=client))
        async with make_client(server.url, "wrong-9876543210") as client:
            error = await failing(AnthropicModel(model_id, client=client))

    assert (lane.result, lane.state.model) == ("Done.", fake.model)
    assert KEY not in lane.state.definition.model_settings
    assert error.code == ErrorCode.INVALID_CREDENTIALS
    assert make_client is foundry_with_entra or "9876543210" not in str(error)


async def test_credentials_that_cannot_be_had_are_named(tmp_path):
    def no_token():
        raise RuntimeError("az login has expired")

    with FakeFoundry(tmp_path) as server:
        async with anthropic.AsyncAnthropicFoundry(
            azure_ad_token_provider=no_token, base_url=server.url
        ) as client:
            error = await failing(AnthropicModel(client=client))

    assert error.code == ErrorCode.INVALID_CREDENTIALS
    assert "az login has expired" in str(error)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("anthropic-bedrock:m", "Set AWS_REGION"),
        ("anthropic-bedrock region=eu-west-1", "Name the model"),
        ("anthropic-bedrock:m region=localhost/", "not the id of a region"),
        ("anthropic-bedrock:m region=eu-west-1 base_url=http://localhost", "base_url is not a"),
        ("anthropic-vertex region=global", "Set ANTHROPIC_VERTEX_PROJECT_ID"),
        ("anthropic-foundry", "ANTHROPIC_FOUNDRY_RESOURCE"),
        (
            'anthropic-bedrock:m region=eu-west-1 hosted_tools=[{"type":"web_search_20250305"}]',
            "Amazon Bedrock does not run web_search",
        ),
    ],
)
async def test_what_a_cloud_lacks_is_named_before_any_lane(host, name, said):
    pytest.importorskip("boto3")
    with pytest.raises(OlaneError, match=said):
        host.model(name)


@pytest.mark.parametrize("region", ["global", "eu", "us-east5"])
async def test_the_recorded_endpoints_are_those_of_the_sdk(host, region):
    """Nothing is sent."""
    pytest.importorskip("boto3")
    theirs = {
        f"anthropic-vertex:m region={region} project=shop": anthropic.AsyncAnthropicVertex(
            region=region, project_id="shop", access_token=KEY
        ),
        f"anthropic-bedrock:m region={region}": anthropic.AsyncAnthropicBedrock(
            aws_region=region, api_key=KEY
        ),
    }
    for name, client in theirs.items():
        async with client:
            assert host.model(name).identity() == AnthropicModel("m", client=client).identity()


async def test_bedrock_takes_smaller_images(host):
    pytest.importorskip("boto3")
    image = File(real_services._red_square().data + bytes(4_000_000), "large.png").attachment
    host.model("anthropic").check_file(image)
    with pytest.raises(OlaneError, match="up to 3,750,000 bytes"):
        host.model("anthropic-bedrock:m region=eu-west-1").check_file(image)
