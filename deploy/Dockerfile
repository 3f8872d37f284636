# From the repository's root:
#   docker build -f deploy/Dockerfile -t baton .
#   docker build -f deploy/Dockerfile -t baton:cuda --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM python:3.11-slim AS base
ENV PATH=/opt/baton/bin:$PATH PIP_NO_CACHE_DIR=1

FROM base AS torch-cpu
RUN python -m venv /opt/baton && pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu

# PyPI's build brings the CUDA libraries, and the container runtime brings the driver.
FROM base AS torch-cuda
RUN python -m venv /opt/baton && pip install torch==2.13.0

FROM torch-${DEVICE} AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY common common
COPY gateway gateway
COPY services/baton_services services/baton_services
# `video` brings x264, which is under the GPL. Leave it out of an image that must not have that.
ARG EXTRAS=bitsandbytes,gguf,s3,video
RUN pip install ".[${EXTRAS}]"

FROM base AS runtime-cpu

# Triton builds its launchers with the C compiler, with or without --compile.
FROM base AS runtime-cuda
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

FROM runtime-${DEVICE}
RUN useradd --uid 10001 --create-home baton && install -d -o baton /home/baton/.cache /home/baton/.local/share/baton
COPY --from=build /opt/baton /opt/baton
USER 10001
WORKDIR /home/baton
# Compilers write their code here and load it. Their default folders are read-only or noexec in a hardened container.
ENV TRITON_CACHE_DIR=/home/baton/.cache/triton TORCHINDUCTOR_CACHE_DIR=/home/baton/.cache/inductor
ENV CUDA_CACHE_PATH=/home/baton/.cache/cuda
ENV BATON_HOST=0.0.0.0 BATON_HTTP_PORT=8000 BATON_HEALTH_PORT=8086 BATON_METRICS_PORT=9464
EXPOSE 50051 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=30m CMD ["baton", "health", "--target", "127.0.0.1:8086"]
ENTRYPOINT ["baton"]
CMD ["serve"]
