.PHONY: test-cpu-arm64 bench-attention

test-cpu-arm64: ## Test the NEON kernels against their Go twins; needs qemu-aarch64
	GOARCH=arm64 CGO_ENABLED=0 go test -trimpath -exec qemu-aarch64 ./cpu/...

bench-attention: ## Time the CPU's decode in a window, a delta, a latent and a sparse layer
	go test -run '^$$' -bench Attention -benchtime 300x ./cpu
