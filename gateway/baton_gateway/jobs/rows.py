"""The queries on the table of jobs. Each takes a connection in a transaction, and may safely be repeated."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from baton.database.engines import insert_new
from baton.database.schema import counters, gateways, jobs, leftovers
from baton.errors import overloaded
from baton_gateway.accounts.usage import UsageRecord, write_records

Row = sa.Row[Any]
Enqueue = Callable[[sa.Connection, Row], None]  # puts a row's present attempt in the queue

QUEUED, RUNNING, SUCCEEDED, FAILED, CANCELLED = "queued", "running", "succeeded", "failed", "cancelled"
UNFINISHED = (QUEUED, RUNNING)

_SMALL = [column for column in jobs.c if column.name != "request"]
_STOPPING_S = 3  # by then, a cancelled job's gateway has stopped writing
_SWEPT = 200  # rows in one sweep


def _is_live() -> sa.ColumnElement[bool]:
    return sa.or_(jobs.c.expires_at.is_(None), jobs.c.expires_at > time.time())


def _count_unfinished(connection: sa.Connection, key_name: str, change: int) -> int:
    """A counter, since counting the rows would slow down with their number."""
    name = f"{key_name} unfinished jobs"
    connection.execute(insert_new(connection, counters).values(name=name, used=0))
    counted = counters.update().where(counters.c.name == name).values(used=counters.c.used + change)
    return connection.scalars(counted.returning(counters.c.used)).one()


def add(connection: sa.Connection, values: Mapping[str, Any], max_jobs: int, enqueue: Enqueue) -> tuple[Row, bool]:
    """Returns the job with this id, and whether it is new."""
    first = {"state": QUEUED, "attempt": 0, "step": 0, "total": 0, "notify_tries": 0, "created_at": time.time()}
    row = connection.execute(insert_new(connection, jobs).values(**first, **values).returning(*_SMALL)).first()
    if row is None:
        return connection.execute(sa.select(*_SMALL).where(jobs.c.id == values["id"])).one(), False
    if _count_unfinished(connection, row.key_name, 1) > max_jobs:
        raise overloaded(f"this key has {max_jobs} jobs that have not ended, which is its limit")
    enqueue(connection, row)
    return row, True


def find(connection: sa.Connection, key_name: str, job_id: str) -> Row | None:
    return connection.execute(
        sa.select(*_SMALL).where(jobs.c.id == job_id, jobs.c.key_name == key_name, _is_live())
    ).first()


def page(
    connection: sa.Connection, key_name: str, state: str, after: int | None, limit: int, oldest_first: bool, prefix: str
) -> Sequence[Row]:
    """`after` is the number of the last page's last job, and `prefix` the start of the ids that are wanted."""
    query = sa.select(*_SMALL).where(jobs.c.key_name == key_name, _is_live(), jobs.c.id.startswith(prefix))
    if state:
        query = query.where(jobs.c.state == state)
    if after is not None:
        query = query.where(jobs.c.number > after if oldest_first else jobs.c.number < after)
    return connection.execute(
        query.order_by(jobs.c.number if oldest_first else jobs.c.number.desc()).limit(limit)
    ).all()


def _is_job(job_id: str, created_at: float) -> sa.ColumnElement[bool]:
    """An idempotency key gives a deleted job's id to the next, so only the time tells the two apart."""
    return sa.and_(jobs.c.id == job_id, jobs.c.created_at == created_at)


def claim(connection: sa.Connection, job_id: str, created_at: float, attempt: int) -> Row | None:
    own = jobs.update().where(_is_job(job_id, created_at), jobs.c.attempt == attempt, jobs.c.state.in_(UNFINISHED))
    started = own.values(state=RUNNING, started_at=sa.func.coalesce(jobs.c.started_at, time.time()))
    return connection.execute(started.returning(jobs)).first()


def end(
    connection: sa.Connection,
    row: Row,
    attempt: int | None,
    keep_s: float,
    values: Mapping[str, Any],
    usage: UsageRecord,
) -> bool:
    """Ends the job, unless it has ended or is at another attempt. Returns whether it has this attempt's outcome.

    With no attempt it ends whichever one runs, as a cancellation does.
    """
    now, own = time.time(), [_is_job(row.id, row.created_at)]
    if attempt is not None:
        own.append(jobs.c.attempt == attempt)
    ending = {
        "ended_at": now,
        "expires_at": now + keep_s,
        "request": None,
        "notify_at": (row.webhook_url and now) or None,
    }
    if connection.execute(jobs.update().where(*own, jobs.c.state.in_(UNFINISHED)).values(**ending, **values)).rowcount:
        _count_unfinished(connection, row.key_name, -1)
        write_records(connection, [usage])
        if attempt is None:  # an attempt that ends deletes its own
            add_leftover(connection, journal_folder_of(row), now + _STOPPING_S)
    return connection.scalar(sa.select(jobs.c.state).where(*own)) == values["state"]


