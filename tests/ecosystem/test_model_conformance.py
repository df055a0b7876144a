"""Every built-in model, through the one suite."""

from itertools import groupby

import fake_openai
import pytest

import fake_anthropic
from ecosystem import fake_responses
from olane.plugins.models.anthropic import olane_models
from olane.plugins.models.local import LocalModel
from olane.plugins.models.openai import OpenAIModel, OpenAIResponsesModel
from olane.records import Reply
from olane.testing import FunctionModel, ModelConformance, ScriptedModel


def _turn(turns, taken):
    return turns[min(taken, len(turns) - 1)]


def _playing(turns, says, calls):
    def script(request):
        turn = _turn(turns, sum(each["role"] == "assistant" for each in request["messages"]))
        return says(turn) if isinstance(turn, str) else calls(*turn)

    return script


class TestScriptedModel(ModelConformance):
    @pytest.fixture
    def make_model(self):
        return lambda turns: ScriptedModel([_turn(turns, taken) for taken in range(5)], 0.001)


class TestFunctionModel(ModelConformance):
    @pytest.fixture
    def make_model(self):
        return lambda turns: FunctionModel(
            lambda said: _turn(turns, sum(isinstance(each, Reply) for each in said.messages))
        )


class TestAnthropicModel(ModelConformance):
    @pytest.fixture
    def make_model(self, platform):
        def make(turns):
            turn, thought = fake_anthropic.turn, fake_anthropic.thinking("Let me see.")
            platform.script = _playing(
                turns,
                lambda text: turn(fake_anthropic.text(text)),
                lambda *calls: turn(thought, *(fake_anthropic.use(*call) for call in calls)),
            )
            provider, _, model = platform.model.partition(":")
            return olane_models()[provider](model)

        return make


class TestOpenAIModel(ModelConformance):
    @pytest.fixture
    def make_model(self, openai_api):
        def make(turns):
            openai_api.script = _playing(turns, fake_openai.says, fake_openai.calls)
            return OpenAIModel("some-model")

        return make


class TestOpenAIModelOnAzure(ModelConformance):
    @pytest.fixture
    async def make_model(self, openai_api):
        def make(turns):
            openai_api.script = _playing(turns, fake_openai.says, fake_openai.calls)
            return OpenAIModel("my-deployment", client=client)

        async with openai_api.azure_client() as client:
            yield make


class TestOpenAIResponsesModel(ModelConformance):
    @pytest.fixture(params=["OpenAI", "Azure", "another server"])
    async def make_model(self, request, openai_api):
        def make(turns):
            openai_api.script = lambda request: _responses_turn(turns, request)
            if request.param == "OpenAI":
                return OpenAIModel("gpt-6-luna", client=own)
            client = azure if request.param == "Azure" else None
            return OpenAIResponsesModel("some-model", client=client)

        async with openai_api.client_for_openai_itself() as own, openai_api.azure_client() as azure:
            yield make


def _responses_turn(turns, request):
    of_the_model = (
        item.get("role", "assistant") == "assistant" and "output" not in item
        for item in request["input"]
    )
    turn = _turn(turns, sum(is_its for is_its, _ in groupby(of_the_model)))
    return fake_responses.says(turn) if isinstance(turn, str) else fake_responses.calls(*turn)


@pytest.mark.local_model
class TestLocalModel(ModelConformance):
    @pytest.fixture
    def make_model(self):
        return lambda _: LocalModel()
