"""Chat clients with one interface: the real ones from npm, and small ones that act as they do."""

import asyncio
import json
from base64 import b64encode
from uuid import uuid4

import httpx2


class Client:
    """Each action returns when its stream has ended, or when the messages have `drop_at`."""

    def __init__(self, protocol, url, thread, token):
        self.protocol = protocol
        self.url = url
        self.thread = thread
        self.token = token
        self.messages = []
        self.error = None
        self.ran_tools = []

    async def send(self, text, files=(), drop_at=None):
        files = [{"name": n, "type": t, "data": b64encode(data).decode()} for n, t, data in files]
        return await self._do("send", drop_at, text=text, files=files)

    async def decide(self, drop_at=None, **decision):
        return await self._do("decide", drop_at, decision=decision)

    async def answer(self, value):
        return await self._do("answer", value=value)

    async def give_result(self, value):
        return await self._do("give_result", value=value)

    async def regenerate(self):
        return await self._do("regenerate")

    async def edit(self, turn, text):
        asked = [n for n, message in enumerate(self.messages) if message["role"] == "user"]
        return await self._do("edit", index=asked[turn], text=text)

    async def reconnect(self):
        return await self._do("reconnect")

    async def load(self):
        return await self._do("load")

    async def _do(self, action, drop_at=None, **values):
        self.error = None
        async with asyncio.timeout(60):
            await self.act(action, drop_at, values)
        return self.shown

    @property
    def shown(self):
        """What a page would show: text, `{"output": ...}`, and (tool, arguments, outcome)."""
        show = _shown_ai_sdk if self.protocol == "ai-sdk" else _shown_ag_ui
        return list(show(self.messages))


def _shown_ai_sdk(messages):
    for message in messages:
        for part in message["parts"]:
            if part["type"] == "text":
                yield f"> {part['text']}" if message["role"] == "user" else part["text"]
            elif part["type"] == "data-output":
                yield {"output": part["data"]}
            elif part["type"].startswith("tool-"):
                outcome = part.get("errorText") or part.get("output", ...)
                if part["state"] == "output-denied":
                    outcome = "The call was not approved."
                if outcome == {"waiting": True}:
                    outcome = ...
                yield part["type"].removeprefix("tool-"), part["input"], outcome


def _shown_ag_ui(messages):
    results = [(each["toolCallId"], each["content"]) for each in messages if each["role"] == "tool"]
    assert len(dict(results)) == len(results)
    for message in messages:
        content = message.get("content")
        if message["role"] == "user":
            yield f"> {content if isinstance(content, str) else content[0]['text']}"
        elif message["role"] == "activity" or (message["role"] == "assistant" and content):
            yield content
        for call in message.get("toolCalls", ()):
            outcome = dict(results).get(call["id"], ...)
            function = call["function"]
            yield function["name"], json.loads(function["arguments"]), _json_or_text(outcome)


def _json_or_text(value):
    try:
        return json.loads(value)
    except (TypeError, ValueError):
        return value


class RealClient(Client):
    async def start(self, folder):
        self.process = await asyncio.create_subprocess_exec(
            *("node", "real_clients.mjs", self.protocol, self.url, self.thread, self.token),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            cwd=folder,
            limit=2**26,
        )

    async def close(self):
        self.process.kill()
        await self.process.communicate()

    async def act(self, action, drop_at, values):
        line = json.dumps({"action": action, "drop_at": drop_at, **values})
        self.process.stdin.write(f"{line}\n".encode())
        state = json.loads(await self.process.stdout.readline())
        assert state["warnings"] == []
        self.messages = state["messages"]
        self.error = state["error"]
        self.ran_tools = state["ranTools"]


