# docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build
x-worker: &worker
  build:
    args: {DEVICE: cuda}
  environment:
    BATON_DEVICE: cuda # so that a missing GPU is an error
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: 1, capabilities: [gpu]}

services:
  ar: *worker
  dit: *worker
