"""Baton's tables, and the migrations that make them. The queue's own tables are DBOS's, which migrates those itself."""

from collections.abc import Callable

import sqlalchemy as sa
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, Text

from baton.errors import unusable

_MIGRATION_LOCK = 0xBA704  # any number that no other program locks in this database
_METADATA = sa.MetaData()
_Serial = BigInteger().with_variant(Integer, "sqlite")  # SQLite counts up only an INTEGER

# Times are seconds since 1970.
facts = sa.Table("baton_facts", _METADATA, Column("name", Text, primary_key=True), Column("value", Text))
jobs = sa.Table(
    "baton_jobs",
    _METADATA,
    Column("number", _Serial, primary_key=True),
    Column("id", Text, unique=True),
    Column("key_name", Text),
    Column("model", Text),
    Column("state", Text),
    Column("attempt", Integer),  # only the gateway that runs this attempt may end the job
    Column("priority", Integer),
    Column("digest", Text),  # of the request as it was given, for its idempotency key
    Column("is_charged", Boolean),  # its key's budget has paid for it
    Column("created_at", Double),
    Column("started_at", Double),
    Column("ended_at", Double),
    Column("expires_at", Double),
    Column("step", Integer),
    Column("total", Integer),
    Column("error", sa.JSON(none_as_null=True)),  # code, message and field
    Column("template", sa.JSON),  # `TemplateOptions`
    Column("plan", sa.JSON),  # what is known of a video before it is made: width, height, frames and fps
    Column("webhook_url", Text),
    Column("notify_at", Double),  # set while its webhook is to be called
    Column("notify_tries", Integer),
    Column("summary", LargeBinary),  # a GenerateRequest that has a hash in place of each picture
    Column("events", LargeBinary),  # a JobEvents
    Column("request", LargeBinary),  # the whole GenerateRequest, until the job ends. Last, so that SQLite can skip it
    sa.Index("baton_jobs_of_key", "key_name", "number"),
    sa.Index("baton_jobs_in_state", "key_name", "state", "number"),
    sa.Index("baton_jobs_expiring", "expires_at"),
    sa.Index("baton_jobs_to_notify", "notify_at"),
)
# Each counts its beat up. One whose beat stands still is taken for dead, which needs no common clock.
gateways = sa.Table("baton_gateways", _METADATA, Column("id", Text, primary_key=True), Column("beat", BigInteger))
# The folders of outputs that are to be deleted at some time.
leftovers = sa.Table(
    "baton_leftovers", _METADATA, Column("folder", Text, primary_key=True), Column("expires_at", Double, index=True)
)
# What a key has used of one limit, in the window that lasts until `ends_at`.
counters = sa.Table(
    "baton_counters",
    _METADATA,
    Column("name", Text, primary_key=True),
    Column("used", BigInteger),
    Column("ends_at", Double),
)
COUNTS = ("images", "pixels", "frames", "prompt_tokens", "completion_tokens")
AMOUNTS = ("passes", "seconds", "ar_seconds", "encoder_seconds", "dit_seconds", "vae_seconds")
usage = sa.Table(
    "baton_usage",
    _METADATA,
    Column("id", Text, primary_key=True),  # so that a write which is tried again adds nothing
    Column("time", Double, index=True),
    Column("key_name", Text),
    Column("model", Text),
    Column("code", Text),  # gRPC's name for how it ended
    *(Column(name, BigInteger) for name in COUNTS),
    *(Column(name, Double) for name in AMOUNTS),
)

# Entry i takes a database from version i to i + 1. A new one must first fix the tables above as they are for entry 0.
MIGRATIONS: list[Callable[[sa.Connection], None]] = [_METADATA.create_all]


def migrate(connection: sa.Connection) -> None:
    """Brings the database to this release's version, in one transaction. Gateways that start together take turns."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    else:
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
    version = version_of(connection)
    for migration in MIGRATIONS[version:]:
        migration(connection)
    if version < len(MIGRATIONS):
        connection.execute(facts.delete().where(facts.c.name == "version"))
        connection.execute(facts.insert().values(name="version", value=str(len(MIGRATIONS))))


def version_of(connection: sa.Connection) -> int:
    """0 for a database that Baton has never used."""
    if not sa.inspect(connection).has_table(facts.name):
        return 0
    version = int(connection.scalar(sa.select(facts.c.value).where(facts.c.name == "version")) or 0)
    if version > len(MIGRATIONS):
        raise unusable(f"jobs: the database has version {version}, and this Baton reads up to {len(MIGRATIONS)}")
    return version
