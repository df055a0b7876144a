"""The HTTP side: cards, tokens and the JSON-RPC endpoint."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import NamedTuple, Unpack

from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.types import AgentCard, AgentSkill
from google.protobuf.json_format import ParseDict
from starlette.applications import Starlette
from starlette.authentication import SimpleUser
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from olane import Address, ErrorCode, Host, LaneNode, OlaneError
from olane.kit import PROTOCOL, LaneOptions, Tracer, no_node, traced
from olane.plugins.a2a._handler import Handler
from olane.plugins.a2a._lanes import LaneTasks
from olane.plugins.a2a._sessions import SessionTasks
from olane.plugins.a2a._tasks import Tasks, skill
from olane.plugins.agents import Broker
from olane.plugins.viewer.serving import listening, running

CARD_PATHS = "/.well-known/agent-card.json", "/.well-known/agent.json"
_FILE_TYPES = "application/pdf", "image/png", "image/jpeg", "image/gif", "image/webp"


class _Agent(NamedTuple):
    name: str
    description: str
    skills: Sequence[AgentSkill]
    tasks_of_caller: Callable[[str], Tasks]
    file_types: Sequence[str] = ()


@asynccontextmanager
async def serve(
    host: Host,
    agent: str,
    *,
    tokens: Mapping[str, str],
    port: int = 0,
    interface: str = "127.0.0.1",
    url: str | None = None,
    **options: Unpack[LaneOptions],
) -> AsyncIterator[str]:
    """Serve a lane node of this host, or a session of the broker. Gives the agent's URL.

    `tokens` has a bearer token for each caller's name. A caller sees only its own tasks.
    `url` is what the card tells clients to call, and `options` apply to every task's lane.
    """
    _check_tokens(tokens)
    if not url and interface not in ("127.0.0.1", "localhost", "::1"):
        raise _bad(f"To listen on {interface}, also give the URL at which clients reach it.")
    with Broker() as broker, listening(interface, port) as listener:
        name, description, skills, tasks_of, file_types = await _find(host, broker, agent, options)
        here = f"[{interface}]" if ":" in interface else interface
        url = url or f"http://{here}:{listener.getsockname()[1]}"
        card = _card(name, description, url, [skill(name, description)])
        card.default_input_modes.extend(file_types)
        extended_card = AgentCard()
        extended_card.CopyFrom(card)
        extended_card.skills.extend(skills)
        by_caller = {caller: await asyncio.to_thread(tasks_of, caller) for caller in tokens}
        handler = Handler(by_caller, extended_card)
        routes = create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True)
        for path in CARD_PATHS:
            routes += create_agent_card_routes(card, card_url=path)
        limits = host.router.limits
        most_bytes = max(2 * limits.input_bytes, limits.call_bytes if file_types else 0)
        app = Starlette(routes=routes, max_body_size=most_bytes)
        async with running(_guarded(app, dict(tokens), host.router.tracer), listener):
            yield url


async def _find(host: Host, broker: Broker, agent: str, options: LaneOptions) -> _Agent:
    is_address = agent.lower().startswith("o://")
    node = host.nodes.get(Address(agent)) if is_address else None
    if isinstance(node, LaneNode):
        return await _lane_agent(host, node, options)
    try:
        session = await asyncio.to_thread(broker.session, agent)
    except OlaneError as error:
        if node:
            raise _bad(f"{agent} takes no intents. Make it a LaneNode.") from None
        raise no_node(agent, host.nodes) if is_address else error from None
    if options:
        raise _bad(f"{', '.join(options)}: a session takes no lane options.")
    skills = [skill(each.id, each.description or "") for each in session.card.skills]
    return _Agent(
        session.name,
        session.card.description or f"A session of {session.kind}.",
        skills,
        lambda caller: SessionTasks(caller, broker, session.address),
    )


async def _lane_agent(host: Host, node: LaneNode, options: LaneOptions) -> _Agent:
    # A task has to be streamed and cancelled, so it starts with `submit` and would pass these by.
    if type(node).intent is not LaneNode.intent:
        raise _bad(
            f"{node.address} overrides intent(), which A2A does not call. Override submit()."
        )
    if not isinstance(options.get("scope") or {}, dict):
        raise _bad("scope must be a dict, to which each caller's name is added as 'a2a'.")
    methods = (await host.use(node.address, "handshake"))["methods"]
    return _Agent(
        node.address.path,
        node.description or f"Takes tasks for {node.address}.",
        [
            skill(name, each["description"])
            for name, each in methods.items()
            if name not in PROTOCOL and not each["hidden"]
        ],
        lambda caller: LaneTasks(caller, host, node, options),
        _FILE_TYPES,
    )


def _card(name: str, description: str, url: str, skills: Sequence[AgentSkill]) -> AgentCard:
    modes = ["text/plain", "application/json"]
    fields = {
        "supportedInterfaces": [
            {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": each}
            for each in ("1.0", "0.3")
        ],
        "capabilities": {"streaming": True, "extendedAgentCard": True},
        "securitySchemes": {"bearer": {"httpAuthSecurityScheme": {"scheme": "bearer"}}},
        "securityRequirements": [{"schemes": {"bearer": {}}}],
        "defaultInputModes": modes,
        "defaultOutputModes": modes,
    }
    card = AgentCard(name=name, description=description, version=version("olane"), skills=skills)
    ParseDict(fields, card)
    return card


def _guarded(app: ASGIApp, tokens: Mapping[str, str], tracer: Tracer | None) -> ASGIApp:
    """Only the card is open, since it is how a client learns that it needs a token."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        for caller, token in tokens.items() if scheme.lower() == "bearer" else ():
            if secrets.compare_digest(given.strip().encode(), token.encode()):
                work = app({**scope, "user": SimpleUser(caller)}, receive, send)
                return await (traced(tracer.serving(headers), work) if tracer else work)
        if scope["path"] in CARD_PATHS:
            return await app(scope, receive, send)
        refusal = "Send this agent's token as `Authorization: Bearer TOKEN`."
        response = PlainTextResponse(refusal, 401, {"www-authenticate": "Bearer"})
        return await response(scope, receive, send)

    return guarded


def _check_tokens(tokens: Mapping[str, str]) -> None:
    if not isinstance(tokens, Mapping) or not tokens:
        raise _bad("tokens must map each caller's name to its token.")
    for caller, token in tokens.items():
        # Lower case, since the broker's names are not told apart by case.
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,47}", caller):
            raise _bad("A caller's name is up to 48 of a-z 0-9 _ -")
        if not isinstance(token, str) or not re.fullmatch(r"[!-~]{16,}", token):
            raise _bad(f"The token of {caller!r} needs 16 or more ASCII characters, and no space.")
    if len(set(tokens.values())) < len(tokens):
        raise _bad("Two callers have one token.")


def _bad(message: str) -> OlaneError:
    return OlaneError(message, ErrorCode.NOT_CONFIGURED)
