"""Who is at the keyboard."""

import getpass
import os

from olane import ErrorCode, OlaneError

_AGENT_VARIABLES = ("CLAUDECODE", "CLAUDE_CODE_SESSION_ID", "CODEX_SESSION_ID", "CODEX_THREAD_ID")


def agent_variable() -> str | None:
    """The variable by which this shell is known to be a coding agent's, if it is."""
    return next((name for name in _AGENT_VARIABLES if os.environ.get(name)), None)


def check_is_a_person() -> None:
    """A guard against accidents, and no more: an agent could unset its variables."""
    if name := agent_variable():
        raise OlaneError(
            f"Only a person may answer for a lane, and this is a coding agent's shell ({name} is "
            "set). Tell your user what the lane waits for; they can answer in their own terminal.",
            ErrorCode.NOT_AUTHORIZED,
        )


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"
