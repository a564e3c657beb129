MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
STUBS_OUT ?= .
FORMATS_PIP := .venv-formats/bin/python -m pip install --quiet --no-deps

# On a machine that has everything already and no network: make check-cuda USE=python3
USE ?= $(BIN)/python
NEEDS := $(if $(filter $(BIN)/python,$(USE)),install)

.PHONY: install serve test test-all fuzz lint check-cuda check-models check-operations check-oldest check-deploy check-agents check-formats bench bench-limits bench-peers bench-router bench-balance bench-splitting bench-planner bench-tensor-parallel bench-policies bench-reliability bench-harness bench-speculation bench-kv-tier bench-autoscaling bench-cuda stubs check-stubs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@echo 'Installing into .venv, which takes a few minutes the first time.'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

serve: install
	$(BIN)/phasesplit serve $(MODEL) $(ARGS)

test: install
	$(BIN)/pytest -n 2 $(or $(ARGS),-m 'not slow')

test-all: install
	$(BIN)/pytest -n 2 $(ARGS)

fuzz: install
	$(BIN)/python -m tests.isolation.fuzzer $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-cuda: $(NEEDS)
	$(USE) -m pytest tests/cuda $(ARGS)

check-models: $(NEEDS)
	$(USE) -m pytest tests/full_size $(ARGS)

check-operations: $(NEEDS)
	$(USE) -m pytest tests/operations $(ARGS)

check-oldest:
	PYTHON=$(PYTHON) .ci/check-oldest $(ARGS)

# docs/containers.md lists the other programs that check-deploy needs.
.venv-deploy/installed:
	npm install --prefix .venv-deploy --ignore-scripts --no-audit --no-fund \
		@grafana/schema@13.2.3 dockerfile-utils@0.16.3 ts-json-schema-generator@2.4.0
	touch $@

check-deploy: $(NEEDS) .venv-deploy/installed
	$(USE) -m pytest tests/deploy -rs $(ARGS)

# The frameworks have their own environment, so that they never constrain the server's versions.
.venv-agents/installed: tests/agents/requirements.txt
	$(PYTHON) -m venv .venv-agents
	.venv-agents/bin/python -m pip install --quiet --requirement $<
	touch $@

check-agents: $(NEEDS) .venv-agents/installed
	$(USE) -m pytest tests/agents $(ARGS)

# The quantization tools share the server's torch and transformers, and pin other versions of them.
# So they are installed without dependencies, into an environment that can also import from .venv.
.venv-formats/installed: tests/formats_by_tool/requirements.txt | $(NEEDS)
	$(USE) -m venv .venv-formats
	$(USE) -c 'import site; print(*site.getsitepackages(), sep="\n")' \
		> "$$(echo .venv-formats/lib/python*/site-packages)/server.pth"
	$(FORMATS_PIP) --upgrade setuptools wheel
	$(FORMATS_PIP) --no-build-isolation --requirement $<
	$(FORMATS_PIP) --upgrade --target .venv-formats/older compressed-tensors==0.13.0
	touch $@

check-formats: $(NEEDS) .venv-formats/installed
	$(USE) -m pytest tests/formats_by_tool $(ARGS)

bench-cuda: $(NEEDS)
	$(USE) -m benchmarks.gpu $(ARGS)

bench: install
	$(BIN)/python -m benchmarks.cpu --model $(MODEL) $(ARGS)

bench-peers bench-router bench-balance bench-splitting bench-planner bench-reliability bench-speculation bench-kv-tier: bench-%: install
	$(BIN)/python -m benchmarks.$(subst -,_,$*) --model $(MODEL) $(ARGS)

bench-tensor-parallel: install
	$(BIN)/python -m benchmarks.tensor_parallel --model HuggingFaceTB/SmolLM2-360M-Instruct $(ARGS)

bench-harness bench-limits bench-policies bench-autoscaling: bench-%: install
	$(BIN)/python -m benchmarks.$* $(ARGS)

# Stubs refuse a grpcio or protobuf older than their generator, so it is the oldest supported.
.venv-stubs/installed:
	$(PYTHON) -m venv .venv-stubs
	.venv-stubs/bin/python -m pip install --quiet grpcio-tools==1.71.0 mypy-protobuf==3.6.0
	touch $@

stubs: .venv-stubs/installed
	PATH="$(CURDIR)/.venv-stubs/bin:$$PATH" python -m grpc_tools.protoc --proto_path=proto \
		$(foreach kind,python grpc_python mypy mypy_grpc,--$(kind)_out=$(STUBS_OUT)) \
		proto/phasesplit/v1/*.proto

check-stubs:
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(MAKE) stubs STUBS_OUT="$$fresh" && \
		diff -r -x __init__.py -x __pycache__ "$$fresh/phasesplit/v1" phasesplit/v1
