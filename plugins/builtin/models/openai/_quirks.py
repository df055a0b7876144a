"""Rules that only some servers have, and the words by which they make them known."""

import re
from enum import Enum

_UNWANTED = r"unsupported|not (permitted|allowed)|unknown|unrecognized|forbidden"


class Quirk(Enum):
    NO_USER_AFTER_TOOL = r"role .{0,2}user.{0,2} after role .{0,2}tool"  # Mistral
    REASONING_IN_EVERY_TURN = r"reasoning_content.*(passed back|missing)|missing.*reasoning_content"
    SIGNATURE_ON_EVERY_TURN = r"missing.*thought.?signature"  # Gemini
    NO_REASONING = rf"^(?=.*messages)(?=.*\breasoning(_content)?\b).*({_UNWANTED})"
    NO_STREAM_OPTIONS = rf"^(?=.*stream_options).*({_UNWANTED})"
    NO_ENCRYPTED_REASONING = r"encrypted content is not supported"  # a model that never reasons

    def is_named_in(self, complaint: str) -> bool:
        return bool(re.search(self.value, complaint, re.IGNORECASE))
