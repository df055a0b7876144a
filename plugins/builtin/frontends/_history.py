"""A thread's past, with the same ids and content as its streams had."""

from olane import Host, Lane
from olane.kit import load_payload
from olane.plugins.frontends._access import Access
from olane.plugins.frontends._finding import first_version, stored_before, turn_before
from olane.plugins.frontends._following import Follower
from olane.plugins.frontends._threads import message_id_of
from olane.plugins.frontends._transcript import Transcript, TranscriptStep, UserMessage

History = list[UserMessage | Transcript]


async def history(host: Host, latest: Lane | None, access: Access, turns: int | None) -> History:
    """Oldest first. `turns` keeps only the last few."""
    if latest and access.lane is not None:
        # The application wrote its intent, and the lanes before it were not granted.
        return [await Follower(host, latest, access).transcript()]
    found: list[History] = []
    lane = latest
    while lane and (turns is None or len(found) < turns):
        if lane.state.was_withdrawn:
            lane = await stored_before(host, lane)
            continue
        first = await first_version(host, lane)
        if not lane.state.was_turned_away:
            answer = await Follower(host, lane, access).transcript()
            found.append([*_given_messages(first), await _user_message(lane, first), answer])
        lane = await turn_before(host, first)
    return [message for turn in reversed(found) for message in turn]


async def _user_message(lane: Lane, first: Lane) -> UserMessage:
    uploaded = first.state.start.files
    files = (
        [file for file in await first.files() if file.attachment in uploaded] if uploaded else []
    )
    return UserMessage(message_id_of(lane), lane.intent, files)


def _given_messages(lane: Lane) -> History:
    """The text of a `chat_history` that the application started the thread with."""
    given = lane.state.given_messages
    messages: History = []
    for number, message in enumerate(load_payload(given.messages) if given else (), 1):
        name = f"{lane.id}:given-{number}"
        if message["role"] == "user":
            messages.append(UserMessage(name, message["content"]))
        elif message["content"]:
            messages.append(Transcript(name, [TranscriptStep(name, message["content"])]))
    return messages
