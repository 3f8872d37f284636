"""How things are computed: attention, sampling, experts, quantization, LoRA and compiling."""
