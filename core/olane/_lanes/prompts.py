"""Where the words for a model come from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import frozen

from olane._values.errors import ErrorCode, OlaneError


class PromptLoader(ABC):
    """A lane asks its own loader, its node's, its host's and the default, until one answers."""

    @abstractmethod
    async def load_prompt_for_type(
        self, type: str, params: Mapping[str, Any] | None = None, provider: str | None = None
    ) -> str | None:
        """The instructions for a capability, such as `evaluate`, under a provider's model."""

    async def load_message(
        self, name: str, params: Mapping[str, Any], provider: str | None = None
    ) -> str | None:
        """Any other text for the model, such as the message that carries the intent."""
        return None


@frozen
class Prompts:
    """One lane's loaders, in order."""

    _loaders: Sequence[PromptLoader]
    _provider: str

    async def for_type(self, type: str, /, **params: Any) -> str:
        for loader in self._loaders:
            if (
                text := await loader.load_prompt_for_type(type, params, self._provider)
            ) is not None:
                return text
        raise _missing(type)

    async def message(self, name: str, default: str = "", /, **params: Any) -> str:
        for loader in self._loaders:
            if text := await loader.load_message(name, params, self._provider):
                return text
        if not default:
            raise _missing(name)
        return default


def _missing(name: str) -> OlaneError:
    return OlaneError(f"No prompt loader has a text for {name!r}.", ErrorCode.NOT_CONFIGURED)
