"""Every built-in model, through the one suite."""

import fake_openai
import pytest

import fake_anthropic
from olane.plugins.models.anthropic import AnthropicModel
from olane.plugins.models.local import LocalModel
from olane.plugins.models.openai import OpenAIModel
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
    def make_model(self, api):
        def make(turns):
            turn, thought = fake_anthropic.turn, fake_anthropic.thinking("Let me see.")
            api.script = _playing(
                turns,
                lambda text: turn(fake_anthropic.text(text)),
                lambda *calls: turn(thought, *(fake_anthropic.use(*call) for call in calls)),
            )
            return AnthropicModel()

        return make


class TestOpenAIModel(ModelConformance):
    @pytest.fixture
    def make_model(self, openai_api):
        def make(turns):
            openai_api.script = _playing(turns, fake_openai.says, fake_openai.calls)
            return OpenAIModel("some-model")

        return make


@pytest.mark.local_model
class TestLocalModel(ModelConformance):
    @pytest.fixture
    def make_model(self):
        return lambda _: LocalModel()
