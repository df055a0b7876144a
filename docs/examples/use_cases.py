"""Five kinds of job, and two capabilities of one's own.

Each function takes an open host and returns a finished lane. The work is in the tools and the
intent; `tests/test_examples.py` runs them under scripted models.
"""

import sqlite3
from contextlib import closing
from dataclasses import dataclass, field
from datetime import timedelta

from olane import Call, Capability, CapabilityResult, Host, Lane, LaneNode, Node, tool
from olane.plugins.capabilities import Evaluate, Execute
from olane.plugins.capabilities.learned_paths import LearnedPaths
from olane.plugins.capabilities.search import Search
from olane.plugins.schedules import schedule


class BackOffice(Node):
    """Accounts, leads and mail."""

    def __init__(self) -> None:
        super().__init__("o://back-office")
        self.done: list[str] = []

    @tool
    def create_account(self, company: str) -> str:
        """Create a customer's account, and return its id."""
        self.done.append(f"account for {company}")
        return "ACC-1"

    @tool
    def send_welcome_email(self, account: str) -> None:
        """Send a new account its welcome email."""
        self.done.append(f"welcome to {account}")

    @tool
    def assign_manager(self, account: str) -> None:
        """Assign a customer success manager (CSM) to an account."""
        self.done.append(f"manager for {account}")

    @tool(read_only=True)
    def score_lead(self, employees: int) -> int:
        """Score a sales lead from 0 to 100."""
        return min(100, employees // 10)

    @tool
    def route_lead(self, company: str, team: str) -> None:
        """Give a lead to the team "enterprise" (score 50 and up) or "starter"."""
        self.done.append(f"{company} to {team}")

    @tool(read_only=True)
    def api_health(self) -> str:
        """Check whether the public API is healthy."""
        return "503 Service Unavailable"

    @tool
    def alert(self, message: str) -> None:
        """Alert whoever is on call."""
        self.done.append(f"alert: {message}")


async def onboard(agent: LaneNode, company: str) -> Lane:
    """A workflow of several steps, whose tools the lane finds by itself.

    A second customer goes faster: the lane is shown the path that worked for the first. A real
    catalogue is searched without being asked; this small one needs `most_listed`.
    """
    return await agent.run(
        f"Onboard the new customer {company}: create account, send welcome email, assign CSM",
        capabilities=[Evaluate(), Execute(), Search(most_listed=3), LearnedPaths()],
    )


async def monitor(host: Host, agent: LaneNode, every: timedelta = timedelta(minutes=5)) -> None:
    """A long-running task. Each check is a lane, and the schedule outlives the process."""
    intent = "Check the API's health, and alert on failure"
    await schedule(host, "api-health", intent, agent.address, every=every)


async def on_new_lead(agent: LaneNode, event_id: str, lead: str) -> Lane:
    """Automation. The event's id is the lane's, so a webhook that comes twice acts once."""
    intent = "Score this sales lead and route it to the right team"
    return await agent.run(intent, id=f"lead-{event_id}", context=lead)


async def coordinate(host: Host, agent: LaneNode) -> Lane:
    """Three specialists work side by side, and a last step joins their findings."""
    specialists = [
        await host.start(LaneNode(f"o://{subject}", description=f"Analyses {subject} data."))
        for subject in ("churn", "revenue", "support")
    ]
    return await agent.run(
        "Have the three specialists analyse our customers, and write a report",
        reach=[specialist.address for specialist in specialists],
    )


@dataclass
class Update:
    recipient: str
    subject: str
    body: str


class Outbox(Capability):
    """A capability with a side effect. `olane-capability-email` is the real thing."""

    type = "email"
    description = "Send an email."
    parameters = Update
    requires_approval = True

    def __init__(self) -> None:
        self.sent: list[Update] = []

    async def run(self, call: Call) -> CapabilityResult:
        self.sent.append(call.config)
        return CapabilityResult(result="Email sent successfully")


@dataclass
class Query:
    sql: str
    values: list[str | int] = field(default_factory=list)


class DatabaseQuery(Capability):
    """It keeps its rows at `o://lane`, so give the lane that address in its reach."""

    type = "query"
    description = "Run a read-only SQL query, with ? for each value."
    parameters = Query
    idempotent = True

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.set_authorizer(_only_reading)

    async def run(self, call: Call) -> CapabilityResult:
        try:
            with closing(self._database.execute(call.config.sql, call.config.values)) as cursor:
                rows = cursor.fetchmany(1000)
        except sqlite3.Error as error:
            return CapabilityResult(error=str(error))
        key = f"query-result-{call.idempotency_key}"
        await call.use("o://lane", "put", {"key": key, "value": rows})
        return CapabilityResult(result={"rows": rows, "kept_as": key})


def _only_reading(action: int, *_: object) -> int:
    reads = action in (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)
    return sqlite3.SQLITE_OK if reads else sqlite3.SQLITE_DENY
