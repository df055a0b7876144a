"""Loopback servers for Claude on Bedrock, Vertex and Foundry, each with its own wire format.

Each one's `environment` has dummy credentials, so that no SDK looks for any others.
"""

import base64
import hashlib
import hmac
import json
import re
import struct
import zlib
from urllib.parse import quote, unquote

from fake_anthropic import KEY, FakeAnthropic, _file_blocks, _require

AWS_KEY_ID = "AKIDDUMMY"


def _from_a_cloud(request, model, hosted_tools):
    _require(request.pop("anthropic_version", None), "anthropic_version is required")
    _require("model" not in request, "model: Extra inputs are not permitted")
    _require("cache_control" not in request, "cache_control: Extra inputs are not permitted")
    for tool in request.get("tools", ()):
        _require("type" not in tool or tool["name"] in hosted_tools, "no such tool type")
    for block in _file_blocks(request):
        is_small = block["type"] != "image" or len(block["source"]["data"]) <= 5 * 2**20
        _require(is_small, "image exceeds 5 MB maximum")
    return request | {"model": model}


class FakeBedrock(FakeAnthropic):
    model = "anthropic-bedrock:eu.anthropic.claude-sonnet-5-6"
    most_request_bytes = 20_000_000
    stream_type = "application/vnd.amazon.eventstream"

    def __init__(self, folder):
        super().__init__()
        self._no_file = str(folder / "no-aws-settings")

    @property
    def environment(self):
        return {
            "ANTHROPIC_BEDROCK_BASE_URL": self.url,
            "AWS_REGION": "eu-west-1",
            "AWS_ACCESS_KEY_ID": AWS_KEY_ID,
            "AWS_SECRET_ACCESS_KEY": KEY,
            "AWS_CONFIG_FILE": self._no_file,
            "AWS_SHARED_CREDENTIALS_FILE": self._no_file,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def is_authorized(self, path, headers, body):
        """By Signature Version 4, which covers the body."""
        form = rf"AWS4-HMAC-SHA256 Credential={AWS_KEY_ID}/(.+), SignedHeaders=(.+), Signature=(.+)"
        signed = re.fullmatch(form, headers.get("authorization", ""))
        if not signed:
            return super().is_authorized(path, headers, body)
        scope, names, signature = signed.groups()
        lines = [f"{name}:{' '.join(headers[name].split())}" for name in names.split(";")]
        request = ["POST", quote(path), "", *lines, "", names, hashlib.sha256(body).hexdigest()]
        digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
        text = "\n".join(["AWS4-HMAC-SHA256", headers["x-amz-date"], scope, digest])
        key = f"AWS4{KEY}".encode()
        for part in (*scope.split("/"), text):
            key = hmac.digest(key, part.encode(), "sha256")
        return key.hex() == signature and scope.endswith("/eu-west-1/bedrock/aws4_request")

    def read(self, path, headers, body):
        found = re.fullmatch(r"/model/eu\.anthropic\.(.+)/invoke-with-response-stream", path)
        _require(found, f"no such path: {path}")
        request = json.loads(body)
        _require("stream" not in request, "stream: Extra inputs are not permitted")
        request.pop("anthropic_beta", None)
        return _from_a_cloud(request, unquote(found[1]), ()) | {"stream": True}

    def frame(self, name, data):
        if name == "error":
            fields = {":message-type": "exception", ":exception-type": "throttlingException"}
            payload = {"message": "Too many tokens"}
        else:
            fields = {":message-type": "event", ":event-type": "chunk"}
            event = json.dumps({"type": name} | data).encode()
            payload = {"bytes": base64.b64encode(event).decode()}
        head = b""
        for field, value in (fields | {":content-type": "application/json"}).items():
            head += bytes([len(field)]) + field.encode()
            head += struct.pack(">BH", 7, len(value)) + value.encode()
        rest = head + json.dumps(payload).encode()
        lengths = struct.pack(">II", len(rest) + 16, len(head))
        message = lengths + struct.pack(">I", zlib.crc32(lengths)) + rest
        return message + struct.pack(">I", zlib.crc32(message))

    def error(self, status, kind, message):
        kinds = {400: "ValidationException", 429: "ThrottlingException"}
        headers = {"x-amzn-errortype": kinds.get(status, "AccessDeniedException")}
        message = message.replace("prompt is too long", "Input is too long for requested model.")
        return headers | {"x-amzn-requestid": "req_011"}, {"message": message}


class FakeVertex(FakeAnthropic):
    model = "anthropic-vertex:claude-sonnet-5-6"
    most_request_bytes = 30_000_000

    def __init__(self, folder):
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric import rsa

        super().__init__()
        key = rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        account = {
            "type": "service_account",
            "project_id": "shop",
            "client_email": "dummy@shop.invalid",
            "private_key": key.decode(),
            "token_uri": f"{self.url}/token",
        }
        self._account = folder / "dummy-account.json"
        self._account.write_text(json.dumps(account))

    @property
    def environment(self):
        return {
            "ANTHROPIC_VERTEX_BASE_URL": f"{self.url}/v1",
            "ANTHROPIC_VERTEX_PROJECT_ID": "shop",
            "CLOUD_ML_REGION": "europe-west1",
            "GOOGLE_APPLICATION_CREDENTIALS": str(self._account),
            "NO_GCE_CHECK": "true",
        }

    def read(self, path, headers, body):
        place = "/v1/projects/shop/locations/europe-west1/publishers/anthropic"
        found = re.fullmatch(rf"{place}/models/(.+):streamRawPredict", path)
        _require(found, f"no such path: {path}")
        return _from_a_cloud(json.loads(body), found[1], ("web_search",))

    def error(self, status, kind, message):
        """The model's own errors come through. Google's have another form."""
        if status == 400:
            return super().error(status, kind, message)
        kind = "RESOURCE_EXHAUSTED" if status == 429 else "PERMISSION_DENIED"
        details = {"code": status, "message": message, "status": kind}
        return {"request-id": "req_011"}, [{"error": details}]


class FakeFoundry(FakeAnthropic):
    model = "anthropic-foundry:claude-sonnet-5-6"

    def __init__(self, folder):
        super().__init__()

    @property
    def environment(self):
        url = f"{self.url}/anthropic"
        return {"ANTHROPIC_FOUNDRY_BASE_URL": url, "ANTHROPIC_FOUNDRY_API_KEY": KEY}

    def is_authorized(self, path, headers, body):
        return headers.get("api-key") == KEY or super().is_authorized(path, headers, body)

    def read(self, path, headers, body):
        _require(path.startswith("/anthropic/"), f"no such path: {path}")
        return super().read(path.removeprefix("/anthropic"), headers, body)


class FakeClaudeApi(FakeAnthropic):
    model = "anthropic:claude-sonnet-5-6"

    def __init__(self, folder):
        super().__init__()


# Each with the module that its client needs.
PLATFORMS = {
    "api": (FakeClaudeApi, "anthropic"),
    "bedrock": (FakeBedrock, "boto3"),
    "vertex": (FakeVertex, "google.auth"),
    "foundry": (FakeFoundry, "anthropic"),
}
