package cpu

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker"
)

// stack is a Llama-shaped model with random weights and a tied embedding, which
// calls the operators as the model runner does.
type stack struct {
	*dev
	spec      attention.Spec
	backend   attention.Backend
	adapter   adapter
	embedding device.Linear
	layers    []stackLayer
	// lowRanks holds the slots of the linear layers that have some.
	lowRanks map[device.Linear]device.LowRank

	norm, angles                                      device.Tensor
	x, h, sumA, sumB, q, k, v, qr, kr, both, act, out device.Tensor
}

type stackLayer struct {
	qkv, output, gateUp, down device.Linear
	// experts, unless it is nil, takes the place of gateUp and down.
	experts device.Experts
	cache   attention.Cache
}

func newStack(t testing.TB, d *dev, spec attention.Spec, mlp, vocabulary, numBlocks int) *stack {
	hidden, kv := spec.Heads*spec.HeadSize, spec.KVHeads*spec.HeadSize
	values := random(1, max(mlp, vocabulary)*hidden)
	d.kernels.Scale(values, values, 0.05)
	source := device.NewArray(d.dtype, hidden, values)
	part := func(rows, cols int) device.LinearPart {
		return device.LinearPart{Weight: device.Array{DType: d.dtype, Rows: rows, Cols: cols, Data: source.Data}}
	}
	backend, err := newBackend(d, spec, plugin.Config{})
	require.NoError(t, err)
	s := &stack{dev: d, spec: spec, backend: backend, embedding: newLinear(t, d, false, part(vocabulary, hidden))}
	for range spec.Layers {
		cache, err := backend.NewCache(numBlocks)
		require.NoError(t, err)
		// Pages that were never written would all be the same page of zeros.
		copy(cache.(*kvCache).data, source.Data)
		s.layers = append(s.layers, stackLayer{
			qkv:    newLinear(t, d, true, part(hidden, hidden), part(kv, hidden), part(kv, hidden)),
			output: newLinear(t, d, false, part(hidden, hidden)),
			gateUp: newLinear(t, d, false, part(mlp, hidden), part(mlp, hidden)),
			down:   newLinear(t, d, false, part(hidden, mlp)),
			cache:  cache,
		})
	}
	s.norm = tensor(hidden, random(2, hidden)...)
	s.angles = tensor(spec.HeadSize, random(3, spec.MaxModelLen*spec.HeadSize)...)
	for buffer, cols := range map[*device.Tensor]int{
		&s.x: hidden, &s.h: hidden, &s.sumA: hidden, &s.sumB: hidden, &s.q: hidden, &s.qr: hidden,
		&s.k: kv, &s.v: kv, &s.kr: kv, &s.both: 2 * mlp, &s.act: mlp, &s.out: vocabulary,
	} {
		*buffer, err = d.NewTensor(spec.MaxNumBatchedTokens, cols)
		require.NoError(t, err)
	}
	return s
}

// withExperts turns every other layer's MLP into a mixture of experts, from the first on.
func (s *stack) withExperts(t testing.TB, routing device.Routing, size int) *stack {
	for i := 0; i < len(s.layers); i += 2 {
		s.layers[i].experts = newExperts(t, s.dev, randomExperts(routing, s.x.Cols, size, s.x.Rows))
	}
	return s
}

// withAdapters gives every projection that many adapters.
func (s *stack) withAdapters(t testing.TB, slots, rank int) *stack {
	s.lowRanks = map[device.Linear]device.LowRank{}
	for _, layer := range s.layers {
		for _, w := range []device.Linear{layer.qkv, layer.output, layer.gateUp, layer.down} {
			l := w.(*linear)
			spec := device.LowRankSpec{Slots: slots, Rank: rank, Inputs: l.parts[0].weight.K, Split: l.split, MaxTokens: s.x.Rows}
			for _, p := range l.parts {
				spec.Outputs = append(spec.Outputs, p.cols)
			}
			adapter := randomAdapter(1, s.dtype, spec, slices.Repeat([]int{rank}, len(l.parts))...)
			s.lowRanks[w] = newLowRank(t, s.dev, spec, slices.Repeat([][]device.LowRankPart{adapter}, slots)...)
		}
	}
	return s
}

func (s *stack) project(out []device.Tensor, x device.Tensor, w device.Linear) {
	s.Linear(out, x, w)
	if lowRank, ok := s.lowRanks[w]; ok {
		s.AddLowRank(out, x, lowRank)
	}
}

