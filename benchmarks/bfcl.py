"""Tools and cases from the Berkeley Function Calling Leaderboard (BFCL).

The data is the Gorilla team's, at UC Berkeley, under the Apache-2.0 licence. It is read from
their `bfcl-eval` wheel, which pip fetches once into the user's cache folder.
"""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

VERSION = "2026.3.23"

_TYPES = {
    "dict": "object",
    "hashmap": "object",
    "tuple": "array",
    "arraylist": "array",
    "float": "number",
    "double": "number",
    "long": "integer",
    "char": "string",
}


def load_cases(category: str) -> list[dict[str, Any]]:
    """The cases of a category such as "simple_python", "multiple" or "irrelevance".

    Each has an `id`, `messages` (its first turn), `tools`, and `expected`: a list of calls, each
    `{name: {parameter: [accepted values]}}`, where "" means that the parameter may be left out.
    """
    name = f"BFCL_v4_{category}.json"
    with zipfile.ZipFile(_wheel()) as wheel:
        data = zipfile.Path(wheel, "bfcl_eval/data/")
        answers = data / "possible_answer" / name
        rows = _rows(answers) if answers.exists() else []
        expected = {row["id"]: row["ground_truth"] for row in rows}
        return [
            {
                "id": row["id"],
                "messages": row["question"][0],
                "tools": [_tool(function) for function in row.get("function", [])],
                "expected": expected.get(row["id"], []),
            }
            for row in _rows(data / name)
        ]


def distinct_tools() -> list[dict[str, Any]]:
    """Every distinct tool in the data, as `name`, `description` and `parameters`."""
    functions = []
    with zipfile.ZipFile(_wheel()) as wheel:
        data = zipfile.Path(wheel, "bfcl_eval/data/")
        for file in data.iterdir():
            # The format_sensitivity file only lists the ids of other cases.
            if file.is_file() and file.suffix == ".json" and "format" not in file.name:
                functions += [each for row in _rows(file) for each in row.get("function", [])]
        for file in (data / "multi_turn_func_doc").iterdir():
            functions += _rows(file)
    distinct = {json.dumps(function, sort_keys=True): function for function in functions}
    return [_tool(distinct[key]) for key in sorted(distinct)]


def _tool(function: dict[str, Any]) -> dict[str, Any]:
    return {
        "name": function["name"],
        "description": function["description"],
        "parameters": _schema(function["parameters"]),
    }


def _schema(source: dict[str, Any]) -> dict[str, Any]:
    """BFCL names types as Python, Java and JavaScript do."""
    schema = dict(source)
    kind = schema.get("type", "").lower()
    if kind in ("", "any"):
        schema.pop("type", None)
    else:
        schema["type"] = _TYPES.get(kind, kind)
    if "properties" in schema:
        schema["properties"] = {key: _schema(each) for key, each in schema["properties"].items()}
    if "items" in schema:
        schema["items"] = _schema(schema["items"])
    return schema


def _rows(file: zipfile.Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]


def _wheel() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "olane-benchmarks"
    wheel = cache / f"bfcl_eval-{VERSION}-py3-none-any.whl"
    if not wheel.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            subprocess.run([*pip, "--dest", folder, f"bfcl-eval=={VERSION}"], check=True)
            Path(folder, wheel.name).replace(wheel)
    return wheel
