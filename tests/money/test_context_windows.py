import pytest

from olane.plugins.prices import context_window

pytest.importorskip("genai_prices")


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("anthropic:claude-sonnet-5-6", 1_000_000),
        ("anthropic:claude-sonnet-4-5", 200_000),
        ("anthropic:claude-sonnet-4-5@20250929", 200_000),
        ("anthropic:us.anthropic.claude-sonnet-5-6", 1_000_000),
        ("anthropic-batch:claude-sonnet-5-6", 1_000_000),
        ("openai:gpt-6-luna", 1_050_000),
        ("openai-responses:gpt-6-luna@https://shop.openai.azure.com/openai/v1", 1_050_000),
        ("pydantic-ai:bedrock:global.anthropic.claude-sonnet-5-6", 1_000_000),
        ("openai:gpt-6-luna@http://localhost:11434/v1", None),
        ("anthropic:claude-of-next-year", None),
        ("local", None),
    ],
)
def test_a_context_window_is_found_by_the_name_of_its_model(name, tokens):
    assert context_window(name) == tokens
