# HunyuanImage-3 on two machines with eight GPUs of 80 GB each. The sizes are calculated; see docs/sizing.md.
# Give both the same BATON_CLUSTER_TOKEN. The first has the gateway and two DiT replicas:
#   baton serve --config deploy/hunyuan-image-3/two-machines.yaml
# The second, gpu-2 below, has two AR replicas, so each stage outlives the loss of a worker:
#   export BATON_MODEL=tencent/HunyuanImage-3.0-Instruct BATON_HOST=0.0.0.0
#   export BATON_TENSOR_PARALLEL=4 BATON_COMPILE=true BATON_CACHE_SIZE=32GiB BATON_DRAIN_SECONDS=120
#   baton worker ar --device cuda:0,1,2,3 --port 50052 &
#   baton worker ar --device cuda:4,5,6,7 --port 50054 &
version: 1
drain_seconds: 120
models:
  hunyuan-image-3:
    model: tencent/HunyuanImage-3.0-Instruct # or a folder
    stages:
      ar: {addresses: ["gpu-2:50052", "gpu-2:50054"]}
      dit: {replicas: 2, tensor_parallel: 4, device: "cuda:0,1,2,3,4,5,6,7", compile: true}
