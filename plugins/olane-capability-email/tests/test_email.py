"""Mail from a lane, through a real SMTP server."""

import os
import time

import pytest

from olane import Host, LaneNode, LaneStatus, OlaneError
from olane.plugins.policy import PatternPolicy
from olane.testing import ScriptedModel
from olane_capability_email import SendEmail, Smtp

MAIL = {"to": ["team@example.com"], "subject": "Status", "body": "All is well.\n"}
ALLOW = PatternPolicy(allow="o://capabilities/send_email")


def host_that_sends(mail=MAIL, **options):
    return Host(model=ScriptedModel([[("send_email", mail)], "Done."]), **options)


async def begin(host):
    return await (await host.start(LaneNode("o://agent"))).run("Tell the team.")


async def send(**changes):
    """Run a lane that needs no approval. Returns what its model was told."""
    async with host_that_sends(MAIL | changes, plugins=[ALLOW]) as host:
        return told(await begin(host))


def told(lane):
    (call,) = (call for call in lane.state.calls.values() if call.name == "send_email")
    return call.result.error or call.result.value


@pytest.mark.parametrize("security", ["starttls", "tls", "none"])
async def test_a_mail_goes_out_once_it_is_approved(serve, security):
    mailbox = serve(security, SENDER_NAME="Bücher, Ltd")
    async with host_that_sends(MAIL | {"cc": ["a@example.com", "team@example.com"]}) as host:
        lane = await begin(host)
        assert ([wait.kind for wait in lane.waiting_on], mailbox.logins) == (["approval"], 0)
        await lane.approve()
        assert (await lane.wait()).result == "Done."
    mail = mailbox.only()
    assert mailbox.envelopes[0].rcpt_tos == ["team@example.com", "a@example.com"]
    assert mail["From"] == '"Bücher, Ltd" <lanes@example.com>'
    assert (mail["Subject"], mail.get_content()) == ("Status", "All is well.\r\n")
    assert mail["Message-ID"] in told(lane)


async def test_a_denied_mail_does_not(serve):
    mailbox = serve()
    async with host_that_sends() as host:
        lane = await begin(host)
        await lane.deny()
        assert "not approved" in told(await lane.wait())
    assert mailbox.logins == 0


async def test_with_no_server_set_up_the_model_is_not_offered_it():
    async with host_that_sends() as host:
        assert "send_email" in host.capabilities
        assert "send_email" not in (await begin(host)).state.tools


async def test_the_settings_can_be_given_in_code(serve):
    mailbox = serve("none")
    smtp = Smtp(
        host="127.0.0.1", port=int(os.environ["OLANE_SMTP_PORT"]), security="none", sender="a@b.org"
    )
    async with host_that_sends(
        plugins=[SendEmail(smtp), ALLOW], disable="capability.email"
    ) as host:
        await begin(host)
    assert mailbox.only()["From"] == "a@b.org"


@pytest.mark.parametrize(
    "changes",
    [
        {"to": ["a@example.com\r\nRCPT TO:<b@example.org>"]},
        {"to": ["a@example.com\n"]},
        {"to": ["a@example.com, b@example.org"]},
        {"to": ["a@example.com <b@example.org>"]},
        {"to": ['"a@example.com"@example.org']},
        {"to": ["b%example.org@example.com"]},
        {"to": ["example.org!b@example.com"]},
        {"to": ["=?utf-8?q?b=40example.org=2C?=a@example.com"]},
        {"to": ["a@ex\u0430mple.com"]},
        {"to": []},
        {"to": [f"a{number}@example.com" for number in range(101)]},
        {"cc": ["group:b@example.org;"]},
        {"bcc": ["b@example.org"]},
        {"sender": "b@example.org"},
        {"subject": "Hi\nBcc: b@example.org"},
        {"subject": "Hi\u2028Bcc: b@example.org"},
        {"subject": "x" * 901},
    ],
    ids=lambda changes: ascii(changes)[:50],
)
async def test_a_second_header_or_recipient_is_refused_before_any_approval(serve, changes):
    mailbox = serve()
    async with host_that_sends(MAIL | changes) as host:
        lane = await begin(host)
    assert (lane.status, mailbox.logins) == (LaneStatus.COMPLETED, 0)
    assert told(lane).startswith("send_email(): ")


