"""Connects to the database that the setting `jobs` names."""

import os
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from baton.errors import unusable

_WAIT_S = 5


def parse_url(text: str) -> sa.URL:
    """Takes a URL or a file's path. An error leaves it out, since it may hold a password."""
    try:
        url = sa.make_url(text) if "://" in text else sa.URL.create("sqlite", database=text)
    except (sa.exc.ArgumentError, ValueError):
        url = sa.URL.create("unknown")
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return sa.URL.create("sqlite", database=os.path.abspath(os.path.expanduser(url.database or "")))
    raise unusable("jobs: must be a file's path, sqlite:///PATH, postgresql://USER:PASSWORD@HOST/NAME, or none")


def create_engine(url: sa.URL) -> sa.Engine:
    """Its errors show no parameters, since those may be prompts."""
    if url.drivername != "sqlite":
        waits = {"connect_timeout": _WAIT_S, "tcp_user_timeout": 2000 * _WAIT_S}
        return sa.create_engine(url, pool_pre_ping=True, hide_parameters=True, connect_args=waits)
    engine = sa.create_engine(url, hide_parameters=True, connect_args={"timeout": _WAIT_S})

    @sa.event.listens_for(engine, "connect")
    def prepare(connection: Any, _: Any) -> None:
        connection.execute("PRAGMA journal_mode=WAL")  # so that a reader never waits for a writer
        connection.execute("PRAGMA secure_delete=FAST")

    return engine


def insert_new(connection: sa.Connection, table: sa.Table) -> Any:
    """An insert that skips the rows whose unique columns are taken."""
    dialect = sqlite if connection.dialect.name == "sqlite" else postgresql
    return dialect.insert(table).on_conflict_do_nothing()


def cause_of(error: sa.exc.SQLAlchemyError) -> str:
    return str(getattr(error, "orig", None) or error).strip().partition("\n")[0]
