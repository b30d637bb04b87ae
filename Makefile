# Targets run in .venv, which they set up. `make test PYTHON=/path/to/python` uses that interpreter
# as it is if it has torch, and otherwise makes .venv from it.
HAS_TORCH := $(if $(PYTHON),$(shell $(PYTHON) -c "import torch; print('yes')" 2>/dev/null))
RUN := $(if $(HAS_TORCH),$(PYTHON),.venv/bin/python)
READY := $(if $(HAS_TORCH),,.venv/ready)
# Two files at a time. A given interpreter may lack pytest-xdist.
WORKERS := $(if $(HAS_TORCH),,-n 2 --dist loadfile)
# One of each minor release after 3.6, oldest first.
LATER_TRITONS := $(addprefix triton-,3.7.1 3.8.0 3.9.0)
OTHER_TORCHES := torch-2.11.0 torch-2.16.0

.PHONY: demo test sweeps models lint oldest-torch newest-torch $(OTHER_TORCHES) \
	later-tritons newest-triton $(LATER_TRITONS)

demo: $(READY)
	OMP_NUM_THREADS=1 $(RUN) -m torch.distributed.run --standalone --nproc-per-node 2 \
		-m ring_flash_attn check

test: $(READY)
	OMP_NUM_THREADS=1 $(RUN) -m pytest $(WORKERS) -m "not sweep" $(ARGS)

sweeps: $(READY)
	OMP_NUM_THREADS=1 $(RUN) -m pytest $(WORKERS:loadfile=load) -m sweep $(ARGS)

# Every family of transformers, every trainer, and a pretrained model. Too long for CI.
models: $(READY)
	RING_FLASH_ATTN_SLOW=1 OMP_NUM_THREADS=1 $(RUN) -m pytest -s -m slow $(ARGS)

# The oldest one's compiler has given wrong gradients, and the newest is what pip brings. Too large for CI.
oldest-torch: $(firstword $(OTHER_TORCHES))

newest-torch: $(lastword $(OTHER_TORCHES))

$(OTHER_TORCHES): %: $(READY) build/%/ready
	PYTHONPATH=$(CURDIR)/build/$@ OMP_NUM_THREADS=1 $(RUN) -m pytest $(WORKERS) $(ARGS)

# `make test` compiles on the Triton that is installed, which is 3.6 unless torch brought its own.
later-tritons: $(LATER_TRITONS)

newest-triton: $(lastword $(LATER_TRITONS))

$(LATER_TRITONS): %: $(READY) build/%/ready
	PYTHONPATH=build/$@ OMP_NUM_THREADS=1 $(RUN) -m pytest tests/kernels/test_every_kernel.py

lint: $(READY)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -c "from importlinter.cli import lint_imports_command as run; run()" --no-cache --no-logo
	$(RUN) -m mypy

.venv/ready: requirements-dev.txt pyproject.toml
	$(or $(PYTHON),python3) -m venv .venv
	$(RUN) -m pip install --quiet -r requirements-dev.txt
	$(RUN) -c "import triton" 2>/dev/null || \
		$(RUN) -m pip install --quiet "triton==3.6.0; sys_platform == 'linux'"
	$(RUN) -m pip install --quiet --no-deps --editable .
	touch $@

build/triton-%/ready: | $(READY)
	$(RUN) -m pip install --quiet --no-compile --no-deps --upgrade --target $(@D) triton==$*
	touch $@

build/torch-%/ready: | $(READY)
	$(RUN) -m pip install --quiet --upgrade --target $(@D) torch==$*
	touch $@
