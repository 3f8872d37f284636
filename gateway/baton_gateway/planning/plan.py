"""A request's plan: the last stage's work, with the plan of the stage before it nested inside."""

from collections.abc import Mapping
from itertools import zip_longest

from baton.config.families import FamilySpec
from baton.config.topology import VAE_BRIDGE, Pipeline
from baton.v1.stage_pb2 import AdapterQuery, ArWork, RunRequest, VideoFormat
from baton_gateway.planning.families import StageWork
from baton_gateway.routing.failover import Route

Scales = dict[str, dict[str, float]]  # LoRA scales by stage, and then by adapter


class Planner:
    def __init__(self, family: FamilySpec, pipeline: Pipeline, fingerprint: str, silence_s: float) -> None:
        self._chain = pipeline.chain
        self._fingerprint = fingerprint
        self._silence_s = silence_s
        # By the id of the stage that writes them.
        self._bridged = {stage.inputs[0]: family.bridges[stage.bridge] for stage in self._chain if stage.bridge}

    def connect(self, works: Mapping[str, StageWork]) -> None:
        """Tells each stage to send the tensors that the next stage's bridge names."""
        for stage_id, names in self._bridged.items():
            if work := works.get(stage_id):
                assert not isinstance(work, VideoFormat)
                work.send[:] = names

    def plan(
        self, works: Mapping[str, StageWork], route: Route, priority: int, scales: Scales, versions: Mapping[str, str]
    ) -> RunRequest:
        """`versions` has the hash of each adapter in `scales`."""
        plan = inner = RunRequest()
        token_limits = max_tokens(works)
        # It is filled in place, since nesting a finished plan would copy its tensors again.
        for stage in reversed(self._chain):
            if stage.id not in works:  # the encoder of a stock pipeline that does not split into stages
                break
            if stage.id in self._bridged:
                replica, upstream = route.replicas[stage.id], inner.upstream
                upstream.address = replica.address
                upstream.server_name = replica.server_name
                upstream.tensors.extend(self._bridged[stage.id])
                upstream.max_tokens.extend(token_limits[stage.id])
                inner = upstream.plan
            inner.stage = stage.id
            inner.fingerprint = self._fingerprint
            inner.priority = priority
            inner.silence_s = self._silence_s
            inner.retry = route.retries > 0
            inner.adapters.update(scales[stage.id])
            inner.adapter_versions.update({name: versions[name] for name in scales[stage.id]})
            getattr(inner, "decode" if stage.bridge == VAE_BRIDGE else stage.kind).CopyFrom(works[stage.id])
        return plan

    def adapter_query(self, stage: str, names: list[str]) -> RunRequest:
        query = AdapterQuery(names=names)
        return RunRequest(stage=stage, fingerprint=self._fingerprint, silence_s=self._silence_s, adapter_query=query)


def max_tokens(works: Mapping[str, StageWork]) -> dict[str, list[int]]:
    """For each stage and guidance row, the most tokens that the stage can hold: its own and its upstream's."""
    by_stage, before = {}, list[int]()
    for stage_id, work in works.items():
        if isinstance(work, VideoFormat):
            break
        added = 0
        if isinstance(work, ArWork):
            added = work.max_tokens + sum(len(step.force.ids) + 1 for step in work.script)
        own = [len(ids) + added for ids in (work.prompt.ids, work.prompt.unconditional_ids) if ids]
        before = by_stage[stage_id] = [sum(pair) for pair in zip_longest(before, own, fillvalue=0)]
    return by_stage
