# `make help` lists the targets.

# The go command fetches this release of itself, whichever one is installed.
export GOTOOLCHAIN = go1.27.3

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France, and what is it known for?
VERSION ?= $(shell cat VERSION)$(addprefix +,$(shell git describe --always --dirty --exclude '*' 2>/dev/null))
PYTHON ?= python3

GO_BUILD = go build -ldflags '-X github.com/belay-engine/belay/internal/buildinfo.version=$(VERSION)'
GENERATE = bin/belay generate '$(MODEL)' --chat --temperature 0 --prompt "$(PROMPT)"

# The linters are pinned here and in scripts/requirements-lint.txt.
GOLANGCI_LINT_VERSION = v2.15.0
GOLANGCI_LINT = bin/tools/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint
LINT_VENV = bin/tools/lint-venv

.PHONY: build host ascend sim run run-ascend-sim test test-all test-race e2e bench lint generate clean help

build: host $(if $(filter linux,$(shell go env GOOS)),ascend) ## Build the host and the plugins into bin/

host:
	CGO_ENABLED=0 $(GO_BUILD) -o bin/ ./cmd/belay ./cmd/belay-platform-cpu
	chmod go-w bin/belay bin/belay-platform-cpu

ascend:
	CGO_ENABLED=1 $(GO_BUILD) -o bin/ ./cmd/belay-platform-ascend
	chmod go-w bin/belay-platform-ascend

sim: ## Build the stand-in for the CANN libraries into bin/cann-sim
	$(MAKE) -s -C ascend/sim OUT='$(CURDIR)/bin/cann-sim'

run: host ## Download a small model and answer a prompt on the CPU
	$(GENERATE) --device cpu

run-ascend-sim: host ascend sim ## The same through the Ascend plugin, on the stand-in
	ASCEND_HOME_PATH=bin/cann-sim $(GENERATE) --device ascend --max-num-seqs 4

# The slowest packages start first, and a third runs while others wait for
# processes. `make lint` runs vet.
GO_TEST = go test -vet=off -p 3 $(1) ./test ./plugin/conformance ./host ./ascend ./...

test: ## Run the quick tests; they need neither a network nor Python
	$(call GO_TEST,-short)

test-all: ## Run every test, over the whole matrix
	$(call GO_TEST,-timeout 30m)

# The race detector slows arithmetic tenfold, so it gets the tests that are about concurrency.
RACE_PACKAGES = ./host/... ./cmd/belay ./plugin/client ./plugin/internal/... ./worker ./cpu/internal/pool ./test/soak
RACE_TESTS = Kill|Crash|Restart|CostsNoRequest|Ranks[RST]|OnOneRank|AbortedRank

test-race: export GORACE = atexit_sleep_ms=0
test-race: ## Run the tests of concurrent code with the race detector
	go test -vet=off -p 3 -race -short $(RACE_PACKAGES)
	go test -vet=off -race -short -run '$(RACE_TESTS)' ./test ./ascend

e2e: ## Check the real model against transformers, and kill the plugin 100 times
	go test -tags e2e -count=1 -timeout 30m -p 1 -v -run '^Test(Real|Fifty)' ./host/internal/tokenizer ./host/internal/chat ./test

bench: ## Measure decoding of the real model, and what the engine's features cost
	go test -tags e2e -run '^$$' -bench . -skip 'Experts|BesidePrefill|Drafters' -benchtime 30x ./cmd/belay/internal/bench
	go test -tags e2e -run '^$$' -bench BesidePrefill -benchtime 5x ./cmd/belay/internal/bench
	go test -run '^$$' -bench Queue -benchtime 30x ./host/internal/scheduler

lint: $(GOLANGCI_LINT) $(LINT_VENV)/installed ## Run the linters and type checkers
	$(GOLANGCI_LINT) run --allow-parallel-runners ./...
	cd scripts/release/apicheck && '$(CURDIR)/$(GOLANGCI_LINT)' run --allow-parallel-runners ./...
	CGO_ENABLED=0 GOOS=darwin GOARCH=arm64 go build -trimpath ./...
	$(LINT_VENV)/bin/ruff check scripts
	$(LINT_VENV)/bin/ruff format --check scripts
	$(LINT_VENV)/bin/mypy --strict --ignore-missing-imports scripts
	$(LINT_VENV)/bin/python -B -m unittest discover -s scripts/bench

generate: ## Rebuild the protobuf code and the assembly with pinned tools
	proto/generate.sh
	go generate ./cpu/...

clean: ## Remove bin/
	rm -rf bin

help: ## List the targets
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' $(MAKEFILE_LIST) | expand -t 18

include $(wildcard make/*.mk)

$(GOLANGCI_LINT):
	GOBIN='$(CURDIR)/$(@D)' go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)

$(LINT_VENV)/installed: scripts/requirements-lint.txt
	$(PYTHON) -m venv $(LINT_VENV)
	$(LINT_VENV)/bin/pip install -q -r $<
	touch $@
