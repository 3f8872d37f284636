PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROMPT ?= a fox in the snow
# The tested release. `make TORCH=torch ...` takes the newest.
TORCH ?= torch==2.13.0

.PHONY: demo test test-all test-gpu lint bench bench-gpu gpu-wheels gpu-check chaos protos contract miniature calibration

demo: $(VENV)/.runtime
	$(BIN)/baton generate "$$PROMPT" -o demo.png
export PROMPT

# In the folders' order, so that the short files come last and both processes end together.
PYTEST = $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

test-all: $(VENV)/.dev
	$(PYTEST)

# DEVICE=cpu runs the same code, for a machine with no GPU.
DEVICE ?= cuda
export DEVICE

test-gpu: $(VENV)/.dev
	$(BIN)/pytest tests/gpu

bench-gpu: $(VENV)/.dev
	$(BIN)/python -m tests.benchmarks real_width real_offload real_pipelines

# These two need no virtual environment. The first needs a network, and the second a GPU.
GPU_WHEELS ?= build/gpu-wheels
GPU_PYTHON_VERSION ?= 3.12
GPU_PLATFORMS ?= manylinux_2_28_x86_64 manylinux2014_x86_64
GPU_REPORT ?= build/gpu-report.md
GPU_SECONDS ?= 460

gpu-wheels:
	rm -f "$(GPU_WHEELS)"/*.whl
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --implementation cp \
		--python-version $(GPU_PYTHON_VERSION) $(addprefix --platform ,$(GPU_PLATFORMS)) \
		--requirement tests/gpu_check/wheels.txt --dest "$(GPU_WHEELS)"

gpu-check:
	$(PYTHON) -m tests.gpu_check "$(GPU_WHEELS)" "$(GPU_REPORT)" $(GPU_SECONDS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/buf lint
	$(BIN)/buf breaking --against tests/data/contract/protos.binpb

bench: $(VENV)/.dev
	$(BIN)/python -m tests.benchmarks $(ONLY)

chaos: $(VENV)/.dev
	$(BIN)/python -m tests.chaos $(ONLY)

protos: $(VENV)/.dev
	$(BIN)/python -m grpc_tools.protoc -Iprotos --python_out=common --pyi_out=common --grpc_python_out=common protos/baton/v1/*.proto

# Adds what is new to the promise. It refuses when something that was promised has gone.
contract: $(VENV)/.dev
	$(BIN)/buf breaking --against tests/data/contract/protos.binpb
	$(BIN)/python -m tests.support.surface
	$(BIN)/buf build --exclude-source-info --exclude-path protos/baton/v1/stage.proto -o tests/data/contract/protos.binpb

# These keep freed activations in the heap, where the next step finds them with no page faults.
miniature test test-all: export MALLOC_MMAP_THRESHOLD_ = 1000000000
miniature test test-all: export MALLOC_TRIM_THRESHOLD_ = 2000000000
miniature: $(VENV)/.runtime
	$(BIN)/python -m miniature.train build/miniature
	$(BIN)/python -m miniature.score docs/miniature.png
	$(MAKE) calibration

# The miniature scores up to 5 dB less on other objects than on those of the default prompts.
calibration: $(VENV)/.runtime
	rm -rf common/baton/miniature/calibration
	$(BIN)/baton calibrate --cache-backend all --psnr 44 --dtype float32 -o common/baton/miniature/calibration
	mv common/baton/miniature/calibration/calibration.png docs/step-caches.png
	$(BIN)/baton calibrate --solver fitted --passes 5 --dtype float32 -o common/baton/miniature/calibration
	$(BIN)/baton calibrate --psnr 44 --dtype float32 -o common/baton/miniature/calibration
	mv common/baton/miniature/calibration/fast.png docs/fast.png

$(VENV)/.runtime: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
