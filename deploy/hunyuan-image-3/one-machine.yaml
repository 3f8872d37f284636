# HunyuanImage-3 on one machine with eight GPUs of 80 GB. The sizes are calculated; see docs/sizing.md.
#   baton serve --config deploy/hunyuan-image-3/one-machine.yaml --dry-run
version: 1
cache_size: 32GiB # of RAM; a token takes 128 KiB
drain_seconds: 120
models:
  hunyuan-image-3:
    model: tencent/HunyuanImage-3.0-Instruct # or a folder
    stages:
      ar: {tensor_parallel: 4, device: "cuda:0,1,2,3", compile: true}
      dit: {tensor_parallel: 4, device: "cuda:4,5,6,7", compile: true}
