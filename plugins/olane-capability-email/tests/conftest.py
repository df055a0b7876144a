import email
import email.policy
import os
import socket
import ssl

import pytest
import trustme
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

PASSWORD = "pw 4e1c"


@pytest.fixture(autouse=True)
def olane_home(tmp_path, monkeypatch):
    """No test sees the settings or the state of the person who runs it."""
    for name in [name for name in os.environ if name.startswith(("OLANE_", "CLAUDE", "CODEX_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OLANE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


class Mailbox:
    """What a server took. `on_mail` runs once it has a mail, and may give another reply."""

    def __init__(self):
        self.envelopes, self.logins = [], 0
        self.on_mail = lambda server: None

    def authenticate(self, server, session, envelope, mechanism, given):
        self.logins += 1
        if (given.login, given.password) == (b"lanes", PASSWORD.encode()):
            return AuthResult(success=True)
        return AuthResult(
            success=False, handled=False, message=f"535 Not {given.password.decode()}"
        )

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("nobody@"):
            return "550 No such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.envelopes.append(envelope)
        return self.on_mail(server) or "250 OK"

    def only(self):
        (envelope,) = self.envelopes
        return email.message_from_bytes(envelope.content, policy=email.policy.default)


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Start a real SMTP server on loopback, and point the environment at it."""
    running = []

    def serve(security="starttls", certified_as="127.0.0.1", **settings):
        authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert(certified_as).configure_cert(context)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        mailbox = Mailbox()
        options = {
            "starttls": {"tls_context": context, "require_starttls": True, "auth_required": True},
            "tls": {"ssl_context": context, "auth_require_tls": False},
            "none": {"auth_require_tls": False},
        }[security]
        controller = Controller(
            mailbox,
            "127.0.0.1",
            port,
            ready_timeout=60,
            server_hostname="test",
            authenticator=mailbox.authenticate,
            **options,
        )
        controller.start()
        running.append(controller)
        given = {"HOST": "127.0.0.1", "PORT": port, "SECURITY": security, "USER": "lanes"}
        given |= {
            "PASSWORD": PASSWORD,
            "SENDER": "lanes@example.com",
            "CA_FILE": tmp_path / "ca.pem",
        }
        for name, value in (given | settings).items():
            monkeypatch.setenv(f"OLANE_SMTP_{name}", str(value))
        return mailbox

    yield serve
    for controller in running:
        controller.stop()
