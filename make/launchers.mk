.PHONY: test-launchers

# The frameworks stay out of the development environment, where they would change what Lightning
# and Accelerate import.
LAUNCHERS := build/launchers
SLURM := slurmctld slurmd slurm-client

# The recipes of docs/launchers.md. Needs root, for Debian's packages and for network namespaces.
test-launchers: install $(LAUNCHERS)/.tools
	dpkg --status $(SLURM) iproute2 nftables >/dev/null 2>&1 || { apt-get update -qq && \
	  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
	  $(SLURM) iproute2 nftables; }
	$(LAUNCHERS)/bin/python -m pytest tests/guard/starting/*_launchers.py $(ARGS)

$(LAUNCHERS)/.tools: SITE := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
$(LAUNCHERS)/.tools: make/launchers.mk | install
	$(BIN)/python -m venv --clear --without-pip $(LAUNCHERS)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" \
	  >"$$($(LAUNCHERS)/bin/python $(SITE))/borrowed.pth"
	DS_BUILD_OPS=0 $(LAUNCHERS)/bin/python -m pip install --quiet --no-build-isolation \
	  '$(TORCH)' 'deepspeed~=0.20.4' 'transformers~=5.27.1'
	touch $@
