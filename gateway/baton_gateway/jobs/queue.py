"""The durable queue, which is DBOS's. Each model has a queue, and each attempt at a job is one workflow in it.

DBOS orders the attempts, shares them between the keys, and hands each to one gateway. It does not notice that a gateway
has died, so `Runner` does that. Its calls block, and wait for a database that is away.
"""

import logging
import uuid
from collections.abc import Callable, Collection
from typing import Any

import sqlalchemy as sa

from baton_gateway.jobs.rows import Row

Run = Callable[[str, float, int], None]  # takes a job's id, the time of its creation, and its attempt

_APPLICATION, _VERSION, _WORKFLOW = "baton", "1", "job"  # stored workflows name these, so they must not change
_POLL_S = 0.5  # a gateway starts on its own jobs at once, and finds others' within this time
_MAX_PRIORITY = 1000
_SWEPT = 500
_WORKFLOWS = sa.table("workflow_status", sa.column("workflow_uuid"), sa.column("created_at"))  # DBOS's table


def _queue_of(model: str) -> str:
    return f"model {model}"


class Queue:
    def __init__(
        self, url: sa.URL, engine: sa.Engine, concurrency: int, run: Callable[[str, float, int], None]
    ) -> None:
        """`run` is called on a thread of its own. Only one queue may be made in a process."""
        from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer  # slow to import

        self.gateway = uuid.uuid4().hex
        self._concurrency, self._dbos = concurrency, DBOS
        self._models: set[str] = set()
        serializer = DBOSPortableJSONSerializer()  # its default is pickle
        config: Any = {
            "name": _APPLICATION,
            "application_version": _VERSION,
            "executor_id": self.gateway,
            "system_database_url": url.render_as_string(hide_password=False),
            "serializer": serializer,
            "use_listen_notify": False,
            "notification_listener_polling_interval_sec": 3600,  # no workflow here waits for a message
            "sys_db_pool_size": 4,
            "log_level": "CRITICAL",  # `Database` says when the database is away
        }
        logging.getLogger("dbos").addHandler(logging.NullHandler())  # or it would add one that writes plain text
        DBOS.destroy(destroy_registry=True)  # after a launch that has failed
        self._instance = DBOS(config=config)
        DBOS.workflow(name=_WORKFLOW)(lambda job_id, created_at, attempt: run(job_id, created_at, attempt))
        DBOS.listen_queues([])
        DBOS.launch()
        self._client = DBOSClient(system_database_engine=engine, serializer=serializer, application_name=_APPLICATION)

    def serves(self, models: Collection[str]) -> bool:
        return self._models.issuperset(models)

    def serve(self, models: Collection[str]) -> None:
        """Takes the jobs of these models too."""
        for model in set(models) - self._models:
            limits = {"worker_concurrency": self._concurrency, "partition_worker_concurrency": self._concurrency}
            self._dbos.register_queue(_queue_of(model), polling_interval_sec=_POLL_S, **limits)  # type: ignore[arg-type]
            assert self._instance._listening_queues is not None
            self._instance._listening_queues.append(_queue_of(model))  # `listen_queues` works only before the launch
            self._models.add(model)

    def enqueue(self, connection: sa.Connection, row: Row) -> None:
        """It is part of the caller's transaction, so a job is in the table and in the queue, or in neither."""
        workflow = f"{row.id} {row.created_at!r} {row.attempt}"
        options: Any = {
            "workflow_name": _WORKFLOW,
            "workflow_id": workflow,
            "queue_name": _queue_of(row.model),
            "queue_partition_key": f"key {row.key_name}",
            "app_version": _VERSION,
            "priority": 1 if row.attempt else 2 + _MAX_PRIORITY - row.priority,  # lower goes first
        }
        self._client.enqueue_in_transaction(connection, options, row.id, row.created_at, row.attempt)
        # DBOS orders a queue by `created_at`, in milliseconds. Before SQLite 3.42 it stores whole seconds there, and
        # jobs of the same second would start in the order of their random ids.
        if connection.dialect.name == "sqlite":
            own = _WORKFLOWS.update().where(_WORKFLOWS.c.workflow_uuid == workflow)
            connection.execute(own.values(created_at=int(row.created_at * 1000)))

    def wake(self, model: str) -> None:
        if model in self._models:
            self._dbos.wake_queue(_queue_of(model))

    def taken(self) -> dict[str, str]:
        """The workflows that gateways have taken and not ended, each with its gateway."""
        found = self._dbos.list_workflows(status="PENDING", load_input=False, load_output=False)
        return {own.workflow_id: own.executor_id or "" for own in found}

    def ended(self) -> list[str]:
        states = ["SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]
        found = self._dbos.list_workflows(status=states, limit=_SWEPT, load_input=False, load_output=False)
        return [own.workflow_id for own in found]

    def forget(self, workflows: list[str]) -> None:
        self._dbos.delete_workflows(workflows)


def attempt_of(workflow: str) -> tuple[str, float, int]:
    job_id, created_at, attempt = workflow.split()
    return job_id, float(created_at), int(attempt)