// inputs returns a step of that many requests alike.
func (s *stack) inputs(requests int, r attention.Row) *worker.Inputs {
	stride := ceilDiv(r.Computed+r.Scheduled, s.spec.BlockSize)
	table := make([]int32, requests*stride)
	for i := range table {
		table[i] = int32(i)
	}
	in := &worker.Inputs{Attention: *describe(slices.Repeat([]attention.Row{r}, requests), s.spec.BlockSize, table, stride)}
	in.Tokens = in.Attention.Positions
	for _, end := range in.Attention.QueryStartLoc[1:] {
		in.LogitsIndices = append(in.LogitsIndices, end-1)
	}
	return in
}

func (s *stack) step(in *worker.Inputs) error {
	const eps = 1e-5
	staged, plan := s.adapter.Stage(in), s.backend.Plan(&in.Attention)
	cut := func(t device.Tensor) device.Tensor { return t.Slice(0, len(in.Tokens)) }
	x, h, sumA, sumB := cut(s.x), cut(s.h), cut(s.sumA), cut(s.sumB)
	q, k, v, qr, kr, both, act := cut(s.q), cut(s.k), cut(s.v), cut(s.qr), cut(s.kr), cut(s.both), cut(s.act)
	s.Embed(sumA, s.embedding, staged.Tokens)
	s.RMSNorm(h, sumA, s.norm, eps)
	for _, l := range s.layers {
		s.project([]device.Tensor{q, k, v}, h, l.qkv)
		s.RoPE(qr, kr, q, k, staged.Positions, s.angles)
		s.backend.Forward(h, qr, kr, v, l.cache, plan)
		s.project([]device.Tensor{x}, h, l.output)
		s.AddRMSNorm(h, sumB, x, sumA, s.norm, eps)
		if l.experts != nil {
			s.Experts(q, h, l.experts)
			// The rest is no model's formula, but runs each elementwise operator.
			s.SliceColumns(k, h, 1)
			s.SigmoidGate(v, k, kr)
			s.SiLUGate(k, v, kr)
			s.LayerNorm(x, h, s.norm, s.norm, eps)
			s.GeGLU(act, both)
			s.Combine(x, q, h, 0.5, 0.25)
		} else {
			s.project([]device.Tensor{both}, h, l.gateUp)
			s.SwiGLU(act, both)
			s.project([]device.Tensor{x}, act, l.down)
		}
		s.AddRMSNorm(h, sumA, x, sumB, s.norm, eps)
	}
	last, logits := x.Slice(0, len(in.LogitsIndices)), s.out.Slice(0, len(in.LogitsIndices))
	s.Gather(last, h, staged.LogitsIndices)
	s.Linear([]device.Tensor{logits}, last, s.embedding)
	_, err := s.Read(logits)
	return err
}

func TestSteadyStepAllocatesNothing(t *testing.T) {
	spec := newSpec(4, 2, 16, 16)
	spec.Layers, spec.MaxNumBatchedTokens, spec.MaxModelLen = 2, 64, 600
	for _, quantization := range weightForms() {
		s := newStack(t, openAs(t, fastest(), plugin.BFloat16, 2, quantization), spec, 100, 600, 40).withExperts(t, softmaxRouting(8, 3), 40)
		for _, in := range []*worker.Inputs{s.inputs(1, row(590, 1)), s.inputs(2, row(3, 30))} {
			var err error
			assert.Zero(t, testing.AllocsPerRun(5, func() { err = s.step(in) }))
			assert.NoError(t, err)
		}
	}
}

func TestWindowsAndSinksAllocateNothing(t *testing.T) {
	spec := windowed(newSpec(4, 2, 16, 16), 300, true)
	l := newLayer(t, open(t, fastest(), plugin.BFloat16, 2), spec, 1, newSequence(1, spec, 600))
	step, q, k, v := l.inputs(row(590, 10))
	out := blank(q.Rows, q.Cols)
	assert.Zero(t, testing.AllocsPerRun(5, func() { l.ForwardWithSinks(out, q, k, v, l.weights, l.kv, l.Plan(step)) }))
}

func TestDecodingIntoMoreSpansAllocatesNothing(t *testing.T) {
	spec := newSpec(4, 2, 16, 16)
	spec.Layers, spec.MaxNumSeqs, spec.MaxNumBatchedTokens, spec.MaxModelLen = 1, 1, 1, 600
	s := newStack(t, openAs(t, fastest(), plugin.BFloat16, 2, ""), spec, 100, 600, 40)
	// The first run is a warm-up, which is not counted.
	steps := []*worker.Inputs{s.inputs(1, row(3, 1)), s.inputs(1, row(590, 1))}
	var err error
	assert.Zero(t, testing.AllocsPerRun(1, func() { err, steps = s.step(steps[0]), steps[1:] }))
	assert.NoError(t, err)
}
