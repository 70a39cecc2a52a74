PYTHON ?= python3
UV := .uv/bin/uv
BIN := .venv/bin
# SGLang's engine has no wheel for a later Python.
SGLANG_PYTHON := 3.13
# uv.lock records the registry's URLs. These requirements files work with any index.
COMPILE := $(UV) pip compile --quiet --universal --upgrade --custom-compile-command "make lock"
# Where Python may not write bytecode, every process would otherwise compile its imports again.
INSTALL := $(UV) pip install --quiet --compile-bytecode
# Most tests use one core. A file stays in one process, because its tests share servers.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
ifeq ($(shell uname -s),Linux)
SERVER := .sglang/.ready
endif

.PHONY: run test test-quick test-slow test-gpu lint notebooks peers lock

run: .venv/.ready
	$(BIN)/levsgl ask examples/ticket.json

test: .venv/.dev $(SERVER)
	$(PYTEST)

# Without SGLang servers or notebooks.
test-quick: .venv/.dev
	$(PYTEST) -m "not sglang and not notebook and not slow"

test-slow: .venv/.dev .sglang/.ready
	$(INSTALL) --python .sglang --constraint requirements/sglang.txt sglang-router==0.3.2
	$(BIN)/pytest -m slow

# On random weights, in under ten minutes.
test-gpu: .venv/.dev
	$(BIN)/pytest -m gpu --numprocesses auto --maxprocesses 8
	$(BIN)/python -m benchmarks.gpu

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# The delay keeps progress bars out of the stored outputs.
notebooks: .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" HF_HUB_DISABLE_PROGRESS_BARS=1 TQDM_DELAY=86400 \
		$(BIN)/jupyter execute --inplace notebooks/*.ipynb

peers: .peers/.ready

# Upgrades every lock file to the latest releases. The peers share the development versions, so
# that benchmarks compare on the same torch.
lock: $(UV)
	$(COMPILE) requirements/uv.in --output-file requirements/uv.txt
	$(COMPILE) pyproject.toml --python-version $$(cat .python-version) \
		--extra cpu --extra train --extra plots --extra mcp --group dev --output-file requirements/dev.txt
	$(COMPILE) requirements/sglang.in --python-version $(SGLANG_PYTHON) --output-file requirements/sglang.txt
	$(COMPILE) requirements/peers.in --python-version $$(cat .python-version) \
		--constraint requirements/dev.txt --output-file requirements/peers.txt

$(UV): requirements/uv.txt
	$(PYTHON) -m venv --clear .uv
	.uv/bin/pip install --quiet --requirement $<

.venv/.ready: requirements/dev.txt pyproject.toml .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	$(INSTALL) --python .venv --constraint $< --editable ".[cpu]"
	touch $@

# decider-ai is a reference for tests. Its GPU kernels would replace those of transformers.
.venv/.dev: .venv/.ready | $(UV)
	$(INSTALL) --python .venv --requirement requirements/dev.txt
	$(INSTALL) --python .venv --no-deps decider-ai==1.10.0
	touch $@

# A real SGLang server for a CPU. Its declared dependencies are the CUDA stack, hence --no-deps.
# uv downloads the interpreter if it finds none; PYENV_VERSION lets it find one that pyenv manages.
.sglang/.ready: requirements/sglang.txt pyproject.toml | $(UV)
	PYENV_VERSION=$(SGLANG_PYTHON) $(UV) venv --quiet --clear --python $(SGLANG_PYTHON) .sglang
	$(INSTALL) --python .sglang --no-deps --requirement $< \
		sglang==1.0.1 compressed-tensors==0.18.0 --editable .
	touch $@

.peers/.ready: requirements/peers.txt .python-version | $(UV)
	$(UV) venv --quiet --clear .peers
	$(INSTALL) --python .peers --requirement $<
	touch $@
