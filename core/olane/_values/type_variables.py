"""The type variables that have a default, which `typing` gives only from Python 3.13 on."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Mapping
    from types import UnionType
    from typing import TypeAlias, _SpecialForm

    from typing_extensions import TypeVar

    Output = TypeVar("Output", default=Any)
    Output_co = TypeVar("Output_co", default=Any, covariant=True)
    Deps = TypeVar("Deps", default=Any, covariant=True)
    # A class, any other type hint, or a JSON Schema.
    OutputForm: TypeAlias = type[Output] | UnionType | _SpecialForm | Mapping[str, Any] | None
else:
    from typing import TypeVar

    Output = TypeVar("Output")
    Output_co = TypeVar("Output_co", covariant=True)
    Deps = TypeVar("Deps", covariant=True)
