"""A lane's tools as pydantic-ai's."""

import logging
import re
from hashlib import sha256

from pydantic_ai.models import Model
from pydantic_ai.tools import ToolDefinition

from olane.plugins.models._schemas import (
    Schema,
    schema_for_anthropic,
    schema_for_gemini,
    schema_for_openai,
)
from olane.records import ToolSpec

_logger = logging.getLogger("olane")
_LEGAL_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_-]{0,63}")


def legal_name(name: str) -> str:
    """Gemini refuses a digit at the start, and a model may have called any name at all."""
    if _LEGAL_NAME.fullmatch(name):
        return name
    digest = sha256(name.encode(errors="replace")).hexdigest()[:6]
    return f"t_{re.sub('[^a-zA-Z0-9_]', '_', name)[:55]}_{digest}"


def definition(tool: ToolSpec, model: Model) -> ToolDefinition:
    return ToolDefinition(
        name=legal_name(tool.name),
        description=sendable(tool.description),
        parameters_json_schema=_schema(tool, model),
        strict=False,  # strict modes refuse many schemas, and the lane checks each call anyway
    )


def sendable(text: str) -> str:
    """Without lone surrogates, which no SDK can encode."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _schema(tool: ToolSpec, model: Model) -> Schema:
    """pydantic-ai transforms it again for the model, and gives up on some references."""
    if "gemini" in model.model_name or model.system.startswith("google"):
        usual = schema_for_gemini
    elif "claude" in model.model_name:
        usual = schema_for_anthropic
    else:
        usual = schema_for_openai
    transformer = model.profile.get("json_schema_transformer")
    if transformer is None:
        return usual(tool)
    # Gemini's form has no references.
    for convert in (usual, schema_for_gemini):
        try:
            transformed = transformer(convert(tool), strict=False).walk()
        except Exception as error:
            _logger.debug("pydantic-ai refused the schema of %r: %.200s", tool.name, error)
            continue
        if transformed.get("type") == "object":
            return convert(tool)
    _logger.warning("The model gets no schema for the tool %r.", tool.name)
    return {"type": "object", "properties": {}}
