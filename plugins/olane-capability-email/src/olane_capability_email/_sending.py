"""One SMTP conversation. It ends as sent, as not sent, or as nobody knows."""

import base64
import re
import smtplib
import ssl
from contextlib import ExitStack, suppress
from email import policy
from email.header import Header
from email.mime.text import MIMEText
from email.utils import formataddr, formatdate

from olane import ErrorCode, OlaneError, UnknownOutcomeError
from olane_capability_email._mail import Mail
from olane_capability_email._settings import Smtp


def send(smtp: Smtp, mail: Mail, key: str) -> str:
    """Returns the Message-ID. It comes from `key`, so a mail that is sent again has the same."""
    domain = smtp.sender.partition("@")[2]
    message_id = f"<{key}@{domain}>"
    message = _compose(smtp, mail, message_id)
    handed_over = False
    try:
        with ExitStack() as stack:
            server = _connect(smtp, domain, stack)
            _expect(server.mail(smtp.sender), "the sender")
            # `sendmail` would go on without a refused recipient. What was approved is all or none.
            for address in mail.recipients:
                _expect(server.rcpt(address), address)
            handed_over = True
            _expect(server.data(message), "the mail")
            with suppress(OSError):  # the mail is accepted, whatever happens now
                server.quit()
            return message_id
    except (OSError, UnicodeError) as error:  # smtplib's and ssl's own errors are OSErrors
        why, refused = _explain(error, smtp), 400 <= getattr(error, "smtp_code", 0) < 600
    if handed_over and not refused:
        raise UnknownOutcomeError(f"The mail {message_id} may have been sent. {why}")
    raise OlaneError(f"No mail was sent. {why}", ErrorCode.SEND_FAILED)


def _compose(smtp: Smtp, mail: Mail, message_id: str) -> bytes:
    # The newer EmailMessage decodes "=?utf-8?...?=" in a header that it is given, so the mail would
    # differ from what was approved. The body goes as base64, where no line can end the mail early.
    message = MIMEText(re.sub(r"\r\n|\r|\n", "\r\n", mail.body), "plain", "utf-8")
    is_plain = mail.subject.isascii() and "=?" not in mail.subject
    message["Subject"] = mail.subject if is_plain else Header(mail.subject, "utf-8").encode()
    message["From"] = formataddr((smtp.sender_name, smtp.sender))
    message["To"] = ",\n ".join(mail.to)
    if mail.cc:
        message["Cc"] = ",\n ".join(mail.cc)
    message["Date"] = formatdate(localtime=True)
    message["Message-ID"] = message_id
    message["Auto-Submitted"] = "auto-generated"  # so that no auto-reply answers it
    return message.as_bytes(policy=policy.compat32.clone(linesep="\r\n", max_line_length=0))


def _connect(smtp: Smtp, domain: str, stack: ExitStack) -> smtplib.SMTP:
    try:
        context = ssl.create_default_context(cafile=smtp.ca_file or None)
    except OSError as error:
        raise OSError(f"OLANE_SMTP_CA_FILE cannot be used: {error}") from error
    server = (
        smtplib.SMTP_SSL(*smtp.endpoint, domain, timeout=smtp.timeout, context=context)
        if smtp.protection == "tls"
        else smtplib.SMTP(*smtp.endpoint, domain, timeout=smtp.timeout)
    )
    stack.callback(server.close)
    if smtp.protection == "starttls":
        server.starttls(context=context)  # raises if the server does not offer it
    server.ehlo_or_helo_if_needed()
    if smtp.user:
        server.login(smtp.user, smtp.password)
    return server


def _expect(reply: tuple[int, bytes], what: str) -> None:
    code, words = reply
    if not 200 <= code < 300:
        raise smtplib.SMTPResponseException(code, words + f" (for {what})".encode())


def _explain(error: Exception, smtp: Smtp) -> str:
    text = str(error) or type(error).__name__
    if isinstance(error, smtplib.SMTPResponseException):
        said = error.smtp_error
        said = said.decode(errors="replace") if isinstance(said, bytes) else said
        text = f"{error.smtp_code} {said}"
    if isinstance(error, smtplib.SMTPAuthenticationError):
        text += " (check OLANE_SMTP_USER and OLANE_SMTP_PASSWORD)"
    # This text is journalled and shown to the model, and a server may repeat what it was sent.
    for secret in (f"\0{smtp.user}\0{smtp.password}", smtp.password) if smtp.password else ():
        for spelling in (base64.b64encode(secret.encode()).decode(), secret):
            text = text.replace(spelling, "[password]")
    return "{}:{}: {}.".format(*smtp.endpoint, text.removesuffix("."))
