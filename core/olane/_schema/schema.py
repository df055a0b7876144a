"""Strict checking of JSON values, with errors that a model can act on."""

import itertools
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from typing import Any

from olane._schema.hints import Compiler, JsonSchema, validator
from olane._schema.json import load_payload, to_json, to_jsonable
from olane._values.errors import ErrorCode, OlaneError, did_you_mean


class Schema:
    """A JSON Schema, and the way from a value that meets it to Python's types.

    `validators` names the code in those types that can refuse a value which meets the schema.
    """

    def __init__(
        self,
        schema: JsonSchema,
        convert: Callable[[Any], Any] = lambda value: value,
        formats: bool = False,
        validators: tuple[str, ...] = (),
    ) -> None:
        self.validators = validators
        self.formats = formats
        self.schema = schema
        self.convert = convert

    @classmethod
    def of(cls, source: Any, *, formats: bool = False) -> "Schema":
        """The schema of a type hint, or of a JSON Schema. Raises `TypeError` for a bad one.

        With `formats`, a schema's `format` is enforced too, as a type's conversion would.
        """
        if not isinstance(source, Mapping):
            return _of_hint(source, repr(source))
        made = cls(to_jsonable(source), formats=formats)
        try:
            made.validator  # noqa: B018
        except ValueError as error:
            raise TypeError(f"the schema is not valid: {str(error).splitlines()[0]}") from error
        return made

    def checks_the_same_as(self, text: str) -> bool:
        """Whether a recorded schema is this one, apart from their descriptions."""
        if text == self.text:
            return True
        return bool(_without_prose(load_payload(text)) == _without_prose(self.schema))

    @cached_property
    def text(self) -> str:
        return to_json(self.schema)

    @cached_property
    def validator(self) -> Any:
        return validator(self.schema, formats=self.formats)

    def parse(self, value: Any, name: str) -> Any:
        """Check a value and convert it. Errors speak of it as the arguments of `name`."""
        only_missing = False
        try:
            if self.validator.is_valid(value):
                return self.convert(value)
            errors = list(itertools.islice(self.validator.iter_errors(value), 5))
            problems = " ".join(self._explain(error) for error in errors)
            only_missing = all(error.kind.name == "required" for error in errors)
        except Exception as error:  # a user's validator may raise anything
            problems = str(error)[:500]
            problems += "" if problems.endswith((".", "?")) else "."
        code = ErrorCode.MISSING_PARAMETERS if only_missing else ErrorCode.INVALID_PARAMETERS
        raise OlaneError(f"{name}(): {problems}", code)

    def _explain(self, error: Any) -> str:
        kind, facts = error.kind.name, error.kind.as_dict()
        path = [str(part)[:100] for part in error.instance_path]
        subject = repr(".".join(path)) if path else "the input"
        got = to_json(error.instance)
        got = got if len(got) <= 80 else f"{got[:77]}..."
        if kind == "required":
            return f"{'.'.join([*path, facts['property']])!r} is missing."
        if kind == "additionalProperties":
            known = self._properties_at(error.schema_path[:-1])
            return " ".join(
                f"{'.'.join([*path, name[:100]])!r} is not expected.{did_you_mean(name, known)}"
                for name in facts["unexpected"][:5]
            )
        if kind == "enum":
            return f"{subject} must be one of {to_json(facts['options'])[:500]}, got {got}."
        causes = [branch[0] for branch in facts["context"]] if kind == "anyOf" else [error]
        fitting = [
            c for c in causes if c.kind.name != "type" or c.instance_path != error.instance_path
        ]
        if not fitting:
            names = [name for cause in causes for name in cause.kind.as_dict()["types"]]
            return f"{subject} must be {' or '.join(map(_with_article, names))}, got {got}."
        if kind == "anyOf":
            return self._explain(fitting[0])
        return f"{subject} is not valid: {error.message[-300:]}."

    def _properties_at(self, path: list[Any]) -> list[str]:
        part: Any = self.schema
        try:
            for step in path:
                part = part[step]
            return list(part["properties"])
        except (LookupError, TypeError):
            return []


@lru_cache(maxsize=256)
def _of_hint(hint: Any, _spelling: str) -> Schema:
    # Unions compare equal in any order, so the spelling is part of the key.
    compiler = Compiler()
    schema, convert = compiler.compile(hint)
    return Schema(compiler.rooted(schema), convert, validators=tuple(sorted(compiler.validators)))


def _without_prose(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_without_prose(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_prose(part)
        for key, part in schema.items()
        if not (key == "description" and isinstance(part, str))
    }


def _with_article(kind: str) -> str:
    return kind if kind == "null" else f"{'an' if kind[0] in 'aio' else 'a'} {kind}"
