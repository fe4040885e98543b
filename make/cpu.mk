.PHONY: test-cpu-arm64

test-cpu-arm64: ## Test the NEON kernels against their Go twins; needs qemu-aarch64
	GOARCH=arm64 CGO_ENABLED=0 go test -exec qemu-aarch64 ./cpu/...
