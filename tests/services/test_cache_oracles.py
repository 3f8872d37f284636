"""The step caches against cache-dit's and diffusers' own, on a tiny random Wan transformer."""

from contextlib import nullcontext
from types import SimpleNamespace

import cache_dit
import pytest
import torch
from diffusers import FirstBlockCacheConfig, MagCacheConfig, SeaCacheConfig, WanTransformer3DModel

from baton.config.step_caches import parse_config
from baton_services.models import flow
from baton_services.stages.dit.caches import new_cache
from baton_services.stages.dit.caches.step_masks import step_mask
from baton_services.stages.dit.denoise import predict
from baton_services.stages.dit.denoise_state import CacheGroup, DenoiseState, FamilyView
from tests.support.cases import assert_close

STEPS, GRID = 28, (6, 4)
SIGMAS, NOISE, TEXT = flow.schedule(STEPS, 3), flow.noise((4, *GRID), 0), flow.noise((1, 5, 8), 1)
RATIOS = [1.0] + [1 + 0.06 * ((7 * i) % 5 - 2) / 2 for i in range(1, STEPS)]


def wan():
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 32}
    return WanTransformer3DModel(patch_size=(1, 1, 1), in_channels=4, out_channels=4, num_layers=5, **sizes).eval()


class AsDitModel:
    """One row. The timestep, which Wan's blocks take beside the tokens, is kept from `embed`."""

    solver = "euler"
    depth, device, guide = 5, torch.device("cpu"), staticmethod(flow.guide)

    def __init__(self, network):
        self.network = network

    def image_tokens(self, grid):
        return grid[0] * grid[1]

    def times(self, sigmas):
        return sigmas

    def embed(self, latents, rows):
        self.time, modulation, text, _ = self.network.condition_embedder(1000 * rows.step.sigma, TEXT)
        self.inputs = text, modulation.unflatten(1, (6, -1)), self.network.rope(latents[:, :, None])
        return self.network.patch_embedding(latents[:, :, None]).flatten(2).mT

    def blocks(self, hidden, rows, start, stop):
        for block in self.network.blocks[start:stop]:
            hidden = block(hidden, *self.inputs)
        return hidden

    def output(self, hidden, rows):
        shift, scale = (self.network.scale_shift_table + self.time[:, None]).chunk(2, dim=1)
        return self.network.proj_out(self.network.norm_out(hidden) * (1 + scale) + shift).mT.unflatten(2, rows.grid)


@torch.no_grad()
def ours(backend, keys):
    model = AsDitModel(wan())
    rows = [SimpleNamespace(leading=0)]
    state = DenoiseState(
        NOISE, SIGMAS, 1, [CacheGroup(rows, new_cache(parse_config(backend, keys), FamilyView(model, rows)))], model
    )
    while not state.done:
        state.advance(predict(model, [state], GRID)[0])
    return state


@torch.no_grad()
def theirs(network, named_context=True):
    """The latents, and whether the middle block ran in each step."""
    ran, latents = [], NOISE
    network.blocks[2].ffn.register_forward_hook(lambda *_: ran.__setitem__(-1, True))
    for index in range(STEPS):
        ran.append(False)
        facts = {"step_index": index, "sigma": SIGMAS[index], "num_inference_steps": STEPS}
        with network.cache_context("cond", **facts) if named_context else nullcontext():
            velocity = network(latents[None, :, None], 1000 * torch.tensor([SIGMAS[index]]), TEXT, return_dict=False)
        latents = latents + (SIGMAS[index + 1] - SIGMAS[index]) * velocity[0][0, :, 0]
    return latents, ran


def assert_same(state, latents, ran):
    assert [share == 1 for share in state.computed] == ran
    assert 2 < sum(ran) < STEPS - 2
    assert_close(state.latents, latents)


