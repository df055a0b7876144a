"""The Jinja2 prompt loader."""

import os
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

import olane.prompts
from olane import ErrorCode, OlaneError, PromptLoader, hookimpl
from olane.kit import redacted_message

__all__ = ["JinjaPromptLoader"]


class JinjaPromptLoader(PromptLoader):
    """The built-in templates, each of which a file of the same name in `folder` overrides.

    `NAME.PROVIDER.j2` is preferred to `NAME.j2` under that provider's models.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self._own = {} if folder is None else _read_overrides(Path(folder).expanduser())
        self._templates: dict[tuple[str, str | None], Any] = {}

    @cached_property
    def _environment(self) -> Any:
        import jinja2

        built_in = jinja2.FileSystemLoader(olane.prompts.__path__)
        return jinja2.Environment(
            loader=jinja2.ChoiceLoader([jinja2.DictLoader(self._own), built_in]),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )

    async def load_prompt_for_type(
        self, type: str, params: Mapping[str, Any] | None = None, provider: str | None = None
    ) -> str | None:
        return self._render(type, params or {}, provider)

    async def load_message(
        self, name: str, params: Mapping[str, Any], provider: str | None = None
    ) -> str | None:
        return self._render(f"messages/{name}", params, provider)

    def _render(self, name: str, params: Mapping[str, Any], provider: str | None) -> str | None:
        try:
            if (name, provider) not in self._templates:
                self._templates[name, provider] = self._load(name, provider)
            found = self._templates[name, provider]
            return (
                found if found is None or type(found) is str else found.render(params).rstrip("\n")
            )
        except Exception as error:  # a template can raise anything
            line = f", line {error.lineno}" if hasattr(error, "lineno") else ""
            message = f"The template {name}.j2{line} is wrong: {redacted_message(error)}"
            raise OlaneError(message, ErrorCode.NOT_CONFIGURED) from error

    def _load(self, name: str, provider: str | None) -> Any:
        """A template; or its text, if that is always the same; or None if there is none."""
        import jinja2

        environment = self._environment
        try:
            template = environment.select_template([f"{name}.{provider}.j2", f"{name}.j2"])
        except jinja2.TemplatesNotFound:
            return None
        source = environment.loader.get_source(environment, template.name)[0]
        template.globals = dict(template.globals)  # a ChainMap doubles the cost of a render
        return template if "{" in source else template.render().rstrip("\n")


def _read_overrides(folder: Path) -> dict[str, str]:
    if not folder.is_dir():
        raise OlaneError(f"There is no folder of prompts at {folder}.", ErrorCode.NOT_CONFIGURED)
    root = Path(olane.prompts.__path__[0])
    known = {
        path.stem: _name(path, root)
        for glob in ("messages/**/*.j2", "*.j2")
        for path in root.glob(glob)
    }
    found = {}
    for path in sorted(folder.rglob("*")):
        name = _name(path, folder)
        if not path.is_file() or "/." in f"/{name}":
            continue
        stem = path.name.lower().partition(".")[0]
        if name.endswith(".j2") and known.get(stem) == f"{name.partition('.')[0]}.j2":
            found[name] = _read(path)
        elif near := get_close_matches(stem, known, n=1, cutoff=0.85):
            # A misnamed or misplaced file would otherwise be ignored in silence.
            message = f"{path} overrides no template. Did you mean {known[near[0]]}?"
            raise OlaneError(message, ErrorCode.NOT_CONFIGURED)
        elif name.endswith(".j2"):
            found[name] = _read(path)
    return found


def _name(path: Path, root: Path) -> str:
    return path.relative_to(root).as_posix().lower()


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        message = f"{path} is not UTF-8 (byte {error.start}). Save it as UTF-8."
        raise OlaneError(message, ErrorCode.NOT_CONFIGURED) from error


@hookimpl
def olane_prompt_loader() -> PromptLoader:
    return JinjaPromptLoader()
