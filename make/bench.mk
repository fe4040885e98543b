# scripts/bench/README.md explains these variables.
BENCH_DIR ?= bin/bench
BENCH_EXPERTS = ibm-granite/granite-3.1-1b-a400m-instruct
BENCH_WIDE = $(BENCH_DIR)/Qwen3-8B-width

# $(call compare,MODEL) passes on whichever of the variables are set.
compare = $(PYTHON) scripts/bench/compare.py '$(1)' --belay bin/belay \
	--converter '$(or $(CONVERTER),$(error Set CONVERTER to a convert_hf_to_gguf.py; see scripts/bench/README.md))' \
	--cache '$(BENCH_DIR)' --out '$(or $(RESULTS),$(BENCH_DIR))/$(notdir $(1:%/=%))' \
	$(if $(IK_LLAMA),--ik-llama '$(IK_LLAMA)') $(if $(PEERS),--peers $(PEERS)) \
	$(if $(CELLS),--cells $(CELLS)) $(if $(WIDTHS),--widths $(WIDTHS)) \
	$(if $(ROUNDS),--rounds $(ROUNDS)) $(if $(THREADS),--threads $(THREADS)) \
	$(if $(TRIALS),--trials) $(if $(PRUNE),--prune)

.PHONY: bench-experts bench-peers bench-peers-granite bench-peers-wide

bench-experts: ## Compare a mixture of experts with a dense model; downloads 3.4 GB
	go test -tags e2e -run '^$$' -bench Experts -benchtime 9x ./cmd/belay/internal/bench

bench-peers: host ## Compare speed with OpenVINO GenAI, llama.cpp and ik_llama.cpp
	@$(call compare,$(MODEL))

# OpenVINO needs over 10 GB for this model, so it runs only when PEERS names it.
bench-peers-granite: PEERS ?= ik llama
bench-peers-granite: host ## The same on Granite's mixture of experts
	@$(call compare,$(BENCH_EXPERTS))

bench-peers-wide: host $(BENCH_WIDE)/model.safetensors ## The same on two random layers of Qwen3-8B's width
	@$(call compare,$(BENCH_WIDE))

$(BENCH_WIDE)/model.safetensors:
	$(PYTHON) scripts/bench/wide_checkpoint.py '$(@D)'

.PHONY: bench-embeddings bench-images bench-drafters

bench-embeddings: host ## Compare embedding with sentence-transformers, ONNX Runtime and OpenVINO
	$(PYTHON) scripts/bench/embeddings.py --belay bin/belay $(if $(ROUNDS),--rounds $(ROUNDS))

bench-images: host ## Compare SmolVLM's first token with transformers'
	$(PYTHON) scripts/bench/first_token.py --belay bin/belay $(if $(ROUNDS),--rounds $(ROUNDS))

bench-drafters: ## Measure SmolLM2-360M with and without a draft model
	go test -tags e2e -run '^$$' -bench Drafters -benchtime 5x ./cmd/belay/internal/bench