def with_diffusers(config):
    network = wan()
    network.enable_cache(config)
    return theirs(network)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"residual_diff_threshold": 0.1, "max_continuous_cached_steps": -1},
        {"Fn_compute_blocks": 2, "Bn_compute_blocks": 2, "max_warmup_steps": 0},
        {"max_cached_steps": 7, "residual_diff_threshold": 1},
        {"enable_taylorseer": True},
        {"enable_taylorseer": True, "taylorseer_order": 2, "Bn_compute_blocks": 1},
        {"enable_taylorseer": True, "taylorseer_order": 3, "max_warmup_steps": 1, "max_continuous_cached_steps": 1},
        {"scm_steps_mask_policy": "fast", "max_warmup_steps": 12},
        {"scm_steps_mask_policy": "ultra", "scm_steps_policy": "static", "enable_taylorseer": True},
        {"force_refresh_step_hint": 10},
        {"force_refresh_step_hint": 9, "force_refresh_step_policy": "repeat", "max_cached_steps": 3},
        {"force_refresh_step_hint": 11, "scm_steps_mask_policy": "medium", "enable_taylorseer": True},
    ],
    ids=str,
)
def test_cache_dit_equals_cache_dit(keys):
    config, network = parse_config("cache_dit", keys), wan()
    own = {"enable_taylorseer", "taylorseer_order", "scm_steps_mask_policy", "scm_steps_policy", "independent_branches"}
    policy = config.scm_steps_mask_policy
    cache_dit.enable_cache(
        cache_dit.BlockAdapter(
            transformer=network, blocks=network.blocks, forward_pattern=cache_dit.ForwardPattern.Pattern_2
        ),
        cache_config=cache_dit.DBCacheConfig(
            **config.model_dump(exclude=own) | {"num_inference_steps": STEPS},
            enable_separate_cfg=False,
            steps_computation_mask=policy and cache_dit.steps_mask(mask_policy=policy, total_steps=STEPS),
            steps_computation_policy=config.scm_steps_policy,
        ),
        calibrator_config=cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=config.taylorseer_order)
        if config.enable_taylorseer
        else None,
    )
    assert_same(ours("cache_dit", keys), *theirs(network, named_context=False))


@pytest.mark.parametrize("policy", ["slow", "medium", "fast", "ultra"])
def test_the_masks_equal_cache_dits(policy):
    for steps in (4, 6, *range(8, 201)):
        assert list(step_mask(policy, steps)) == cache_dit.steps_mask(mask_policy=policy, total_steps=steps), steps
    assert not any(step_mask(policy, steps) for steps in (1, 2, 3, 5, 7))


def test_cache_dit_at_its_simplest_equals_diffusers_first_block_cache():
    keys = {"max_warmup_steps": 0, "max_continuous_cached_steps": -1, "residual_diff_threshold": 0.07}
    assert_same(ours("cache_dit", keys), *with_diffusers(FirstBlockCacheConfig(threshold=0.07)))


@pytest.mark.parametrize(
    ("threshold", "most", "retention", "ratios"),
    [(0.24, 5, 0.1, RATIOS), (0.08, 2, 0.3, RATIOS), (0.1, 9, 0.2, RATIOS[:10]), (0.1, 9, 0.01, RATIOS * 2)],
)
def test_mag_cache_equals_diffusers(threshold, most, retention, ratios):
    keys = {"mag_threshold": threshold, "mag_max_skip_steps": most, "mag_retention_ratio": retention}
    reference = MagCacheConfig(
        threshold=threshold,
        max_skip_steps=most,
        retention_ratio=retention,
        num_inference_steps=STEPS,
        mag_ratios=ratios,
    )
    assert_same(ours("mag_cache", keys | {"mag_ratios": ratios}), *with_diffusers(reference))


def test_mag_cache_measures_the_table_that_diffusers_does(capsys):
    with_diffusers(MagCacheConfig(calibrate=True, num_inference_steps=STEPS))
    printed = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("[1"))
    expected = [float(ratio) for ratio in printed.strip("[]").split(",")]
    assert ours("mag_cache", {"mag_calibrate": True}).groups[0].cache.measured["mag_ratios"] == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize(("threshold", "order", "most", "exponent"), [(0.25, 1, 2, 3), (0.2, 0, 0, 2), (0.3, 1, 0, 3)])
def test_sea_cache_equals_diffusers(threshold, order, most, exponent):
    keys = {"sea_threshold": threshold, "sea_residual_order": order, "sea_max_consecutive_cached": most}
    reference = SeaCacheConfig(
        threshold=threshold, residual_order=order, max_consecutive_cached=most, power_exp=exponent
    )
    assert_same(ours("sea_cache", keys | {"sea_power_exp": exponent}), *with_diffusers(reference))
