"""The names that flags and settings choose among. It imports nothing, so that the command line starts quickly."""

from typing import Literal

Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Quantization = Literal["int8", "fp8", "int4"]
Offload = Literal["none", "components", "blocks"]
CacheType = Literal["ram", "disk"]
ChatImages = Literal["content", "images"]

OWN, FITTED = "own", "fitted"
SOLVERS = [OWN, "euler", "euler_ancestral", "heun", "ddim", "dpmpp_2m", "dpmpp_2m_karras", "dpmpp_2m_sde", "unipc"]
SOLVERS += ["deis", FITTED]
BACKENDS_HELP = "cache_dit, tea_cache, mag_cache, sea_cache, step_cache or none"