@pytest.mark.parametrize(
    "subject",
    ["=?utf-8?q?Hi=0ABcc:_b@example.org?=", "Grüße 🎉 " * 99 + "!", "x" * 900, ""],
    ids=["encoded word", "long", "long word", "empty"],
)
async def test_text_arrives_as_it_was_approved(serve, subject):
    mailbox = serve()
    body = "Bcc: b@example.org\r\n.\r\nMAIL FROM:<b@example.org>\r\n\0é" + "x" * 5000
    await send(subject=subject, body=body)
    assert (mailbox.only()["Subject"], mailbox.only().get_content()) == (subject, body)
    assert (mailbox.only()["Bcc"], mailbox.envelopes[0].rcpt_tos) == (None, MAIL["to"])


async def test_half_a_surrogate_pair_arrives_as_its_escape(serve):
    mailbox = serve()
    await send(body="cut \ud83d")
    assert mailbox.only().get_content() == "cut \\ud83d"


async def test_a_hundred_recipients_fit(serve):
    mailbox, to = serve(), [f"o'member+{number}@lists.example.com" for number in range(100)]
    await send(to=to)
    assert [each.addr_spec for each in mailbox.only()["To"].addresses] == to
    assert mailbox.envelopes[0].rcpt_tos == to


@pytest.mark.parametrize(
    ("server", "why"),
    [
        ({"CA_FILE": ""}, "certificate verify failed"),
        ({"certified_as": "mail.example.com"}, "mismatch"),
        ({"security": "tls", "CA_FILE": ""}, "certificate verify failed"),
        ({"security": "none", "SECURITY": ""}, "STARTTLS extension not supported"),
        ({"CA_FILE": "missing.pem"}, "OLANE_SMTP_CA_FILE cannot be used"),
    ],
)
async def test_a_server_that_cannot_be_verified_gets_no_password_and_no_mail(serve, server, why):
    mailbox = serve(**server)
    said = await send()
    assert said.startswith("No mail was sent.")
    assert why in said
    assert (mailbox.logins, mailbox.envelopes) == (0, [])


async def test_a_wrong_password_is_named_and_not_journalled(serve, olane_home):
    serve(PASSWORD="wr0ng")
    assert "535 Not [password] (check OLANE_SMTP_USER" in await send()
    stored = b"".join(path.read_bytes() for path in olane_home.rglob("*") if path.is_file())
    assert (b"[password]" in stored, b"wr0ng" in stored) == (True, False)


async def test_if_one_recipient_is_refused_nobody_gets_it(serve):
    mailbox = serve()
    assert "550 No such user (for nobody@example.com)" in await send(cc=["nobody@example.com"])
    assert mailbox.envelopes == []


async def test_a_mail_that_the_server_rejects_was_not_sent(serve):
    serve().on_mail = lambda server: "554 Looks like spam"
    assert (await send()).startswith("No mail was sent.")


@pytest.mark.parametrize("fault", ["hangs up", "is silent"])
async def test_with_no_reply_to_the_mail_the_lane_waits_for_a_person(serve, fault):
    mailbox = serve(TIMEOUT=3)
    hangs_up = fault == "hangs up"
    mailbox.on_mail = lambda server: server.transport.abort() if hangs_up else time.sleep(6)
    async with host_that_sends(plugins=[ALLOW]) as host:
        (wait,) = (await begin(host)).waiting_on
    assert wait.kind == "outcome"
    assert f"{mailbox.only()['Message-ID']} may have been sent" in wait.question


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HOST", ""),
        ("HOST", "mail.example.com:587"),
        ("SENDER", ""),
        ("PORT", "smtp"),
        ("PORT", "70000"),
        ("SECURITY", "none"),
        ("SECURITY", "ssl"),
        ("USER", ""),
        ("PASSWORD", "pässword"),
        ("PASWORD", "pässword"),
        ("TIMEOUT", "nan"),
    ],
)
def test_a_mistake_in_the_settings_is_named(name, value):
    good = {"HOST": "mail.example.com", "SENDER": "a@example.com", "USER": "a", "PASSWORD": "b"}
    environment = {f"OLANE_SMTP_{key}": text for key, text in (good | {name: value}).items()}
    with pytest.raises(OlaneError, match=f"^OLANE_SMTP_{name} ") as raised:
        Smtp.from_environment(environment)
    assert "pässword" not in raised.value.message


def test_settings_from_a_file_with_crlf_read_like_clean_ones():
    given = {"HOST": "b.org", "SENDER": "a@b.org", "PORT": "465", "USER": "a", "PASSWORD": "p w "}
    smtp = Smtp.from_environment({f"OLANE_SMTP_{key}": f"{given[key]}\r" for key in given})
    assert smtp == Smtp(host="b.org", sender="a@b.org", port=465, user="a", password="p w ")
    assert smtp.protection == "tls"
    assert "p w" not in repr(smtp)
