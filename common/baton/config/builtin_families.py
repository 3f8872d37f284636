"""Baton's own families. pyproject.toml has an entry point for each."""

from baton.config.checkpoint import Checkpoint
from baton.config.families import FamilySpec, architectures_of, installed_families
from baton.config.topology import Stage, chain_of
from baton.errors import unusable

_PROMPTERS, _MODELS = "baton_gateway.planning.families", "baton_services.models"
_AR = Stage(id="ar", kind="ar")
_ENCODER = Stage(id="encoder", kind="encoder")
DENOISERS = ("unet", "transformer")


def _dit(bridge: str | None = None) -> Stage:
    return Stage(id="dit", kind="dit", bridge=bridge)


def _with_encoder(name: str, architecture: str, *tensors: str) -> FamilySpec:
    return FamilySpec(
        name=name,
        architectures=(architecture,),
        pipelines=(chain_of(name, _ENCODER, _dit("hidden2diffusion")),),
        bridges={"hidden2diffusion": tensors},
        prompter=f"{_PROMPTERS}.{name}:Prompter",
        loader=f"{_MODELS}.{name}:LOADER",
    )


def _check_stock(checkpoint: Checkpoint) -> None:
    """Refuses a stock pipeline unless it is exactly one of diffusers' denoisers and one of its schedulers."""
    components = checkpoint.components
    others = [name for name in components if name not in (*DENOISERS, "scheduler")]
    foreign = [name for name, (library, _) in components.items() if library != "diffusers"]
    if others:
        reason = f"it has {', '.join(others)}, and a stock pipeline may have only a denoiser and a scheduler"
    elif len(components) != 2 or "scheduler" not in components:
        reason = "it must have a scheduler, and either a unet or a transformer"
    elif foreign:
        reason = f"its {foreign[0]} is not one of diffusers' own classes, and Baton runs no code from a checkpoint"
    else:
        return
    patterns = (pattern for family in installed_families() for pattern in family.architectures)
    written = ", ".join(sorted(pattern for pattern in patterns if pattern.endswith("Pipeline") and "*" not in pattern))
    raise unusable(f"{architectures_of(checkpoint)[0]} cannot be served: {reason}. Baton also serves {written}")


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
GLM_IMAGE = FamilySpec(
    name="glm_image",
    architectures=("GlmImagePipeline",),
    pipelines=(chain_of("glm_image", _AR, _dit("tokens2diffusion")),),
    bridges={"tokens2diffusion": ("token_ids",)},
    prompter=f"{_PROMPTERS}.glm_image:Prompter",
    loader=f"{_MODELS}.glm_image:LOADER",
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
    pipelines=(chain_of("stock", _dit()),),
    prompter=f"{_PROMPTERS}.stock:Prompter",
    loader=f"{_MODELS}.stock",
    takes_prompt=False,
    auto_dtype="float32",  # as in diffusers, so that a seed draws the same picture here as there
    check=_check_stock,
)
