# docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build
x-worker: &worker
  build:
    args: {DEVICE: cuda}
  environment:
    BATON_DEVICE: cuda # so that a missing GPU is an error
  shm_size: 4gb # NCCL needs more than a container's 64 MiB
  ulimits: {memlock: -1} # and it pins its buffers
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: 1, capabilities: [gpu]}

services:
  ar: *worker
  dit: *worker
