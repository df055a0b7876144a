"""Where the words for a model come from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any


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
