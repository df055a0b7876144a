import pytest
from fake_openai import KEY, FakeOpenAI


@pytest.fixture
def openai_api(monkeypatch):
    """A strict stand-in for OpenAI's API, at which the real SDK is pointed."""
    pytest.importorskip("openai")
    with FakeOpenAI() as api:
        monkeypatch.setenv("OPENAI_BASE_URL", api.url)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        yield api
    assert not api.refusals
