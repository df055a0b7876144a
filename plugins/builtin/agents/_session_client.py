"""What a session can do, the same through MCP and on the command line."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from attrs import evolve, frozen

from olane import ErrorCode, OlaneError
from olane.plugins.agents import _framing, _scripts
from olane.plugins.agents._broker import EVERYONE, Broker
from olane.plugins.agents._reports import Mail, Receipt, Session, letter

_POLL_SECONDS = 0.1


class Result(NamedTuple):
    """Once the text is handed over, `shows` count as shown, or as acknowledged if `is_answer`."""

    data: Any
    text: str
    shows: tuple[str, ...] = ()
    is_answer: bool = False


@frozen
class SessionClient:
    broker: Broker
    me: Session
    by_name: bool = False
    """The session was chosen with `--as`."""
    onlooker: bool = False
    """Someone else is reading this session's mail, so the session has still to be shown it."""

    def peers(self) -> Result:
        everyone = self.broker.sessions()
        others = [s for s in everyone if s.address != self.me.address and s.status != "gone"]
        return Result(None, _framing.render("sessions", me=self.me, others=others))

    def send(self, to: str, text: str, id: str | None) -> Result:
        if to.lower() != EVERYONE:
            return _sent(self.broker.send(self.me.address, to, text, id=id))
        repo = None if self.me.repo else str(Path.cwd())
        receipts = self.broker.broadcast(self.me.address, text, repo=repo, id=id)
        return Result([r.as_json() for r in receipts], "\n".join(r.note for r in receipts))

    def reply(self, message_id: str, text: str, id: str | None = None) -> Result:
        return _sent(self.broker.reply(self.me.address, message_id, text, id=id))

    def inbox(self) -> Result:
        found = self.broker.inbox(self.me.address, limit=_framing.MOST_MESSAGES)
        if not found:
            return Result([], f"No mail for {self.me.name}.")
        unread = self.broker.session(self.me.address).unread
        return self._page(found, max(unread, len(found)))

    def read(self, message_id: str, offset: int = 0) -> Result:
        mail = self.broker.message(message_id, self.me.address)
        if not 0 <= offset < len(mail.text):
            message = f"The offset must be from 0 to {len(mail.text) - 1}, got {offset}."
            raise OlaneError(message, ErrorCode.INVALID_PARAMETERS)
        if mail.message.to == self.me.address:
            return self._single(mail, offset)
        state = f"Your message {mail.id} to {mail.recipient_name} is {mail.state}."
        reply = self.broker.answer_to(mail.id)
        return Result(mail.as_json(), state + (f" The reply is {reply.id}." if reply else ""))

    def acknowledge(self, message_ids: list[str]) -> Result:
        self.broker.acknowledge(self.me.address, message_ids)
        return Result({"acknowledged": message_ids}, f"Acknowledged {len(message_ids)}.")

    async def ask(self, to: str, text: str, seconds: float, id: str | None = None) -> Result:
        if to.lower() == EVERYONE:
            raise OlaneError("ask takes one session. Use send for all.", ErrorCode.INVALID_ACTION)
        if (await asyncio.to_thread(self.broker.session, to)).address == self.me.address:
            message = f"{to!r} is you, so nobody else would reply. Ask another session."
            raise OlaneError(message, ErrorCode.INVALID_ACTION)
        receipt = await asyncio.to_thread(
            self.broker.send, self.me.address, to, text, id=id, metadata={"awaitsReply": True}
        )
        waits = receipt.expect != "resume"
        if waits and (reply := await self.reply_within(receipt.mail.id, seconds)):
            return reply
        now = evolve(receipt, mail=await asyncio.to_thread(self.broker.message, receipt.mail.id))
        now = now if now.mail.state == "queued" else evolve(now, expect="has_it")
        return Result(now.as_json(), _framing.render("unanswered", note=now.note))

    async def reply_within(self, message_id: str, seconds: float | None) -> Result | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    if reply := await asyncio.to_thread(self.broker.answer_to, message_id):
                        taken = evolve(reply, state="acknowledged")
                        return self._single(taken)._replace(is_answer=True)
                    await asyncio.sleep(_POLL_SECONDS)
        return None

    def handed_over(self, result: Result) -> None:
        if result.is_answer:
            self.broker.acknowledge(self.me.address, result.shows)
        elif result.shows and not self.onlooker:
            self.broker.mark_shown(self.me.address, result.shows)

    def _single(self, mail: Mail, offset: int = 0) -> Result:
        return self._page([mail], 1, offset)._replace(data=mail.as_json())

    def _page(self, found: list[Mail], total: int, offset: int = 0) -> Result:
        text, shown = _framing.frame(
            [letter(mail) for mail in found],
            total,
            _scripts.olane_command(self.broker.home),
            acting_as=self.me.name if self.by_name else "",
            offset=offset,
        )
        return Result(None, text, tuple(shown))


def _sent(receipt: Receipt) -> Result:
    return Result(receipt.as_json(), receipt.note)
