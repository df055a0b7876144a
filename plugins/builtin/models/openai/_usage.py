"""Counts of tokens, as either API and its imitators report them."""

from typing import Any

from olane.records import Usage


def usage_of(reported: dict[str, Any]) -> Usage:
    details = reported.get("prompt_tokens_details") or reported.get("input_tokens_details") or {}

    def count(*names: str) -> int:
        return max(int(each.get(name) or 0) for each in (reported, details) for name in names)

    prompt = count("prompt_tokens", "input_tokens")
    output = count("completion_tokens", "output_tokens")
    read = count("cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens")
    written = count("cache_write_tokens", "cache_creation_input_tokens")
    total = count("total_tokens")
    if read + written > prompt or total == prompt + read + written + output:
        prompt += read + written  # this server leaves them out
    # Gemini and xAI count reasoning only in the total.
    return Usage(prompt, max(output, total - prompt), read, written)
