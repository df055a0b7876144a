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


def find_flight(destination: str) -> dict[str, str]:
    """Find today's flight to a city."""
    flights = {"Madrid": ("IB312", "09:40"), "Dublin": ("EI605", "16:15")}
    if destination not in flights:
        raise LookupError(f"There is no flight to {destination} today.")
    return dict(zip(("flight_number", "departs"), flights[destination], strict=True))


def get_gate(flight_number: str) -> str:
    """Get the gate that a flight leaves from."""
    return {"IB312": "C14", "EI605": "D27", "LH990": "A3"}[flight_number]


def get_invoice(invoice_id: str) -> dict[str, Any]:
    """Get an invoice's total and customer."""
    invoices = {"INV-7": (1840, 3021), "INV-9": (265, 4417)}
    if invoice_id not in invoices:
        raise LookupError(f"Invoice {invoice_id} was not found.")
    return dict(zip(("total_usd", "customer_id"), invoices[invoice_id], strict=True))


def get_customer(customer_id: int) -> dict[str, str]:
    """Get a customer's name and email address."""
    return {
        3021: {"name": "Norvik AB", "email": "pay@norvik.example"},
        4417: {"name": "Calder Ltd", "email": "ap@calder.example"},
    }[customer_id]


def usd_to_yen(amount: float) -> float:
    """Convert US dollars to yen at today's rate."""
    return amount * 148


_FLIGHTS = (find_flight, get_gate)
_BILLING = (get_invoice, get_customer, usd_to_yen)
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

FRESH = [
    Task(
        "one call", "When does the flight to Dublin leave?", _FLIGHTS, ["find_flight"], "16:15|4:15"
    ),
    Task("one call", "Which gate is LH990 at?", _FLIGHTS, ["get_gate"], "A3"),
    Task(
        "chain", "Which gate do I go to for Madrid?", _FLIGHTS, ["find_flight", "get_gate"], "C14"
    ),
    Task("error", "When is the flight to Cairo?", _FLIGHTS, ["find_flight"], _FAILED),
    Task("no call", "How many legs does a spider have?", _FLIGHTS, [], "8|eight"),
    Task("one call", "How much is 35 dollars in yen?", _BILLING, ["usd_to_yen"], "5180"),
    Task(
        "chain",
        "Which email address should INV-9 go to?",
        _BILLING,
        ["get_invoice", "get_customer"],
        "ap@calder",
    ),
    Task(
        "chain",
        "What is the total of invoice INV-7 in yen?",
        _BILLING,
        ["get_invoice", "usd_to_yen"],
        "272320",
    ),
    Task("error", "What is the total of invoice INV-2?", _BILLING, ["get_invoice"], _FAILED),
    Task("no call", "What is the plural of 'mouse'?", _BILLING, [], "mice"),
    Task(
        "chain", "Divide 7344 by 24, then subtract 119.", _MORE_SUMS, ["divide", "subtract"], "187"
    ),
    Task("no call", "Which gas do plants take in?", _MORE_SUMS, [], "carbon dioxide|CO2"),
]
