//go:build linux && cgo

package ascend

import (
	"errors"
	"math"
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// checks lists the self-test. Copies and picks must be exact. The other bounds
// leave a card room to round its intermediate results.
func checks() []check {
	return []check{
		{"Embedding", 0, checkEmbedding},
		{"IndexSelect", 0, checkIndexSelect},
		{"Matmul", 2, func(t *trial) { checkLinear(t, false) }},
		{"Addmm", 4, func(t *trial) { checkLinear(t, true) }},
		{"Quantize and QuantMatmulV5", 4, checkStaticInt8},
		{"DynamicQuant and QuantMatmulV5", 4, checkDynamicInt8},
		{"InplaceAdd", 2, checkAddBias},
		{"RmsNorm", 4, checkRMSNorm},
		{"AddRmsNorm", 4, checkAddRMSNorm},
		{"RopeWithSinCosCache, head size 64", 4, func(t *trial) { checkRoPE(t, 4, 2, 64, enqueueEagerly) }},
		{"RopeWithSinCosCache, head size 128", 4, func(t *trial) { checkRoPE(t, 4, 2, 128, enqueueEagerly) }},
		{"RopeWithSinCosCache, 64 heads", 4, func(t *trial) { checkRoPE(t, 64, 8, 128, enqueueEagerly) }},
		{"RopeWithSinCosCache, 45 heads to one", 4, func(t *trial) { checkRoPE(t, 45, 1, 128, enqueueEagerly) }},
		{"SwiGlu", 4, checkSwiGLU},
		{"ScatterNdUpdate", 0, checkScatter},
		{"FusedInferAttentionScoreV3, head size 64", 4, func(t *trial) { checkAttention(t, 64, decodeFused) }},
		{"FusedInferAttentionScoreV3, head size 128", 4, func(t *trial) { checkAttention(t, 128, decodeFused) }},
		{"FusedInferAttentionScoreV3, shared blocks", 4, checkSharedBlocks},
		{"IncreFlashAttentionV4, head size 64", 4, func(t *trial) { checkAttention(t, 64, decodePaged) }},
		{"IncreFlashAttentionV4, head size 128", 4, func(t *trial) { checkAttention(t, 128, decodePaged) }},
		{"ArgMax, first of equals", 0, checkArgMax},
		{"Topk", 0, checkTopK},
		{"Mul and LogSumExp, in float32", 0x1p-6, checkLogSum},
		{"LogSumExp of NaN and +Inf", 0, checkNotFinite},
		{"Graph replay with new lengths", 4, checkGraph},
	}
}

const checkRows, checkCols = 5, 256

func rowsOf(values []float32, cols int, rows ...int) (out []float32) {
	for _, row := range rows {
		out = append(out, values[row*cols:(row+1)*cols]...)
	}
	return out
}

func checkEmbedding(t *trial) {
	values, out := t.random(7*checkCols), t.empty(3, checkCols)
	t.dev.Embed(out, linear{{weight: t.upload(checkCols, values)}}, indices[int32](t, plugin.Int32, 6, 0, 3))
	t.compare(rowsOf(values, checkCols, 6, 0, 3), t.read(out))
}

func checkIndexSelect(t *trial) {
	values, out := t.random(7*checkCols), t.empty(3, checkCols)
	t.dev.Gather(out, t.upload(checkCols, values), indices[int32](t, plugin.Int32, 2, 6, 2))
	t.compare(rowsOf(values, checkCols, 2, 6, 2), t.read(out))
}

func checkScatter(t *trial) {
	old, updates := t.random(4*checkCols), t.random(2*checkCols)
	target := t.upload(checkCols, old)
	t.dev.stream.Scatter(matrix(target), matrix(indices[int32](t, plugin.Int32, 3, 1)), matrix(t.upload(checkCols, updates)))
	t.compare(rowsOf(slices.Concat(old, updates), checkCols, 0, 5, 2, 4), t.read(target))
}

func checkLinear(t *trial, biased bool) {
	const outputs = 48
	x, weight, bias := t.random(checkRows*checkCols), t.random(outputs*checkCols), make([]float32, outputs)
	p, out := projection{weight: t.upload(checkCols, weight)}, t.empty(checkRows, outputs)
	if biased {
		bias = t.random(outputs)
		p.bias = t.upload(outputs, bias)
	}
	t.dev.Linear([]device.Tensor{out}, t.upload(checkCols, x), linear{p})
	t.compare(project(x, weight, bias, checkCols), t.read(out))
}

func project(x, weight, bias []float32, cols int) (out []float32) {
	for row := range slices.Chunk(x, cols) {
		for n, b := range bias {
			sum := float64(b)
			for k, v := range row {
				sum += float64(v) * float64(weight[n*cols+k])
			}
			out = append(out, float32(sum))
		}
	}
	return out
}

// checkEpsilon is large enough to show in the results.
const checkEpsilon = 0.5

func checkRMSNorm(t *trial) {
	x, weight, out := t.random(checkRows*checkCols), t.random(checkCols), t.empty(checkRows, checkCols)
	t.dev.RMSNorm(out, t.upload(checkCols, x), t.upload(checkCols, weight), checkEpsilon)
	t.compare(rmsNorm(x, weight), t.read(out))
}

func checkAddRMSNorm(t *trial) {
	x, residual, weight := t.random(checkRows*checkCols), t.random(checkRows*checkCols), t.random(checkCols)
	out, sum := t.empty(checkRows, checkCols), t.empty(checkRows, checkCols)
	t.dev.AddRMSNorm(out, sum, t.upload(checkCols, x), t.upload(checkCols, residual), t.upload(checkCols, weight), checkEpsilon)
	for i := range x {
		x[i] += residual[i]
	}
	t.compare(x, t.read(sum))
	t.compare(rmsNorm(x, weight), t.read(out))
}

func rmsNorm(x, weight []float32) (out []float32) {
	for row := range slices.Chunk(x, len(weight)) {
		squares := 0.0
		for _, v := range row {
			squares += float64(v * v)
		}
		for i, v := range row {
			out = append(out, v*weight[i]/float32(math.Sqrt(squares/float64(len(row))+checkEpsilon)))
		}
	}
	return out
}

// An enqueuer is a way to run a check's operators: as they come, or in a graph.
type enqueuer func(t *trial, operators func())

func enqueueEagerly(_ *trial, operators func()) { operators() }

// enqueueAsGraph computes nothing eagerly, so that only the replay can give the results.
func enqueueAsGraph(t *trial, operators func()) {
	t.dev.stream.Measure(operators)
	t.dev.stream.Replay(t.dev.stream.Capture(operators))
}

func checkRoPE(t *trial, qHeads, kHeads, size int, enqueue enqueuer) {
	positions, half := []int64{4, 0, 9}, size/2
	table, q, k := t.random(10*size), t.random(3*qHeads*size), t.random(3*kHeads*size)
	rotate := func(x []float32, heads int) []float32 {
		out := make([]float32, len(x))
		for head := range len(x) / size {
			angles := table[int(positions[head/heads])*size:]
			for j := range half {
				at, cos, sin := head*size+j, angles[j], angles[half+j]
				out[at], out[at+half] = x[at]*cos-x[at+half]*sin, x[at+half]*cos+x[at]*sin
			}
		}
		return out
	}
	qOut, kOut := t.empty(3, qHeads*size), t.empty(3, kHeads*size)
	qIn, kIn, at, angles := t.upload(qHeads*size, q), t.upload(kHeads*size, k), indices(t, plugin.Int64, positions...), t.upload(size, table)
	enqueue(t, func() { t.dev.RoPE(qOut, kOut, qIn, kIn, at, angles) })
	t.compare(rotate(q, qHeads), t.read(qOut))
	t.compare(rotate(k, kHeads), t.read(kOut))
}

func checkSwiGLU(t *trial) {
	x, out := t.random(checkRows*2*checkCols), t.empty(checkRows, checkCols)
	t.dev.SwiGLU(out, t.upload(2*checkCols, x))
	t.compare(swiGLU(x, checkCols), t.read(out))
}

func swiGLU(x []float32, cols int) (out []float32) {
	for row := range slices.Chunk(x, 2*cols) {
		for i, gate := range row[:cols] {
			out = append(out, gate/float32(1+math.Exp(float64(-gate)))*row[cols+i])
		}
	}
	return out
}

// checkVocab is as large as a real vocabulary, for which CANN has other kernels.
const checkVocab = 49_152

// selectFrom returns the device's selection from one row, or none after an error.
func (t *trial) selectFrom(logits []float32, want device.Want) []device.Selection {
	selected, err := t.dev.Select(t.upload(len(logits), logits), []device.Want{want})
	t.note(err)
	return selected
}

func checkArgMax(t *trial) {
	logits := t.random(checkVocab)
	logits[1234], logits[1235], logits[40_000] = 9, 9, 9
	for _, s := range t.selectFrom(logits, device.Want{Kind: device.WantBest}) {
		t.compare([]float32{1234}, []float32{float32(s.Tokens[0])})
	}
}

func checkTopK(t *trial) {
	logits := t.random(checkVocab)
	for _, s := range t.selectFrom(logits, device.Want{Kind: device.WantLikeliest, Temperature: 1}) {
		t.compare(slices.Sorted(slices.Values(logits))[checkVocab-numCandidates:], slices.Sorted(slices.Values(s.Logits)))
		for i, token := range s.Tokens {
			if token < 0 || token >= checkVocab || logits[token] != s.Logits[i] || slices.Index(s.Tokens, token) != i {
				t.note(errors.New("the indices are not those of the values"))
			}
		}
	}
}

func checkLogSum(t *trial) {
	const temperature = 0.7
	logits, sum := t.random(checkVocab), 0.0
	for _, logit := range logits {
		sum += math.Exp(float64(logit) / temperature)
	}
	for _, s := range t.selectFrom(logits, device.Want{Kind: device.WantLikeliest, Temperature: temperature}) {
		t.compare([]float32{float32(math.Log(sum))}, []float32{s.LogSum})
	}
}

func checkNotFinite(t *trial) {
	for _, bad := range []float64{math.NaN(), math.Inf(1)} {
		logits := t.random(checkVocab)
		logits[777] = float32(bad)
		for _, want := range []device.Want{{Kind: device.WantBest}, {Kind: device.WantLikeliest, Temperature: 1}} {
			for _, s := range t.selectFrom(logits, want) {
				if math.Abs(float64(s.LogSum)) <= math.MaxFloat32 {
					t.note(errors.New("the sum is finite, so a model that overflows would go unnoticed"))
				}
			}
		}
	}
}
