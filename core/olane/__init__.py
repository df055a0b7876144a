import pluggy

from olane._errors import ErrorCode, ModelError, OlaneError
from olane._model import Answer, Conversation, Delta, Model

hookimpl = pluggy.HookimplMarker("olane")
