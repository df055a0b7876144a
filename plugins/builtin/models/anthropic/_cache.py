"""How long Anthropic should keep a conversation in its cache, if the user has not said."""

from itertools import pairwise

from olane import Conversation
from olane.records import Reply

FIVE_MINUTES = {"type": "ephemeral"}
_AN_HOUR = {"type": "ephemeral", "ttl": "1h"}


def cache_mark(conversation: Conversation, model_name: str) -> dict[str, str]:
    """Five minutes, until the conversation has lost its cache, as it does in a longer pause.

    An hour costs more for each new token, and saves writing all the old ones again. It is given up
    if the cache is lost even so.
    """
    usages = [
        message.usage
        for message in conversation.messages
        if isinstance(message, Reply) and message.model == model_name
    ]
    lost = [
        before
        for before, after in pairwise(usages)
        if after.cache_read_tokens < before.cache_read_tokens + before.cache_write_tokens
    ]
    if lost and not any(usage.cache_write_1h_tokens for usage in lost):
        return _AN_HOUR
    return FIVE_MINUTES