def requeue(connection: sa.Connection, attempts: Collection[tuple[str, float, int]], enqueue: Enqueue) -> list[Row]:
    """Gives a new attempt to those of these jobs that are still at these attempts. Each is as for `claim`."""
    ids = [job_id for job_id, _, _ in attempts]
    unfinished = set(connection.scalars(sa.select(jobs.c.id).where(jobs.c.id.in_(ids), jobs.c.state.in_(UNFINISHED))))
    rows = []
    for job_id, created_at, attempt in sorted(own for own in attempts if own[0] in unfinished):
        own = jobs.update().where(_is_job(job_id, created_at), jobs.c.attempt == attempt, jobs.c.state.in_(UNFINISHED))
        if row := connection.execute(own.values(state=QUEUED, attempt=attempt + 1).returning(*_SMALL)).first():
            enqueue(connection, row)
            rows.append(row)
    return rows


def beat(
    connection: sa.Connection, gateway: str, progress: Mapping[str, tuple[int, int]], running: Collection[str]
) -> tuple[dict[str, int], set[tuple[str, int]]]:
    """Says that this gateway lives, and how far its jobs are. Returns all the beats, and the attempts to go on."""
    connection.execute(insert_new(connection, gateways).values(id=gateway, beat=0))
    connection.execute(gateways.update().where(gateways.c.id == gateway).values(beat=gateways.c.beat + 1))
    for job_id, (step, total) in sorted(progress.items()):
        own = jobs.update().where(jobs.c.id == job_id, jobs.c.state == RUNNING, jobs.c.step < step)
        connection.execute(own.values(step=step, total=total))
    wanted = sa.select(jobs.c.id, jobs.c.attempt).where(jobs.c.id.in_(running), jobs.c.state == RUNNING)
    beats = connection.execute(sa.select(gateways.c.id, gateways.c.beat))
    return dict(beats.tuples().all()), {(name, attempt) for name, attempt in connection.execute(wanted)}


def forget_gateways(connection: sa.Connection, names: Collection[str]) -> None:
    connection.execute(gateways.delete().where(gateways.c.id.in_(names)))


def delete(connection: sa.Connection, rows: Sequence[Row]) -> None:
    """Takes jobs that have ended. Their files are noted as leftovers, so that a crash cannot strand them."""
    for row in rows:
        add_leftover(connection, folder_of(row), 0)
    connection.execute(jobs.delete().where(jobs.c.number.in_([row.number for row in rows])))


def delete_expired(connection: sa.Connection) -> None:
    if rows := connection.execute(sa.select(*_SMALL).where(jobs.c.expires_at <= time.time()).limit(_SWEPT)).all():
        delete(connection, rows)


def folder_of(row: Row) -> str:
    return f"jobs/{row.id}-{int(1000 * row.created_at)}"


def journal_folder_of(row: Row) -> str:
    return f"{folder_of(row)}/journal"


def add_leftover(connection: sa.Connection, folder: str, expires_at: float) -> None:
    connection.execute(insert_new(connection, leftovers).values(folder=folder, expires_at=expires_at))


def due_leftovers(connection: sa.Connection) -> Sequence[str]:
    return connection.scalars(
        sa.select(leftovers.c.folder).where(leftovers.c.expires_at <= time.time()).limit(_SWEPT)
    ).all()


def forget_leftovers(connection: sa.Connection, folders: Collection[str]) -> None:
    connection.execute(leftovers.delete().where(leftovers.c.folder.in_(folders)))


def claim_webhooks(connection: sa.Connection, waits: Sequence[float], limit: int) -> list[Row]:
    """Takes the webhooks that are due, and sets each one's next try, in case this one fails or its gateway dies."""
    now, claimed = time.time(), []
    for row in connection.execute(
        sa.select(*_SMALL).where(jobs.c.notify_at <= now).order_by(jobs.c.notify_at).limit(limit)
    ).all():
        next_try = now + waits[row.notify_tries] if row.notify_tries < len(waits) else None
        own = jobs.update().where(jobs.c.id == row.id, jobs.c.notify_tries == row.notify_tries)
        if connection.execute(own.values(notify_at=next_try, notify_tries=row.notify_tries + 1)).rowcount:
            claimed.append(row)
    return claimed


def webhook_done(connection: sa.Connection, job_id: str) -> None:
    connection.execute(jobs.update().where(jobs.c.id == job_id).values(notify_at=None))


def gateways_alive(connection: sa.Connection) -> set[str]:
    return set(connection.scalars(sa.select(gateways.c.id)))