class _SmallClient(Client):
    """It also keeps what went over the wire."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        headers = {"Authorization": f"Bearer {self.token}"}
        self.http = httpx2.AsyncClient(
            base_url=self.url, headers=headers, timeout=60, trust_env=False
        )
        self.wire = ""
        self.events = []
        self.last_body = None
        self.status = None

    async def close(self):
        await self.http.aclose()

    async def act(self, action, drop_at, values):
        if action == "load":
            self.messages = (await self.http.get(f"{self.thread}/messages")).json()
            return
        try:
            await self.post(getattr(self, f"body_to_{action}")(**values), drop_at)
        except httpx2.RemoteProtocolError as error:  # the server has gone
            self.error = str(error)

    async def post(self, body, drop_at=None):
        """With no body, it reconnects."""
        self.last_body = json.loads(json.dumps(body))
        request = ("POST", "") if body else ("GET", f"{self.thread}/stream")
        async with self.http.stream(*request, json=body) as response:
            self.status = response.status_code
            if self.status >= 400:
                self.error = (await response.aread()).decode()
                return
            async for line in response.aiter_lines():
                self.wire += f"{line}\n"
                if line.startswith("data: {"):
                    self.events.append(json.loads(line.removeprefix("data: ")))
                    self.apply(self.events[-1])
                    if drop_at and drop_at in json.dumps(self.messages[-1]):
                        return


class SmallAiSdk(_SmallClient):
    def body(self, **fields):
        return {"id": self.thread, "messages": self.messages, "trigger": "submit-message", **fields}

    def body_to_send(self, text, files):
        parts = [
            {"type": "file", "filename": each["name"], "mediaType": each["type"]}
            | {"url": f"data:{each['type']};base64,{each['data']}"}
            for each in files
        ]
        parts.append({"type": "text", "text": text})
        self.messages.append({"id": str(uuid4()), "role": "user", "parts": parts})
        return self.body()

    def body_to_decide(self, decision):
        for part in self.messages[-1]["parts"]:
            if part.get("state") == "approval-requested":
                part.update(state="approval-responded", approval=part["approval"] | decision)
        return self.body(messageId=self.messages[-1]["id"])

    def body_to_answer(self, value):
        part = next(p for p in self.messages[-1]["parts"] if p.get("providerExecuted") is False)
        part.update(state="output-available", output=value)
        return self.body(messageId=self.messages[-1]["id"])

    body_to_give_result = body_to_answer

    def body_to_regenerate(self):
        return self.body(trigger="regenerate-message", messageId=self.messages.pop()["id"])

    def body_to_edit(self, index, text):
        del self.messages[index + 1 :]
        self.messages[index]["parts"] = [{"type": "text", "text": text}]
        return self.body(messageId=self.messages[index]["id"])

    def body_to_reconnect(self):
        self.messages = self.messages[:-1] if self.messages[-1]["role"] != "user" else self.messages

    def apply(self, chunk):
        kind = chunk["type"]
        if kind == "start":
            if not self.messages or self.messages[-1]["role"] != "assistant":
                self.messages.append({"role": "assistant", "parts": []})
            self.messages[-1]["id"] = chunk["messageId"]
        parts = self.messages[-1]["parts"]
        step = max((n + 1 for n, p in enumerate(parts) if p["type"] == "step-start"), default=0)
        if kind == "start-step":
            parts.append({"type": "step-start"})
        elif kind == "reset-step":
            del parts[step:]
        elif kind == "text-start":
            parts.append({"type": "text", "text": ""})
        elif kind == "text-delta":
            [p for p in parts[step:] if p["type"] == "text"][-1]["text"] += chunk["delta"]
        elif kind == "data-output":
            parts[:] = [*(part for part in parts if part["type"] != kind), chunk]
        elif kind == "error":
            self.error = chunk["errorText"]
        elif "toolCallId" in chunk:
            self.apply_to_a_call(chunk, parts, step)

    def apply_to_a_call(self, chunk, parts, step):
        state = chunk["type"].removeprefix("tool-")
        among = parts[step:] if state == "input-available" else parts
        found = [part for part in among if part.get("toolCallId") == chunk["toolCallId"]]
        if state == "input-available":
            if not found:
                parts.append({})
                found = parts[-1:]
            found[-1].update(chunk, type=f"tool-{chunk['toolName']}", state=state)
            if not chunk["providerExecuted"]:
                self.ran_tools.append(chunk["toolName"])
        elif state == "approval-request":
            found[-1].update(state="approval-requested", approval={"id": chunk["approvalId"]})
        else:
            found[-1].update(chunk, type=found[-1]["type"], state=state)


class SmallAgUi(_SmallClient):
    interrupts = ()
    pending = ()

    def body(self, status="cancelled", **answer):
        resume = [{"interruptId": i["id"], "status": status, **answer} for i in self.interrupts]
        return {
            "threadId": self.thread,
            "runId": str(uuid4()),
            "messages": [each for each in self.messages if each["role"] != "activity"],
            "tools": [{"name": "locate", "description": "The client's own words."}],
            "resume": resume,
        }

    def body_to_send(self, text, files):
        parts = [
            {"type": "document", "metadata": {"filename": each["name"]}}
            | {"source": {"type": "data", "value": each["data"], "mimeType": each["type"]}}
            for each in files
        ]
        content = [{"type": "text", "text": text}, *parts] if files else text
        self.messages.append({"id": str(uuid4()), "role": "user", "content": content})
        return self.body()

    def body_to_decide(self, decision):
        return self.body("resolved", payload=decision)

    def body_to_answer(self, value):
        return self.body("resolved", payload=value)

    def body_to_give_result(self, value):
        result = {"role": "tool", "toolCallId": self.pending[0], "content": value}
        self.messages.append({"id": str(uuid4()), **result})
        return self.body()

    def body_to_regenerate(self):
        while self.messages[-1]["role"] != "user":
            self.messages.pop()
        return self.body() | {"forwardedProps": {"regenerate": True}}

    def body_to_edit(self, index, text):
        del self.messages[index + 1 :]
        self.messages[index]["content"] = text
        return self.body()

    def body_to_reconnect(self):
        return self.body()

    def message(self, message_id, role="assistant"):
        if not any(each["id"] == message_id for each in self.messages):
            self.messages.append({"id": message_id, "role": role})
        return next(each for each in self.messages if each["id"] == message_id)

    def apply(self, event):
        kind = event["type"]
        if kind == "TEXT_MESSAGE_CONTENT":
            message = self.message(event["messageId"])
            message["content"] = message.get("content", "") + event["delta"]
        elif kind == "TOOL_CALL_START":
            calls = self.message(event["parentMessageId"]).setdefault("toolCalls", [])
            if not any(call["id"] == event["toolCallId"] for call in calls):
                function = {"name": event["toolCallName"], "arguments": "{}"}
                calls.append({"id": event["toolCallId"], "type": "function", "function": function})
            self.open_call = next(call for call in calls if call["id"] == event["toolCallId"])
            if event["toolCallName"] in ("locate", "ask_user"):
                self.ran_tools.append(event["toolCallName"])
        elif kind == "TOOL_CALL_ARGS":
            self.open_call["function"]["arguments"] = event["delta"]
        elif kind == "TOOL_CALL_RESULT":
            result = self.message(event["messageId"], "tool")
            result.update(toolCallId=event["toolCallId"], content=event["content"])
        elif kind == "ACTIVITY_SNAPSHOT":
            self.message(event["messageId"], "activity")["content"] = event["content"]
        elif kind == "MESSAGES_SNAPSHOT":
            new = {each["id"]: each for each in json.loads(json.dumps(event["messages"]))}
            kept = [
                each for each in self.messages if each["id"] in new or each["role"] == "activity"
            ]
            self.messages = [*[new.pop(each["id"], each) for each in kept], *new.values()]
        elif kind == "RUN_FINISHED":
            self.interrupts = event["outcome"].get("interrupts", ())
            self.pending = event["outcome"].get("pendingToolCallIds", ())
        elif kind == "RUN_ERROR":
            self.error = event["message"]


SMALL_CLIENTS = {"ai-sdk": SmallAiSdk, "ag-ui": SmallAgUi}
