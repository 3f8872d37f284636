"""Which workers a stack file calls for on this machine, and each one's settings."""

from typing import NamedTuple

from pydantic import ByteSize

from baton.config.families import detect_family
from baton.config.settings import CacheSettings, EngineSettings, Stack, StageSettings, WorkerSettings, listed_gpus
from baton.errors import unusable

_WRITERS_KV_BYTES = 2 << 30
_INHERITED = ("log_level", "drain_seconds", "cluster_token", "cluster_cert", "cluster_key", "cluster_ca")


class Wanted(NamedTuple):
    """A worker to start."""

    alias: str  # the model's
    stage: str
    settings: WorkerSettings


def local_workers(stack: Stack) -> list[Wanted]:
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
        for key in ("adapters", "adapter_dir", "controlnets", "components", "idle_seconds"):
            if is_remote and getattr(model, key) not in (None, {}):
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
                wanted.append(Wanted(alias, stage.id, WorkerSettings.model_validate(own)))
                if settings.device in ("auto", "cuda"):
                    next_gpu += settings.world_size
    caching = len([worker for _, _, worker in wanted if worker.reads_tokens])
    if not caching and (idle := sorted(stack.model_fields_set & set(CacheSettings.model_fields))):
        raise unusable(f"{idle[0]}: would do nothing, since no worker that reads prompts is started here")
    if caching and stack.cache_type == "ram":  # the workers split the size; on disk they share one folder
        share = {"cache_size": ByteSize(max(1, stack.cache_size // caching))}
        return [Wanted(alias, stage_id, worker.model_copy(update=share)) for alias, stage_id, worker in wanted]
    return wanted
