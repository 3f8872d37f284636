"""Starts a stack's workers and its gateway as child processes, keeps them running, and ends them with itself."""

import os
import secrets
import select
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import structlog
from pydantic import ByteSize

from baton.config.families import detect_family
from baton.config.settings import (
    CacheSettings,
    EngineSettings,
    GatewaySettings,
    SharedTable,
    Stack,
    StageSettings,
    WorkerSettings,
    listed_gpus,
)
from baton.errors import unusable
from baton.launch.children import Child
from baton.telemetry.progress import LoadingBars

log = structlog.get_logger()

_WRITERS_KV_BYTES = 2 << 30
_INHERITED = ("log_level", "drain_seconds", "cluster_token", "cluster_cert", "cluster_key", "cluster_ca")


@dataclass(frozen=True)
class LocalStack:
    address: str
    models: list[str]
    gateway: Child
    workers: list[Child]
    busy_table: int  # a file descriptor; see `baton_services.runtime.device.CoreShare`

    def watch(self) -> None:
        """Restarts dead workers until the gateway exits. SIGTERM drains the gateway, which still needs them."""
        signal.signal(signal.SIGTERM, lambda *_: self.gateway.process.terminate())
        log.info("ready", address=self.address, models=self.models)
        while self.gateway.process.poll() is None:
            for slot, worker in enumerate(self.workers):
                if worker.process.poll() is not None:
                    os.pwrite(self.busy_table, b"\0", slot)
                    worker.restart_when_due()
            time.sleep(0.1)
        if status := self.gateway.process.returncode:
            raise unusable(f"the gateway exited with status {status}")


@contextmanager
def launch(stack: Stack) -> Iterator[LocalStack]:
    """Starts the stack, and yields it once every model and every worker that it started is ready."""
    stack.check_credentials()
    stack = _with_token(stack)
    wanted = local_workers(stack)
    with ExitStack() as cleanup:
        table = cleanup.enter_context(tempfile.TemporaryFile()).fileno()
        os.ftruncate(table, len(wanted))
        memory = cleanup.enter_context(tempfile.TemporaryFile()).fileno()
        workers = []
        for slot, (_, _, worker) in enumerate(wanted):
            own: dict[str, object] = {"cores": (table, slot)}
            own["memory_table"] = SharedTable(descriptor=memory, slot=slot, slots=len(wanted))
            if (first := stack.metrics_port) is not None:
                own["metrics_host"] = stack.host
                own["metrics_port"] = first + 1 + slot if first else 0  # 0 takes a free port
            workers.append(Child(["worker", worker.kind], worker.model_copy(update=own), (table, memory)))
            cleanup.callback(workers[-1].stop)

        content = stack.model_dump(exclude_unset=True)
        addresses: dict[tuple[str, str], list[str]] = {}
        for (alias, stage_id, _), child in zip(wanted, workers, strict=True):
            addresses.setdefault((alias, stage_id), []).append(child.wait_for_address())
        for (alias, stage_id), found in addresses.items():
            content["models"][alias].setdefault("stages", {})[stage_id] = {"addresses": found}
        content["launched"] = [address for found in addresses.values() for address in found]
        gateway = Child(["gateway"], GatewaySettings.model_validate(content))
        cleanup.callback(gateway.stop)

        address = gateway.wait_for_address()
        names = {child: f"{alias}: {stage}" for (alias, stage, _), child in zip(wanted, workers, strict=True)}
        _wait_until_ready(gateway, names)
        yield LocalStack(address, list(stack.models), gateway, workers, table)


def _wait_until_ready(gateway: Child, workers: dict[Child, str]) -> None:
    """Shows the workers' loading progress until the gateway reports that it is ready.

    There is no time limit: a large model takes long to fetch and load, and a remote worker may start later.
    """
    with closing(LoadingBars()) as bars:
        while (child := select.select([*workers, gateway], [], [])[0][0]) is not gateway:
            bars.show(child, workers[child], child.next_report()["loaded"])
        gateway.next_report()


def _with_token(stack: Stack) -> Stack:
    """Gives a local stack that has API keys a random cluster token.

    Without one, any program on this machine could bypass the keys by calling the workers.
    """
    remote = any(stage.addresses for model in stack.models.values() for stage in model.stages.values())
    if (stack.api_key or stack.api_keys) and not (remote or stack.cluster_token):
        return stack.model_copy(update={"cluster_token": secrets.token_hex(16)})
    return stack


def local_workers(stack: Stack) -> list[tuple[str, str, WorkerSettings]]:
    """Returns the model's alias, the stage's id and the settings for each worker to start."""
    stack.check_cache()
    wanted = []
    stages = [stage for model in stack.models.values() for stage in model.stages.values()]
    next_gpu = 1 + max((index for stage in stages for index in listed_gpus(stage.device)), default=-1)
    for alias, model in stack.models.items():
        checkpoint, pipeline = model.open()
        family = detect_family(checkpoint)
        _, own_stages = pipeline.split()
        family_ids = family.own_stage_ids(own_stages)
        is_remote = all(model.stages.get(stage.id, StageSettings()).addresses for stage in own_stages.chain)
        for key in ("adapters", "adapter_dir", "controlnets"):
            if is_remote and getattr(model, key):
                raise unusable(f"{key}: would do nothing, since no worker of model {alias!r} is started here")
        of_model = model.model_dump(
            include={"model", "revision", "adapters", "adapter_dir", "controlnets", "components"}
        )
        of_model["stock"] = checkpoint.family == "stock"
        for stage in pipeline.chain:
            settings = model.stages.get(stage.id, StageSettings())
            own: dict[str, object] = {"kind": stage.kind, "stage": family_ids.get(stage.id)}
            own["own_prefix"] = stage.kind == "dit" and stage.reads_prompt and family.takes_prompt
            own |= {"model": stage.model} if stage.model else of_model
            own |= settings.model_dump(include=set(EngineSettings.model_fields))
            if stage.model:  # a prompt rewriter's texts are short, so it leaves a shared GPU to the others
                own["kv_size"] = settings.kv_size or _WRITERS_KV_BYTES
            own |= stack.model_dump(include={*_INHERITED, *CacheSettings.model_fields})
            for replica in range(0 if settings.addresses else settings.replicas):
                own |= {"device": settings.device_of(replica), "first_gpu": next_gpu}
                wanted.append((alias, stage.id, WorkerSettings.model_validate(own)))
                if settings.device in ("auto", "cuda"):
                    next_gpu += settings.world_size
    caching = len([worker for _, _, worker in wanted if worker.reads_tokens])
    if not caching and (idle := sorted(stack.model_fields_set & set(CacheSettings.model_fields))):
        raise unusable(f"{idle[0]}: would do nothing, since no worker that reads prompts is started here")
    if caching and stack.cache_type == "ram":  # the workers split the size; on disk they share one folder
        share = {"cache_size": ByteSize(max(1, stack.cache_size // caching))}
        return [(alias, stage_id, worker.model_copy(update=share)) for alias, stage_id, worker in wanted]
    return wanted
