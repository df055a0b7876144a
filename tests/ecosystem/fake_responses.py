"""The rules and the events of the Responses API, for `FakeOpenAI`. Nothing is ever stored."""

import base64
import hashlib
import json
import re

USAGE = {
    "input_tokens": 100,
    "output_tokens": 7,
    "total_tokens": 107,
    "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 3},
}
_FIELDS = {
    "message": {"role", "content", "id", "status", "phase"},
    "reasoning": {"id", "summary", "encrypted_content", "status"},
    "function_call": {"id", "call_id", "name", "arguments", "status"},
    "function_call_output": {"call_id", "output"},
    "web_search_call": {"id", "status", "action"},
}


class StaleReasoning(Exception):
    pass


def reasoning():
    return {"type": "reasoning", "summary": [], "content": None}


def message(text, phase="final_answer", annotations=()):
    part = {"type": "output_text", "text": text, "annotations": list(annotations)}
    return {"type": "message", "role": "assistant", "phase": phase, "content": [part]}


def call(name, arguments):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"type": "function_call", "name": name, "arguments": text}


def web_search(action="search"):
    return {"type": "web_search_call", "action": {"type": action}}


def turn(*items, status="completed", **fields):
    return {"items": items, "response": {"status": status, **fields}}


def says(text):
    return turn(reasoning(), message(text))


def calls(*wanted):
    return turn(reasoning(), *(call(*each) for each in wanted))


def _seal(organization, item_id):
    return hashlib.sha256(f"{organization} {item_id}".encode()).hexdigest()


def events(request, reply, number, organization):
    """An item's id ends in its place, so that the check can tell what must be beside it."""
    yield {"type": "response.created", "response": {"status": "in_progress", "error": None}}
    output = []
    for index, given in enumerate(reply["items"]):
        follows_reasoning = bool(output) and output[-1]["type"] == "reasoning"
        item = given | {"id": f"{'led' if follows_reasoning else 'item'}_{number}_{index}"}
        start, deltas = dict(item), []
        if item["type"] == "reasoning":
            if "reasoning.encrypted_content" in request.get("include", ()):
                item.setdefault("encrypted_content", _seal(organization, item["id"]))
                start["encrypted_content"] = "incomplete"
        elif item["type"] == "function_call":
            item["call_id"] = start["call_id"] = f"call_{number}_{index}"
            start["arguments"] = ""
            deltas = _deltas("function_call_arguments", item["arguments"])
        elif item["type"] == "message":
            start["content"] = []
            deltas = _deltas("output_text", item["content"][0].get("text", ""))
        item |= {} if item["type"] == "reasoning" else {"status": "completed"}
        yield {"type": "response.output_item.added", "output_index": index, "item": start}
        for delta in deltas:
            yield delta | {"output_index": index, "item_id": item["id"]}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
        output.append(item)
    response = {"object": "response", "output": output, "usage": USAGE} | reply["response"]
    if response["status"]:
        yield {"type": f"response.{response['status']}", "response": response}


def _deltas(kind, whole):
    pieces = (whole[at : at + 7] for at in range(0, len(whole), 7))
    return [{"type": f"response.{kind}.delta", "delta": piece} for piece in pieces]


def _parts(request):
    for item in request["input"]:
        parts = item.get("output", item.get("content"))
        for part in parts if isinstance(parts, list) else ():
            assert part["type"].startswith("output" if item.get("role") == "assistant" else "input")
            yield part


def files_in(request):
    """The bytes of each file, in order."""
    urls = []
    for part in _parts(request):
        if part["type"] == "input_image":
            assert set(part) == {"type", "image_url", "detail"}
            assert re.match("data:image/(png|jpeg|gif|webp);base64,", part["image_url"])
            urls.append(part["image_url"])
        elif part["type"] == "input_file":
            assert set(part) == {"type", "filename", "file_data"}
            assert part["file_data"].startswith("data:application/pdf;base64,")
            urls.append(part["file_data"])
        else:
            assert part["text"].strip()
    return [base64.b64decode(url.partition(",")[2], validate=True) for url in urls]


def check(request, organization, check_schema):
    from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

    assert set(request) <= set(ResponseCreateParamsStreaming.__annotations__), "Unknown parameter"
    assert request["stream"] is True
    assert request["store"] is False
    assert request.get("max_output_tokens", 16) >= 16
    assert request.get("tools") or "tool_choice" not in request
    for tool in request.get("tools", ()):
        if tool["type"] == "function":
            assert re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", tool["name"])
            assert tool["strict"] is False
            check_schema(tool["parameters"])
    _check_items(request["input"], organization)


def _check_items(items, organization):
    assert items
    unanswered, seen = set(), set()
    for before, item, after in zip([{}, *items], items, [*items[1:], {}], strict=False):
        kind = item.get("type", "message")
        assert set(item) <= _FIELDS[kind] | {"type"}, f"Unknown parameter in {item}"
        if item.get("id", "").startswith("led"):
            assert before.get("type") == "reasoning", "provided without its required 'reasoning'"
        if kind == "reasoning":
            assert item["summary"] == []
            assert item.get("encrypted_content"), "Items are not persisted when `store` is false"
            assert after.get("id", "").startswith("led"), "without its required following item"
            if item["encrypted_content"] != _seal(organization, item["id"]):
                raise StaleReasoning(
                    f"The encrypted content for {item['id']} could not be verified"
                )
        elif kind == "function_call":
            assert len(item["call_id"]) <= 64
            assert item["call_id"] not in seen
            assert isinstance(json.loads(item["arguments"]), dict)
            seen.add(item["call_id"])
            unanswered.add(item["call_id"])
        elif kind == "function_call_output":
            unanswered.remove(item["call_id"])
        elif kind == "message":
            assert item["content"]
    assert not unanswered, "No tool output found for function call"
