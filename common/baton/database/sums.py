"""Sums the usage records."""

import os

import sqlalchemy as sa

from baton.database.engines import cause_of, create_engine, parse_url
from baton.database.schema import AMOUNTS, COUNTS, usage, version_of
from baton.errors import unavailable, unusable

COLUMNS = ("requests", "failed", *COUNTS, *AMOUNTS)


def sum_usage(database: str, by: str, since: float, until: float) -> dict[str, dict[str, float]]:
    """For each key's or model's name, its `COLUMNS`. `requests` are those that succeeded."""
    url, group = parse_url(database), usage.c.key_name if by == "key" else usage.c.model
    if url.drivername == "sqlite" and not os.path.isfile(url.database or ""):  # connecting would create it
        raise unusable(f"jobs: there is no database at {url.database}; give the server's with --jobs")
    counted = [sa.func.count().filter(usage.c.code == "OK"), sa.func.count().filter(usage.c.code != "OK")]
    query = sa.select(group, *counted, *(sa.func.sum(usage.c[name]) for name in (*COUNTS, *AMOUNTS)))
    query = query.where(usage.c.time >= since, usage.c.time < until).group_by(group).order_by(group)
    try:
        with create_engine(url).connect() as connection:
            if not version_of(connection):
                raise unusable("jobs: no gateway has used this database")
            rows = connection.execute(query).all()
    except sa.exc.SQLAlchemyError as error:
        raise unavailable(f"jobs: the database cannot be read: {cause_of(error)}") from None
    return {
        name: {key: round(value, 3) if key in AMOUNTS else int(value) for key, value in zip(COLUMNS, sums, strict=True)}
        for name, *sums in rows
    }
