"""Baton's own families. pyproject.toml has an entry point for each."""

from dataclasses import replace

from baton.config.checkpoint import Checkpoint
from baton.config.families import FamilySpec
from baton.config.topology import STOCK_PIPELINES, VAE_BRIDGE, VAE_STAGE, Stage, chain_of

_PROMPTERS, _MODELS = "baton_gateway.planning.families", "baton_services.models"
_AR = Stage(id="ar", kind="ar")
_ENCODER = Stage(id="encoder", kind="encoder")


def _dit(bridge: str | None = None) -> Stage:
    return Stage(id="dit", kind="dit", bridge=bridge)


def _with_encoder(name: str, architecture: str, *tensors: str) -> FamilySpec:
    family: FamilySpec = FamilySpec(
        name=name,
        architectures=(architecture,),
        pipelines=(chain_of(name, _ENCODER, _dit("hidden2diffusion")),),
        bridges={"hidden2diffusion": tensors},
        prompter=f"{_PROMPTERS}.{name}:Prompter",
        loader=f"{_MODELS}.{name}:LOADER",
        for_checkpoint=lambda checkpoint: family if _has_euler(checkpoint) else _stock_for(checkpoint),
    )
    return family


def _has_euler(checkpoint: Checkpoint) -> bool:
    """The hand-written families know this one scheduler. With another, a checkpoint runs as a stock pipeline."""
    if checkpoint.components.get("scheduler", ("", ""))[1] != "FlowMatchEulerDiscreteScheduler":
        return False
    config = checkpoint.json("scheduler/scheduler_config.json")
    return not (config.get("stochastic_sampling") or config.get("invert_sigmas"))


def _stock_for(checkpoint: Checkpoint) -> FamilySpec:
    """A pipeline with a tokenizer takes a prompt, and one that also has an encoder gets a stage for that."""
    names = checkpoint.components
    if not any("tokenizer" in name or name in ("processor", "text_processor") for name in names):
        return STOCK
    alone = chain_of(STOCK_PIPELINES[1], _dit())
    staged = chain_of(STOCK_PIPELINES[0], _ENCODER, _dit("record2diffusion"))
    pipelines = (staged, alone) if any("encoder" in name for name in names) else STOCK.pipelines
    if "vae" in names:
        decoder = Stage(id=VAE_STAGE, kind="dit", bridge=VAE_BRIDGE)
        before = (stage.model_copy(update={"final_output": None}) for stage in pipelines[0].chain)
        pipelines += (chain_of(STOCK_PIPELINES[2], *before, decoder),)
    return replace(STOCK, pipelines=pipelines, takes_prompt=True, auto_dtype="auto")


HUNYUAN_IMAGE3 = FamilySpec(
    name="hunyuan_image3",
    architectures=("HunyuanImage3ForCausalMM", "HunyuanImage3ForConditionalGeneration"),
    pipelines=(
        chain_of("hunyuan_image_3_moe", _AR, _dit("ar2diffusion")),
        chain_of("hunyuan_image3_ar", _AR),
        chain_of("hunyuan_image3_dit", _dit()),
    ),
    bridges={"ar2diffusion": ("kv", "token_ids")},
    prompter=f"{_PROMPTERS}.hunyuan_image3:Prompter",
    loader=f"{_MODELS}.hunyuan_image3",
)
GLM_IMAGE: FamilySpec = FamilySpec(
    name="glm_image",
    architectures=("GlmImagePipeline",),
    pipelines=(chain_of("glm_image", _AR, _dit("tokens2diffusion")),),
    bridges={"tokens2diffusion": ("token_ids",)},
    prompter=f"{_PROMPTERS}.glm_image:Prompter",
    loader=f"{_MODELS}.glm_image:LOADER",
    for_checkpoint=lambda checkpoint: GLM_IMAGE if _has_euler(checkpoint) else _stock_for(checkpoint),
)
QWEN_IMAGE = _with_encoder("qwen_image", "QwenImagePipeline", "hidden_states")
Z_IMAGE = _with_encoder("z_image", "ZImagePipeline", "hidden_states")
FLUX = _with_encoder("flux", "FluxPipeline", "hidden_states", "pooled")

# The workers of these two try the model at start-up, and refuse one that they cannot serve.
CAUSAL_LM = FamilySpec(
    name="causal_lm",
    architectures=("*ForCausalLM", "*LMHeadModel", "*ForConditionalGeneration"),
    pipelines=(chain_of("causal_lm", _AR),),
    prompter=f"{_PROMPTERS}.causal_lm:Prompter",
    loader=f"{_MODELS}.causal_lm",
)
STOCK = FamilySpec(
    name="stock",
    architectures=("*Pipeline",),
    pipelines=(chain_of(STOCK_PIPELINES[0], _dit()),),
    bridges={"record2diffusion": ("record",), VAE_BRIDGE: ("videos",)},
    prompter=f"{_PROMPTERS}.stock:Prompter",
    loader=f"{_MODELS}.stock",
    takes_prompt=False,
    auto_dtype="float32",  # as in diffusers, so that a seed draws the same picture here as there
    for_checkpoint=_stock_for,
)
