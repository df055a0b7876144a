"""The model's arguments. They are checked before anyone is asked to approve them."""

import re
import unicodedata

from attrs import Factory, frozen

_MAX_RECIPIENTS = 100  # the most that every server must take
_MAX_SUBJECT = 900
# Narrower than the standard. Quotes, comments, groups, encoded words and the routes "a%b@c" and
# "a!b@c" each let an address reach someone other than whom the approver reads.
_WORD, _LABEL = r"[A-Za-z0-9_'+=#$&~/-]+", r"[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?"
_ADDRESS = re.compile(rf"(?!-){_WORD}(?:\.{_WORD})*@{_LABEL}(?:\.{_LABEL})*")


def is_address(text: str) -> bool:
    return len(text) <= 254 and bool(_ADDRESS.fullmatch(text))


def is_one_line(text: str) -> bool:
    return not any(unicodedata.category(each) in ("Cc", "Cs", "Zl", "Zp") for each in text)


@frozen
class Mail:
    to: list[str]
    subject: str
    body: str
    cc: list[str] = Factory(list)

    def __attrs_post_init__(self) -> None:
        if not self.to or len(self.to) + len(self.cc) > _MAX_RECIPIENTS:
            raise ValueError(
                f"give at least 1 address in 'to', and {_MAX_RECIPIENTS} at most in all"
            )
        for address in self.recipients:
            if not is_address(address):
                raise ValueError(
                    f"{address!r:.100} is not one bare address in ASCII, as a@b.org is"
                )
        if len(self.subject) > _MAX_SUBJECT or not is_one_line(self.subject):
            raise ValueError(f"'subject' must be one line of at most {_MAX_SUBJECT} characters")

    @property
    def recipients(self) -> list[str]:
        return list(dict.fromkeys([*self.to, *self.cc]))
