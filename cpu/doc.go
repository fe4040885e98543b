// Package cpu is the platform that runs models on the machine's own processor.
// docs/cpu.md describes its settings, and this comment how it works.
//
// # Layout
//
// Weights are packed at load into panels. A panel holds the weights of 16 outputs,
// contiguous along the input dimension k. A tile is the kernel that multiplies up
// to 6 rows of activations by one panel. With up to 3 rows a tile takes several
// panels at once, because one core reads several streams of memory faster than
// one. A tied embedding is packed once, and serves both the lookup and the logits.
//
// With AVX-512 a panel is one vector wide, so the kernel multiplies up to 8 rows by
// 3 panels instead. It prefetches the panels that its thread will need next, even
// those of the next operator. Quantized panels are prefetched as nine streams.
//
// The KV cache is made of pages. A page holds one KV head's keys and values for 16
// slots, also as panels. The same tiles therefore compute attention, and up to 6
// queries, from grouped heads and neighbouring tokens, share each load.
//
// # Latent attention
//
// A latent cache has one row for each slot instead, which is both its key and its value.
// A worker copies a span's rows into pages of its own, and up to 48 queries share that
// cost. The rest is ordinary attention, between two matmuls for each head. In a sparse
// layer the spans cut a token's list of chosen positions instead of all its positions.
//
// # The delta rule
//
// A head's state is panels with a row for each element of a key. Its columns do not affect
// each other, so a task takes 32 of them, which fit in the L1 cache, through up to 128 tokens.
//
// # Mixtures of experts
//
// The router is a linear layer in its stored type. Each of a token's choices is one
// row of the experts' matmuls, and a counting sort groups those rows by expert. Two
// grouped matmuls follow, gate and up and then down, each one job with tasks for
// all the chosen experts. A worker prepares its own input rows, by gathering tokens
// or by SwiGLU, and a last job adds up each token's weighted results.
//
// A step whose intermediate results would exceed 16 MiB is cut into passes. The
// sorted rows are cut, not the tokens, so that an expert still gets all its tokens
// together.
//
// # Bidirectional attention
//
// An encoder has no cache, and many queries for the same keys. Its queries are therefore the
// panels, and the keys and values the rows that multiply them. The softmax runs down the
// columns, so it needs no sum across a vector. Up to 48 queries take 64 keys at a time, all
// within the L1 cache, and scale their sums down whenever their highest score rises.
//
// # LoRA
//
// An update is attention without the softmax: the rows of A are keys, and the columns of B
// are values. Attention's tiles compute it, for up to 6 rows that share a slot. One task does
// both products, so a layer costs one barrier. Only the adapter's own rank is read.
//
// # Quantization
//
// Weights of 8, 12 and 16 bits that are quantized at load have one scale for each group
// of 64 inputs, and so have their activations. A group's dot product is an exact 32-bit
// integer, which is then scaled and added in float32. The magnitudes of a group's weights
// add up to less than 2¹⁶, so the product cannot overflow. Activations are int16, which keeps
// the small ones that share a group with an outlier.
//
// A checkpoint's own integers, and int4, are coded panels instead: codes of 2 to 8 bits
// with float16 scales and offsets. They multiply bytes, up to twice as fast.
//
// Weights that are narrower than their products are unpacked in one of two ways. A few
// rows wait for memory, so their tiles unpack in registers. For more rows a worker unpacks
// a panel once into its cache, where one tile serves every width. The generator derives
// both from where each code's bits lie. With AVX-512 one kernel, the sweep, does both.
//
// # The same bits every time
//
// For one build and instruction set, a token's results do not depend on the batch,
// chunking, block size, block placement or thread count. Seven rules keep that true:
//
//   - Each matmul output is summed in order of k, a group at a time if the weights
//     are quantized. Work is split by rows and by panels, never along k.
//   - Attention reads keys and values only from the cache, in spans of 256
//     positions that are fixed by absolute position. Each span gives a partial
//     result, and these are merged from first to last, so threads can share one
//     long sequence.
//   - Bidirectional attention counts its spans from the start of the sequence.
//   - No value beyond a query's position enters its sums, not even with a weight of
//     zero, so stale contents of the cache cannot change a result.
//   - Latent attention and the delta rule have one form for prompts and for decoding.
//   - A token's experts are added in order of their indices.
//   - The last few elements of a row use the same vector arithmetic as the rest,
//     under a mask, and every sum has a fixed order.
//
// # Threads and memory
//
// The goroutine that runs the step is worker 0. Each worker is offered a run of
// neighbouring tasks, and then steals what others have left, so an operator never
// waits for a worker that has not started a task. An idle worker spins for 30 µs,
// yields its core between polls until 1 ms has passed, and then sleeps. Small
// operators run on worker 0 alone.
//
// Large buffers are anonymous mappings. Weights ask for transparent huge pages.
// Activations and the KV pool decline them, because they are seldom filled.
//
// On several NUMA nodes every mapping is interleaved, and then each linear layer is cut
// where the workers' runs of tasks pass from one node to the next.
//
// # Working on the kernels
//
// Package internal/kernel has one Set of kernels per instruction set, each tested
// against the generic one, which is pure Go. A new instruction set embeds the
// generic set and overrides what it speeds up. A new weight format is a new kind of
// Panels.
//
// Go's arm64 assembler lacks most floating-point vector instructions. The generator
// encodes them from a table, and writes each one's syntax beside its word.
//
//	go generate ./cpu/...                   # rebuild the assembly from internal/kernel/_generate
//	make test-cpu-arm64                     # the tests on arm64; needs qemu-aarch64
//	go test ./cpu -run '^$' -bench Step     # two models' shapes, against the machine's limits
//	go test ./cpu -run '^$' -bench Experts  # experts, against dense MLPs
//	go test ./cpu -run '^$' -bench Formats  # each format of weights, against bfloat16
//	go test ./cpu -run '^$' -bench Encoder  # an encoder's layer, operator by operator
//	go test ./cpu -run '^$' -bench LoRA     # steps with adapters, against steps without
//	make bench-attention                    # a decode step of each kind of attention
//
// Package roofline measures those limits: memory read bandwidth and the FMA peak.
package cpu
