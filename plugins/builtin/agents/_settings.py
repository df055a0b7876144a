"""Other programs' settings files: change our part, and keep the rest as it was."""

import copy
import json
import os
import re
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from olane import ErrorCode, OlaneError
from olane.plugins.mcp.settings import without_repeats

_BOM = "\ufeff"


class SettingsFile:
    """Change `data`, then `save`. A `.toml` file can have only the table at `own_table` changed."""

    def __init__(self, path: Path, own_table: tuple[str, ...] = ()) -> None:
        self.path, self._own_table = path, own_table
        try:
            raw = path.read_bytes().decode() if path.exists() else ""
            self._bom = _BOM if raw.startswith(_BOM) else ""
            self._newline = "\r\n" if "\r\n" in raw else "\n"
            self._text = raw.removeprefix(_BOM)
            self._before = self._parse(self._text)
        except UnicodeDecodeError as error:
            raise self.refusal(f"it is not UTF-8 (byte {error.start})") from error
        except (OSError, ValueError) as error:
            raise self.refusal(str(error)) from error
        self.data: dict[str, Any] = copy.deepcopy(self._before)

    def refusal(self, cause: str) -> OlaneError:
        message = f"{self.path} was left as it is: {cause.removesuffix('.')}. Fix it and try again."
        return OlaneError(message, ErrorCode.NOT_CONFIGURED)

    def section(self, name: str) -> dict[str, Any]:
        """A copy of a top-level object, to change and `put` back."""
        if not isinstance(found := self.data.get(name, {}), dict):
            raise self.refusal(f"{name!r} is not an object")
        return copy.deepcopy(found)

    def put(self, name: str, section: dict[str, Any]) -> None:
        if section:
            self.data[name] = section
        elif self.data.get(name):
            del self.data[name]

    @property
    def changed(self) -> bool:
        return bool(self.data != self._before)

    def new_text(self) -> str:
        return self._new_toml() if self.path.suffix == ".toml" else self._new_json()

    def save(self) -> None:
        """In one step, through any symlink, and with the mode that the file had."""
        text, target = self.new_text(), self.path.resolve()
        try:
            if not text.strip() and not self.path.is_symlink():
                return target.unlink()
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                with (draft := Path(folder, target.name)).open("wb") as file:
                    file.write((self._bom + text).encode(errors="backslashreplace"))
                    file.flush()
                    os.fsync(file.fileno())
                draft.chmod(target.stat().st_mode if target.exists() else 0o600)
                draft.replace(target)
        except OSError as error:
            raise self.refusal(str(error)) from error

    def _parse(self, text: str) -> dict[str, Any]:
        if self.path.suffix == ".toml":
            return tomllib.loads(text)
        data = json.loads(text if text.strip() else "{}", object_pairs_hook=without_repeats)
        if not isinstance(data, dict):
            raise ValueError("it does not hold a JSON object")
        return data

    def _new_json(self) -> str:
        if not (self.data or self.path.is_symlink()):
            return ""
        indented = re.search(r"^[ \t]+(?=\S)", self._text, re.MULTILINE)
        text = json.dumps(self.data, indent=indented[0] if indented else 2, ensure_ascii=False)
        ending = "\n" if self._text.endswith("\n") or not self._text else ""
        return (text + ending).replace("\n", self._newline)

    def _new_toml(self) -> str:
        """Edited as text to keep the comments, and then parsed to prove that nothing else moved."""
        parent, name = self._own_table
        header = rf"""[ \t]*\[\s*{parent}\s*\.\s*["']?{name}["']?\s*[.\]]"""
        body = r".*\n?(?:(?:[ \t\r]*(?:#.*)?\n)*[ \t]*[^\s#\[].*\n?)*"
        text = re.sub(rf"(?m)(?:^\r?\n)?^{header}{body}", "", self._text)
        if table := self.data.get(parent, {}).get(name):
            lines = [f"[{parent}.{name}]", *_toml_lines(table), ""]
            gap = self._newline * (1 if text.endswith("\n") else 2) if text else ""
            text += gap + self._newline.join(lines)
        try:
            after = tomllib.loads(text)
        except tomllib.TOMLDecodeError:
            after = None
        if after is None or {parent: {}} | after != {parent: {}} | self.data:
            raise self.refusal(f"{parent!r} is not written as [{parent}.NAME] tables")
        return text


def _toml_lines(table: dict[str, Any], prefix: str = "") -> list[str]:
    lines = []
    for key, value in table.items():
        name = prefix + (key if re.fullmatch(r"[\w-]+", key, re.ASCII) else json.dumps(key))
        if isinstance(value, dict) and value:
            lines += _toml_lines(value, f"{name}.")
        else:
            lines.append(f"{name} = {json.dumps(value, ensure_ascii=False)}")
    return lines
