"""What a DiT worker works out at the door: whether it can do the work, and the memory that the work needs."""

import math
import sys

from baton.config.information import initial_latents, sigmas_of
from baton.config.limits import RANGES, parse_format
from baton.config.step_caches import CacheConfig, backend_name, lacking, parse_config, read_struct
from baton.errors import check_range, invalid
from baton.v1.stage_pb2 import DitWork, RunRequest, SizeChoice
from baton_services.kv.row import BLOCK_SIZE
from baton_services.kv.store import block_bytes
from baton_services.models.interfaces import DitModel
from baton_services.stages.dit.caches import new_cache

_LATENT_COPIES = 8  # the latents and velocities, a cache's signal and predictions, and previews on their way
_FILE_BYTES_PER_PIXEL = 3


def cache_config(work: DitWork) -> CacheConfig | None:
    config = parse_config(backend_name(work.cache_backend), read_struct(work.cache_config))
    if lacking(config):
        raise invalid("cache_config", f"has no {lacking(config)}")
    return config


def check_work(work: DitWork, model: DitModel) -> None:
    check_range("steps", work.steps, 1, 10_000)
    check_range("guidance", work.guidance, 0, sys.float_info.max)
    if work.HasField("flow_shift"):
        check_range("flow_shift", work.flow_shift, 1e-3, 1e3)
    for name in ("n", "quality", "previews"):
        check_range(name, getattr(work, name), *RANGES[name])
    parse_format(work.format)
    new_cache(cache_config(work), model)
    if not work.sizes:
        raise invalid("sizes", "is empty")
    for size in work.sizes:
        _, h, w = model.latent_shape(size.width, size.height)
        if min(h, w) < 1 or model.image_tokens((h, w)) > model.most_image_tokens:
            raise invalid("sizes", f"the model cannot draw {size.width}x{size.height}")
    if (sigmas := sigmas_of(work.additional_information)) and len(sigmas) != work.steps + 1:
        raise invalid("steps", f"is {work.steps}, and the sigmas make {len(sigmas) - 1}")
    if (latents := initial_latents(work.additional_information)) is not None and any(
        latents.shape != (work.n, *model.latent_shape(size.width, size.height)) for size in work.sizes
    ):
        raise invalid("additional_information.latents", f"the shape {list(latents.shape)} does not fit n and the size")


def longest_prefixes(plan: RunRequest, model: DitModel) -> list[int]:
    """The most tokens that each row can have once the upstream has written."""
    ar, encoder = plan.upstream.plan.ar, plan.upstream.plan.encoder
    prompt = next((work.prompt for work in (ar, encoder) if work.HasField("prompt")), plan.dit.prompt)
    added = ar.max_tokens + sum(len(step.force.ids) + 1 for step in ar.script)
    return [min(len(ids) + added, model.context_length) for ids in (prompt.ids, prompt.unconditional_ids) if ids]


def memory_needed(work: DitWork, prefixes: list[int], sizes: list[SizeChoice], model: DitModel) -> int:
    """The bytes that a request holds between steps, with rows of these lengths, at the largest of these sizes."""
    residuals = max(len(prefixes), len(work.lettering)) * new_cache(cache_config(work), model).residuals_kept

    def per_image(size: SizeChoice) -> int:
        shape = model.latent_shape(size.width, size.height)
        tokens = model.most_leading + model.image_tokens(shape[1:])
        floats = _LATENT_COPIES * math.prod(shape) + residuals * tokens * model.width
        return 4 * floats + _FILE_BYTES_PER_PIXEL * size.width * size.height

    return sum(prefixes) * block_bytes(model) // BLOCK_SIZE + work.n * max(map(per_image, sizes))
