"""DBOS on SQLite, switched to WAL mode, which is faster than its default.

A round is two steps, or one in a workflow.
"""

import task

# isort: split
import asyncio
import sqlite3
from contextlib import closing

from dbos import DBOS

_decide, _add = DBOS.step(name="model")(task.next_arguments), DBOS.step(name="add")(task.add_now)
_think, _add_later = DBOS.step(name="think")(task.think), DBOS.step(name="later")(task.add_later)


@DBOS.workflow()
def count(text):
    decide = task.next_arguments if task.settings.workflow else _decide
    while arguments := decide(text):
        text = _add(**arguments)
    return task.ANSWER


@DBOS.workflow()
async def count_later(text):
    think = task.think if task.settings.workflow else _think
    while arguments := await think(text):
        text = await _add_later(**arguments)
    return task.ANSWER


async def build():
    if not task.settings.store:
        with closing(sqlite3.connect(task.DATABASE)) as db:
            db.execute("PRAGMA journal_mode = WAL")
    url = task.settings.store or f"sqlite:///{task.DATABASE}"
    DBOS(config={"name": "counter", "system_database_url": url, "log_level": "ERROR"})
    DBOS.launch()

    async def run():
        if task.settings.sync_tool:
            return await asyncio.to_thread(count, task.INTENT)
        return await count_later(task.INTENT)

    return run


task.main(build)
