"""The tables, in the schema `olane`."""

from olane import ErrorCode, StoreError
from olane.kit import tokens_of_sub_lanes
from olane_store_postgres._server import SYNC, Connection

VERSION = 2
_LAYING_OUT = 0x4F4C414E  # the key of an advisory lock: "OLAN"

# A user's text is bytea, since it may hold NUL, and is indexed by a hash, since it may be long.
_TABLES = """
CREATE TABLE format AS SELECT 1 AS version;
CREATE TABLE lanes (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id text COLLATE "C" NOT NULL UNIQUE, node text COLLATE "C" NOT NULL, intent bytea NOT NULL,
    status text NOT NULL, cid text COLLATE "C" NOT NULL, created bigint NOT NULL,
    updated bigint NOT NULL, scope bytea NOT NULL, cycles bigint NOT NULL, tokens bigint NOT NULL,
    parent text COLLATE "C", previous text COLLATE "C", due bigint, held boolean NOT NULL,
    rerun_on_start boolean NOT NULL, signalled boolean NOT NULL DEFAULT false,
    owner bigint,
    wake bigint GENERATED ALWAYS AS (CASE
        WHEN held OR status IN ('completed', 'failed', 'cancelled') THEN NULL
        WHEN signalled OR status != 'waiting' THEN 0
        ELSE due END) STORED
) WITH (fillfactor = 80, autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX ON lanes (cid);
CREATE INDEX ON lanes (sha256(scope), number);
CREATE INDEX ON lanes (parent) WHERE parent IS NOT NULL;
CREATE INDEX ON lanes (previous) WHERE previous IS NOT NULL;
CREATE INDEX ON lanes (owner) WHERE owner IS NOT NULL;
CREATE INDEX ON lanes (node, wake, number) WHERE wake IS NOT NULL;
CREATE INDEX ON lanes (number) WHERE rerun_on_start;
CREATE TABLE blocks (
    lane bigint, position bigint, cid bytea NOT NULL, data bytea NOT NULL,
    PRIMARY KEY (lane, position)
) WITH (toast_tuple_target = 8160);
CREATE TABLE shared (cid bytea PRIMARY KEY, data bytea NOT NULL);
CREATE TABLE shared_uses (lane bigint, cid bytea, PRIMARY KEY (lane, cid));
CREATE INDEX ON shared_uses (cid);
CREATE TABLE signals (
    number bigint GENERATED ALWAYS AS IDENTITY, lane bigint NOT NULL, id bytea NOT NULL,
    value bytea NOT NULL
);
CREATE UNIQUE INDEX ON signals (lane, sha256(id));
CREATE TABLE named_values (scope bytea NOT NULL, key bytea NOT NULL, value bytea NOT NULL);
CREATE UNIQUE INDEX ON named_values (sha256(scope), sha256(key))
"""
# Each takes the tables to the next version, in the same transaction. New ones go through them all.
#
# A host of format 1 may still have the store open. It would misread today's answers, and run a call
# whose approver edited it with the first arguments. So once a lane is signalled or claimed under
# format 2, its `claims` is not null, and only a claim that counts itself there is taken.
_MIGRATIONS = {
    1: """
ALTER TABLE lanes ADD COLUMN blocked bytea, ADD COLUMN blocking bigint, ADD COLUMN claims bigint;
ALTER TABLE lanes ADD COLUMN spending text;
ALTER TABLE lanes ADD COLUMN thread text COLLATE "C", ADD COLUMN turn bigint NOT NULL DEFAULT 0;
CREATE UNIQUE INDEX ON lanes (sha256(scope), thread, turn) WHERE thread IS NOT NULL;
DROP INDEX lanes_node_wake_number_idx;
CREATE INDEX ON lanes (node, wake, number) WHERE wake IS NOT NULL AND blocked IS NULL;
CREATE INDEX ON lanes (blocking) WHERE blocked IS NOT NULL;
CREATE FUNCTION refuse_older_host() RETURNS trigger LANGUAGE plpgsql
    AS $$ BEGIN RAISE 'A newer Olane has this lane. Upgrade this host.'; END $$;
CREATE TRIGGER refuse_older_hosts BEFORE UPDATE OF owner ON lanes FOR EACH ROW
    WHEN (NEW.owner IS NOT NULL AND NEW.owner IS DISTINCT FROM OLD.owner
        AND NEW.claims = OLD.claims)
    EXECUTE FUNCTION refuse_older_host();
CREATE TABLE blockings AS SELECT 0::bigint AS count
""",
}


async def prepare(db: Connection) -> None:
    """Check the tables' version, and bring them up to date. Call it inside a transaction."""
    await db.execute("SELECT pg_advisory_xact_lock(%s)", [_LAYING_OUT])
    found = await db.execute(
        "SELECT relname FROM pg_namespace LEFT JOIN pg_class ON relnamespace = pg_namespace.oid"
        " WHERE nspname = 'olane'"
    )
    names = [name async for (name,) in found]
    if not any(names):
        # With the schema made for it beforehand, a role needs no right to create one.
        await db.execute(_TABLES if names else f"CREATE SCHEMA olane; {_TABLES}")
    elif "format" not in names:
        raise StoreError(
            f"The schema olane in the database {db.info.dbname} is another program's.",
            ErrorCode.NOT_CONFIGURED,
        )
    ((version,),) = await (await db.execute("SELECT version FROM olane.format")).fetchall()
    if version > VERSION:
        raise StoreError(
            f"The database {db.info.dbname} has store format {version}, and this plugin reads "
            f"up to {VERSION}. Upgrade olane-store-postgres; the database is unchanged.",
            ErrorCode.NOT_IMPLEMENTED,
        )
    for older in range(version, VERSION):
        await db.execute(_MIGRATIONS[older])
        if older == 1:
            await _count_own_tokens(db)
        await db.execute(f"UPDATE format SET version = {older + 1}; SELECT {SYNC}")


async def _count_own_tokens(db: Connection) -> None:
    """Format 1 counted a sub-lane's tokens for its parent too."""
    parents = await db.execute(
        "SELECT number, cid FROM lanes WHERE tokens > 0 AND id IN (SELECT parent FROM lanes)"
    )
    for number, cid in await parents.fetchall():
        blocks = await db.execute(
            "SELECT cid, data FROM blocks WHERE lane = %s ORDER BY position", [number]
        )
        await db.execute(
            "UPDATE lanes SET tokens = greatest(0, tokens - %s) WHERE number = %s",
            [tokens_of_sub_lanes(await blocks.fetchall(), cid), number],
        )
