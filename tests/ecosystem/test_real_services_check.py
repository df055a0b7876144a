"""The check of real services, by name and with a setting, on the other providers' stand-ins."""

import fake_openai
import fake_providers
import fake_responses
import pytest

import real_services

pytestmark = pytest.mark.outside
ORDER = ("order_paint", {"colour": "red"})
ANSWER = "It is order 7351."


def check(model, capsys, **variables):
    given = {f"OLANE_CHECK_MINE__{name}": value for name, value in variables.items()}
    assert real_services.main(given | {"OLANE_CHECK_MINE": model}) == 0, capsys.readouterr().out


@pytest.mark.parametrize(
    ("provider", "api"), [("openai", fake_openai), ("openai-responses", fake_responses)]
)
def test_openai(openai_api, provider, api, capsys):
    openai_api.script = [api.calls(ORDER), api.says(ANSWER), api.says(ANSWER)]
    model = f"{provider}:some-model top_p=0.5"
    check(model, capsys, OPENAI_BASE_URL=openai_api.url, OPENAI_API_KEY=fake_openai.KEY)
    assert [request["top_p"] for request in openai_api.requests] == [0.5] * 3


def test_gemini_through_pydantic_ai(capsys):
    pytest.importorskip("pydantic_ai")
    with fake_providers.FakeGemini() as server:
        server.script = lambda request: ANSWER if server.turns_taken(request) else [ORDER]
        model = "pydantic-ai:google:gemini-3.8-flash max_tokens=900"
        check(model, capsys, GOOGLE_GEMINI_BASE_URL=server.url, GOOGLE_API_KEY=fake_providers.KEY)
    assert not server.refusals
    assert [each["generationConfig"]["maxOutputTokens"] for each in server.requests] == [900] * 3
