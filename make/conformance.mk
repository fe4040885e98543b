.PHONY: conformance example-plugin

conformance: host ascend sim ## Run the conformance suite on the CPU and on the stand-in
	bin/belay conformance --device cpu
	ASCEND_HOME_PATH=bin/cann-sim bin/belay conformance --device ascend

example-plugin: host ## Build the example platform, prove it correct, and generate with it
	go test -C examples/platform .
	set -e; dir=$$(mktemp -d); trap 'rm -rf "$$dir"' EXIT; \
	CGO_ENABLED=0 go build -C examples/platform -o "$$dir/belay-platform-example" .; \
	chmod go-w "$$dir/belay-platform-example"; \
	bin/belay conformance --plugin-dir "$$dir" --device example; \
	for model in llama glm4-moe; do \
		bin/belay generate testdata/models/$$model --plugin-dir "$$dir" --device example --temperature 0 --max-tokens 16 --prompt Hello; \
	done
