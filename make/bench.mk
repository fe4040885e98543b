# scripts/bench/README.md explains these variables.
BENCH_DIR ?= bin/bench
BENCH_SHAPE = $(BENCH_DIR)/Qwen2.5-0.5B-shape

# $(call compare,MODEL) passes on whichever of the variables are set.
compare = $(PYTHON) scripts/bench/compare.py '$(1)' --belay bin/belay \
	--converter '$(or $(CONVERTER),$(error Set CONVERTER to a convert_hf_to_gguf.py; see scripts/bench/README.md))' \
	--cache '$(BENCH_DIR)' --out '$(BENCH_DIR)/$(notdir $(1:%/=%))' \
	$(if $(IK_LLAMA),--ik-llama '$(IK_LLAMA)') $(if $(LLAMA),--llama '$(LLAMA)') \
	$(if $(LLAMA_PYTHON),--llama-python '$(LLAMA_PYTHON)') \
	$(if $(CELLS),--cells $(CELLS)) $(if $(WIDTHS),--widths $(WIDTHS)) \
	$(if $(ROUNDS),--rounds $(ROUNDS)) $(if $(THREADS),--threads $(THREADS)) $(if $(PRUNE),--prune)

.PHONY: bench-experts bench-peers bench-peers-05b

bench-experts: ## Compare a mixture of experts with a dense model; downloads 3.4 GB
	go test -tags e2e -run '^$$' -bench Experts -benchtime 9x ./cmd/belay/internal/bench

bench-peers: host ## Compare speed with llama.cpp and its kin, built elsewhere
	@$(call compare,$(MODEL))

bench-peers-05b: host $(BENCH_SHAPE)/model.safetensors ## The same on random weights in Qwen2.5-0.5B's shape
	@$(call compare,$(BENCH_SHAPE))

$(BENCH_SHAPE)/model.safetensors: scripts/bench/random_checkpoint.py
	$(PYTHON) $< '$(@D)'
