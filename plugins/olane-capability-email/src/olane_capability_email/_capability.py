"""What a lane sees."""

import asyncio
from importlib.resources import files

from olane import Call, Capability, CapabilityResult, ErrorCode, OlaneError
from olane.kit import Draft
from olane_capability_email._mail import Mail
from olane_capability_email._settings import Smtp


class SendEmail(Capability):
    """It is neither `read_only` nor `idempotent`, so Olane never runs it twice unasked."""

    type = "send_email"
    parameters = Mail
    requires_approval = True

    def __init__(self, smtp: Smtp | None) -> None:
        self._smtp = smtp
        self.description = (files(__package__) / "description.txt").read_text("utf-8").strip()

    async def prepare(self, call: Call, draft: Draft) -> bool:
        return self._smtp is not None

    async def run(self, call: Call) -> CapabilityResult:
        if self._smtp is None:  # the lane began in a process that had the settings
            message = "No mail was sent: OLANE_SMTP_HOST is not set."
            raise OlaneError(message, ErrorCode.NOT_CONFIGURED)
        # Every host loads this plugin, and few send mail.
        from olane_capability_email._sending import send

        mail: Mail = call.config
        message_id = await asyncio.to_thread(send, self._smtp, mail, call.idempotency_key)
        return CapabilityResult(result={"sent_to": mail.recipients, "message_id": message_id})
