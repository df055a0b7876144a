"""A durable round on PostgreSQL, beside DBOS on the same server.

Each round has a side effect and a 2 kB result. The server is on its default settings. It needs
olane-store-postgres installed, and `.ci/install-engines` on PATH.
"""

import sys

import psycopg
from olane_store_postgres.testing import PostgresServer

from harness import Targets, compare

ENTRIES = {
    f"{label}, {way}": (label.lower(), {"durable": True, "padding": 2000, "sync_tool": sync})
    for way, sync in (("async", False), ("sync", True))
    for label in ("DBOS", "Olane")
}
TABLES = {"dbos": "dbos.operation_outputs", "olane": "olane.blocks"}

with PostgresServer() as server:
    urls = {name: server.new_database() for name in TABLES}
    found = compare(
        {label: (name, each | {"store": urls[name]}) for label, (name, each) in ENTRIES.items()}
    )
    for name, table in TABLES.items():
        with psycopg.connect(urls[name]) as db:
            (version,) = db.execute("SHOW server_version").fetchone()
            if db.execute(f"SELECT count(*) FROM {table}").fetchone()[0] < 2000:
                sys.exit(f"{name} did not keep its rounds in PostgreSQL.")

print(f"PostgreSQL {version}, on loopback")
for label, figures in found.items():
    print(f"{label:<14}{figures['round_us']:7.0f} µs a round, {figures['cpu_us']:5.0f} µs of CPU")
cost = {label: figures["round_us"] for label, figures in found.items()}
best = min(cost["DBOS, async"], cost["DBOS, sync"])
targets = Targets()
targets.at_least("A round on PostgreSQL, against DBOS at its best", best / cost["Olane, async"], 2)
targets.at_least("With a sync tool", best / cost["Olane, sync"], 2)
targets.finish()
