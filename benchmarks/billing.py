"""What Anthropic would charge for a request, by its published rules. It sees only the request."""

import json
from collections import Counter
from decimal import Decimal
from hashlib import sha256
from typing import NamedTuple

MODEL = "claude-sonnet-5-6"
DOLLARS_A_MILLION = {
    "input": Decimal("2"),
    "write 5m": Decimal("2.5"),
    "write 1h": Decimal("4"),
    "read": Decimal("0.1"),
    "output": Decimal("10"),
}
SHORTEST_CACHED = 1024
LOOKBACK = 20
SECONDS = {"5m": 300, "1h": 3600}
_FILE_TOKENS = 1500
# A change to one of these keeps the tools and the system text in the cache, but no message.
_BEFORE_THE_MESSAGES = ("tool_choice", "thinking", "output_config")


class Refused(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Refused(message)


class Block(NamedTuple):
    prefix: str  # a hash of all up to its end
    tokens: int  # likewise
    position: int
    ttl: str | None
    is_cacheable: bool


def blocks_of(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def text_of(block):
    """What the model reads of a block. Two ways to write the same thing give the same text."""
    match block.get("type", "custom"):
        case "custom":
            return _compact([block["name"], block.get("description", ""), block["input_schema"]])
        case "text":
            return block["text"]
        case "tool_use":
            return _compact([block["name"], block["input"]])
        case "tool_result":
            return "".join(map(text_of, blocks_of(block.get("content", ""))))
        case "thinking":
            return block["thinking"]
        case "image" | "document":
            return sha256(_compact(block["source"]).encode()).hexdigest().ljust(4 * _FILE_TOKENS)
    raise Refused(f"Unknown block: {block.get('type')}")


def tokens_of(block):
    """Anthropic's tokenizer is not public, so this takes four characters for a token."""
    return -(-len(text_of(block)) // 4)


def _ttl(mark):
    if mark is None:
        return None
    require(mark.get("type") == "ephemeral" and mark.get("ttl", "5m") in SECONDS, "cache_control")
    return mark.get("ttl", "5m")


def _prompt(request):
    settings = _compact([request.get(name) for name in _BEFORE_THE_MESSAGES])
    parts = [("tool", tool) for tool in request.get("tools") or ()]
    parts += [("system", block) for block in blocks_of(request.get("system") or [])]
    for message in request["messages"]:
        parts += [(message["role"] + settings, block) for block in blocks_of(message["content"])]
    prefix = sha256(request["model"].encode())
    blocks = []
    tokens = position = 0
    last_kind = None
    for role, block in parts:
        kind = block.get("type")
        call = block.get("id") or block.get("tool_use_id")
        prefix.update(_compact([role, kind, call, text_of(block)]).encode())
        tokens += tokens_of(block)
        # A run of calls is one position, and so is a run of results.
        position += not (kind == last_kind and kind in ("tool_use", "tool_result"))
        last_kind = kind
        ttl = _ttl(block.get("cache_control"))
        blocks.append(Block(prefix.hexdigest(), tokens, position, ttl, kind != "thinking"))
    return blocks


def _with_all_marks(request):
    blocks = _prompt(request)
    if automatic := _ttl(request.get("cache_control")):
        last = max(index for index, block in enumerate(blocks) if block.is_cacheable)
        require(blocks[last].ttl in (None, automatic), "The last block has another ttl.")
        blocks[last] = blocks[last]._replace(ttl=automatic)
    ttls = [block.ttl for block in blocks if block.ttl]
    require(len(ttls) <= 4, "A maximum of 4 blocks with cache_control may be provided.")
    require(ttls == sorted(ttls), "A ttl of 1h must not come after one of 5m.")
    return blocks


class PromptCache:
    def __init__(self):
        self._entries = {}  # by prefix: when it expires, and its ttl

    def charge(self, request, now, *, may_hit=True):
        """The input tokens of a request that is made at this time, by their price."""
        blocks = _with_all_marks(request)
        marks = [block for block in blocks if block.ttl and block.tokens >= SHORTEST_CACHED]
        hits = [
            block
            for block in blocks
            if may_hit and self._entries.get(block.prefix, (now,))[0] > now
            if any(0 <= mark.position - block.position < LOOKBACK for mark in marks)
            if block.tokens <= marks[-1].tokens
        ]
        for hit in hits:
            self._keep(hit.prefix, self._entries[hit.prefix][1], now)
        paid_up_to = hits[-1].tokens if hits else 0
        tokens = Counter(read=paid_up_to)
        for mark in marks:
            if mark.tokens > paid_up_to:
                tokens[f"write {mark.ttl}"] += mark.tokens - paid_up_to
                paid_up_to = mark.tokens
                self._keep(mark.prefix, mark.ttl, now)
        tokens["input"] = blocks[-1].tokens - paid_up_to
        return tokens

    def _keep(self, prefix, ttl, now):
        self._entries[prefix] = (now + SECONDS[ttl], ttl)


def dollars(tokens, *, in_a_batch):
    full = sum(DOLLARS_A_MILLION[kind] * count for kind, count in tokens.items()) / 1_000_000
    return full / 2 if in_a_batch else full


def usage_json(tokens):
    return {
        "input_tokens": tokens["input"],
        "output_tokens": tokens["output"],
        "cache_read_input_tokens": tokens["read"],
        "cache_creation_input_tokens": tokens["write 5m"] + tokens["write 1h"],
        "cache_creation": {
            "ephemeral_5m_input_tokens": tokens["write 5m"],
            "ephemeral_1h_input_tokens": tokens["write 1h"],
        },
    }
