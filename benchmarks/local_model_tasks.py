"""Small tasks for the local model. A language model wrote them and their expected answers.

The prompt was tuned, and the default model chosen, on TUNING. FRESH is only for reporting.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from attrs import frozen


@frozen
class Task:
    kind: str
    intent: str
    tools: Sequence[Callable[..., Any]]
    calls: Sequence[str]
    answer: str

    def solved(self, called: Sequence[str], answer: str) -> bool:
        """The answer matches, and the expected tools were called, with no others."""
        found = re.search(self.answer, answer.replace(",", ""), re.IGNORECASE)
        return bool(found) and set(called) == set(self.calls)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


def find_user(name: str) -> dict[str, Any]:
    """Find a user by first name."""
    users = {"ada": {"id": 731, "city": "Oslo"}, "bo": {"id": 208, "city": "Lima"}}
    if name.lower() not in users:
        raise LookupError(f"No user is called {name}.")
    return users[name.lower()]


def get_balance(user_id: int) -> str:
    """Get the balance of a user's account."""
    return {731: "412 euros", 208: "95 euros"}[user_id]


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return {"Oslo": "snow, -3 C", "Lima": "fog, 17 C", "Rome": "sun, 28 C"}[city]


def search_parts(query: str) -> list[dict[str, str]]:
    """Search the catalogue for parts by name."""
    parts = {"hinge": "P-4410", "gasket": "P-9072", "valve": "P-1386"}
    return [{"name": name, "sku": sku} for name, sku in parts.items() if name in query.lower()]


def stock_level(sku: str) -> int:
    """Count the units of a part that are in stock."""
    return {"P-4410": 264, "P-9072": 37, "P-1386": 58}[sku]


def reserve(sku: str, units: int) -> str:
    """Reserve units of a part."""
    if units > stock_level(sku):
        raise ValueError("Not enough stock.")
    return f"Reserved under number R{units * 113}."


def get_ticket(number: int) -> dict[str, str]:
    """Get a support ticket."""
    tickets = {
        55: {"title": "Printer jam", "status": "closed", "assignee": "e17"},
        81: {"title": "VPN is down", "status": "open", "assignee": "e40"},
    }
    if number not in tickets:
        raise LookupError(f"Ticket {number} does not exist.")
    return tickets[number]


def get_employee(employee_id: str) -> dict[str, str]:
    """Get an employee's name and phone number."""
    return {
        "e17": {"name": "Mira Solberg", "phone": "555-0142"},
        "e40": {"name": "Tomas Reyes", "phone": "555-0177"},
    }[employee_id]


def subtract(a: int, b: int) -> int:
    """Subtract b from a."""
    return a - b


def divide(a: float, b: float) -> float:
    """Divide a by b."""
    return a / b


_SUMS = (add, multiply)
_USERS = (find_user, get_balance, get_weather)
_PARTS = (search_parts, stock_level, reserve)
_DESK = (get_ticket, get_employee)
_MORE_SUMS = (subtract, divide)
_FAILED = r"\bno\b|not\b|n't|unable|insufficient"

TUNING = [
    Task("one call", "What is 127 times 49?", _SUMS, ["multiply"], "6223"),
    Task(
        "chain",
        "Add 318 and 457, then multiply the sum by 23.",
        _SUMS,
        ["add", "multiply"],
        "17825",
    ),
    Task("no call", "What is the capital of Japan?", _SUMS, [], "Tokyo"),
    Task("one call", "What's the weather in Rome?", _USERS, ["get_weather"], "28"),
    Task("chain", "What is Ada's balance?", _USERS, ["find_user", "get_balance"], "412"),
    Task(
        "chain",
        "What is the weather where Bo lives?",
        _USERS,
        ["find_user", "get_weather"],
        "17|fog",
    ),
    Task("no call", "Say hello in French.", _USERS, [], "bonjour|salut"),
    Task("error", "What is Zed's balance?", _USERS, ["find_user"], _FAILED),
]

FRESH = [
    Task("one call", "How many units of P-9072 do we have?", _PARTS, ["stock_level"], "37"),
    Task("chain", "How many hinges are in stock?", _PARTS, ["search_parts", "stock_level"], "264"),
    Task(
        "one call", "Reserve 4 units of P-1386 and give me the number.", _PARTS, ["reserve"], "R452"
    ),
    Task("error", "Reserve 900 units of P-4410.", _PARTS, ["reserve"], _FAILED),
    Task("no call", "Which planet is closest to the sun?", _PARTS, [], "Mercury"),
    Task("one call", "Is ticket 55 still open?", _DESK, ["get_ticket"], "closed"),
    Task(
        "chain",
        "What is the phone number of whoever has ticket 81?",
        _DESK,
        ["get_ticket", "get_employee"],
        "555-0177",
    ),
    Task(
        "chain",
        "Give me the full name of the person assigned to ticket 55.",
        _DESK,
        ["get_ticket", "get_employee"],
        "Mira Solberg",
    ),
    Task("error", "What is the status of ticket 12?", _DESK, ["get_ticket"], _FAILED),
    Task("no call", "What is the opposite of 'early'?", _DESK, [], "late"),
    Task(
        "chain",
        "Take 1289 from 9000 and divide what is left by 11.",
        _MORE_SUMS,
        ["subtract", "divide"],
        "701",
    ),
    Task("no call", "Who wrote Hamlet?", _MORE_SUMS, [], "Shakespeare"),
]
