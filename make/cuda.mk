NVCC ?= nvcc

.PHONY: cuda-spills cuda-spills-oldest cuda-check

# Needs nvcc but no GPU. Fails if a kernel spills registers or uses local memory on any
# architecture from Turing on. On Volta one register spills, which still beats a copy to the host.
cuda-spills:
	mkdir -p build
	set -e; for kernel in csrc/*/cuda/kernel.cu; do $(NVCC) -std=c++17 -Icsrc --threads=0 --Werror=all-warnings \
	  --ptxas-options=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error \
	  $$($(NVCC) --list-gpu-code | sed -nE 's/^sm_(7[5-9]|[89].|1..)$$/-gencode=arch=compute_\1,code=&/p') \
	  -c $$kernel -o build/cuda-spills.o; done

# The kernel uses all its registers, and each toolkit allocates them differently.
OLDEST_CUDA := 12.0
OLDEST_TOOLKIT := build/cuda-$(OLDEST_CUDA)

# It refuses a GCC after 12, so one comes with it.
cuda-spills-oldest:
	[ -x $(OLDEST_TOOLKIT)/bin/nvcc ] || micromamba create --quiet --yes --prefix ./$(OLDEST_TOOLKIT) \
	  --channel conda-forge cuda-version=$(OLDEST_CUDA) cuda-nvcc-impl cuda-cudart-dev gxx=12
	$(MAKE) cuda-spills NVCC='$(OLDEST_TOOLKIT)/bin/nvcc -ccbin $(OLDEST_TOOLKIT)/bin/g++'

# Also runs the kernel's source on the CPU over more than 4 GiB.
cuda-check: install cuda-spills
	$(BIN)/python -c 'import commcheck._native_cuda'
	$(BIN)/python -m pytest --numprocesses 2 tests/buffers/slow_kernel_on_cpu.py

GPU_STEPS := test-gpu-kernel bench-gpu-kernel test-gpu-collectives test-gpu-sanitizer \
  bench-gpu-collectives

.PHONY: test-gpu install-gpu $(GPU_STEPS)

# The environment to test in. It must hold the dependencies already: nothing is downloaded.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
# Each test's ranks spend most of their time starting CUDA and NCCL.
GPU_WORKERS ?= 4
COMPUTE_SANITIZER ?= compute-sanitizer
GPU_COUNT = $(GPU_PYTHON) -c 'import torch; print(torch.cuda.device_count())'
GPU_PYTEST = $(GPU_PYTHON) -m pytest -m gpu --tb=short
# Collecting the other test files would need the frameworks that they import.
GPU_FILES = $(shell grep -rlE --include='test_*.py' 'EVERYWHERE|NCCL_PAIR|with_stand_ins|mark\.gpu' tests)
GPU_RANKS_PYTEST = $(GPU_PYTEST) --numprocesses $(GPU_WORKERS) --dist worksteal \
  $(filter-out tests/buffers/%,$(GPU_FILES)) $(ARGS)

# A step that fails does not hold back the others.
test-gpu:
	$(MAKE) --keep-going --jobs=1 $(GPU_STEPS)

$(GPU_STEPS): export COMMCHECK_TEST_REQUIRE_GPU = 1
$(GPU_STEPS): install-gpu

install-gpu:
	@$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit( \
	  f"make test-gpu needs a GPU, and torch {torch.__version__} in {sys.prefix} finds none")'
	$(GPU_PYTHON) -m pip install --quiet --no-index --no-build-isolation --no-deps \
	  --config-settings=cmake.define.COMMCHECK_CUDA=ON --editable .

test-gpu-kernel:
	$(GPU_PYTEST) $(filter tests/buffers/%,$(GPU_FILES)) $(ARGS)

# Ranks get a GPU each where there are enough. With fewer than the largest test needs, a second pass
# lets them share one, so that no test is left out.
test-gpu-collectives:
	[ $$($(GPU_COUNT)) -lt 2 ] || $(GPU_RANKS_PYTEST)
	[ $$($(GPU_COUNT)) -ge 3 ] || COMMCHECK_TEST_SHARE_GPU=1 $(GPU_RANKS_PYTEST)

# Without torch's cache, the sanitizer sees the end of each tensor.
test-gpu-sanitizer:
	set -e; for tool in memcheck racecheck synccheck; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(COMPUTE_SANITIZER) --tool $$tool --error-exitcode 1 \
	    --kernel-name kns=crc32c_kernel --kernel-name kns=summary_kernel --report-api-errors no --launch-timeout 300 \
	    $(GPU_PYTEST) tests/buffers/test_gpu_sanitizer.py; \
	done

bench-gpu-kernel:
	$(GPU_PYTHON) bench/checksum_cuda.py

bench-gpu-collectives:
	$(GPU_PYTHON) bench/collectives_cuda.py
