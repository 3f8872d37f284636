"""GLM-Image: a language model writes a coarse grid of image tokens, and a transformer draws from those."""

from baton_services.models.diffusion.loader import DiffusersLoader
from baton_services.models.glm_image.dit import GlmDit
from baton_services.models.glm_image.prior import Prior
from baton_services.weights.diffusers_lora import LoraFiles

LOADER = DiffusersLoader(Prior, GlmDit, LoraFiles(networks=("transformer", "text_encoder")))
