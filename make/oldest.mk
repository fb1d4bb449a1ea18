.PHONY: install-oldest test-oldest test-oldest-quick

# The oldest torch and Python, and NumPy 1. conda-forge has a small build for the CPU.
OLDEST := build/oldest
OLDEST_PYTHON := $(OLDEST)/bin/python
OLDEST_PYTEST := $(OLDEST_PYTHON) -m pytest --numprocesses 2 --dist worksteal

install-oldest: $(OLDEST)/.built

test-oldest: install-oldest
	$(OLDEST_PYTEST) $(ARGS)

# About a minute: what depends most on torch's stores, tensors and launchers.
test-oldest-quick: install-oldest
	$(OLDEST_PYTEST) tests/torch_api tests/ops/test_groups.py tests/ops/test_pickling.py \
	  tests/integrations/test_mmengine.py 'tests/integrations/test_examples.py::test_example[with_mmengine]' \
	  tests/rounds/test_store_host.py tests/cli/doctor/test_master.py $(ARGS)

$(OLDEST)/.tools: requirements-dev.txt make/oldest.mk
	[ -x $(OLDEST_PYTHON) ] || micromamba create --quiet --yes --prefix $(abspath $(OLDEST)) \
	  --channel conda-forge python=3.10 'pytorch=2.1.*=cpu_generic*' 'numpy<2' pip
	$(OLDEST_PYTHON) -m pip install --quiet 'torch==2.1.*' 'numpy<2' -r requirements-dev.txt
	touch $@

$(OLDEST)/.built: $(OLDEST)/.tools pyproject.toml python/commcheck-guard.pth $(NATIVE)
	$(OLDEST_PYTHON) -m pip install --quiet --no-build-isolation --no-deps --editable . \
	  --config-settings=cmake.define.COMMCHECK_CUDA=OFF --config-settings=build-dir=$(OLDEST)/cmake
	touch $@
