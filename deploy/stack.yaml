# baton serve --config deploy/stack.yaml
version: 1
port: 50051
models:
  miniature: # the first model is the default; with no `model` key it is the bundled one
    cache_backend: sea_cache
    stages:
      ar: {dtype: float32}
      dit: {replicas: 2, max_batch: 4}
  miniature-text:
    pipeline: hunyuan_image3_ar
