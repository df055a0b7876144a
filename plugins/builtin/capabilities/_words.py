"""The words of a text, for ranking."""

import re

_CAMEL = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
# Scripts that are written without spaces count a character as a word. Compiled on first use.
_WORD = r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+"
_COMMON = (
    " a an and are as at be by can could do for from i in is it me my of on or please"
    " that the this to want what will with would you your "
)


def words(text: str) -> list[str]:
    found = re.findall(_WORD, _CAMEL.sub(" ", text).casefold())
    return [word for word in found if f" {word} " not in _COMMON]
