.PHONY: wheel check-wheel lint-workflows

# A manylinux wheel without Docker. conda-forge has the glibc, GCC and CUDA that cibuildwheel uses.
MANYLINUX := $(CURDIR)/build/manylinux
MACHINE := $(shell uname -m)
CONDA_PLATFORM := linux-$(MACHINE:x86_64=64)
MANYLINUX_CXX := $(MANYLINUX)/bin/$(MACHINE)-conda-linux-gnu-g++
# The wheel is for this interpreter.
WHEEL_PYTHON ?= $(PYTHON)

# conda's compiler would write its own folder into each module's search path for libraries.
$(MANYLINUX)/.tools:
	micromamba create --quiet --yes --prefix $(MANYLINUX) --channel conda-forge \
	  sysroot_$(CONDA_PLATFORM)=2.28 gxx_$(CONDA_PLATFORM)=14 \
	  cuda-version=12.9 cuda-nvcc-impl cuda-cudart-dev cuda-cudart-static \
	  auditwheel patchelf actionlint shellcheck
	sed -i 's/%{!static:-rpath [^}]*}//' "$$($(MANYLINUX_CXX) -print-file-name=specs)"
	touch $@

# conda's libstdc++ is newer than manylinux allows, so it is linked statically.
wheel: $(MANYLINUX)/.tools
	rm -rf build/wheel/unrepaired build/wheel/repaired
	CXX=$(MANYLINUX_CXX) CUDAHOSTCXX=$(MANYLINUX_CXX) CUDACXX=$(MANYLINUX)/bin/nvcc \
	  LDFLAGS=-static-libstdc++ $(WHEEL_PYTHON) -m pip wheel --quiet --no-deps . \
	  --wheel-dir build/wheel/unrepaired --config-settings='build-dir=build/wheel/{wheel_tag}' \
	  --config-settings=cmake.define.COMMCHECK_CUDA=ON
	PATH="$(MANYLINUX)/bin:$$PATH" auditwheel repair --plat manylinux_2_28_$(MACHINE) --only-plat \
	  --wheel-dir build/wheel/repaired build/wheel/unrepaired/*.whl
	$(MANYLINUX)/bin/auditwheel show build/wheel/repaired/*.whl
	mkdir -p dist
	cp build/wheel/repaired/*.whl dist

check-wheel: WHEEL_PYTHON = $(BIN)/python
check-wheel: $(VENV)/.tools wheel
	.ci/check-wheel $(VENV) build/wheel/repaired/*.whl

lint-workflows: $(MANYLINUX)/.tools
	$(MANYLINUX)/bin/actionlint -shellcheck $(MANYLINUX)/bin/shellcheck
