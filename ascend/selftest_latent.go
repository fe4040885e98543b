//go:build linux && cgo

package ascend

import (
	"math"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker"
)

// latentRoundings is the error allowed, as for ordinary attention.
const latentRoundings = 4

// latentChecks leaves out sparse attention where the release has none.
func latentChecks(lib *cann.Library) []check {
	dense := attention.LatentSpec{Heads: 3, KeySize: 128, ValueSize: 128}
	sparse := attention.LatentSpec{Heads: 2, KeySize: 192, ValueSize: 256, TopK: 64, IndexHeads: 32}
	on := func(spec attention.LatentSpec, try func(*latentLayers)) func(*trial) {
		return func(t *trial) { try(newLatentLayers(t, spec, 9)) }
	}
	checks := []check{
		{"FusedInferAttentionScoreV3, latents", latentRoundings, on(dense, (*latentLayers).everyState)},
		{"Latents, graph replay with new lengths", latentRoundings, on(dense, (*latentLayers).replay)},
	}
	if !lib.HasSparseAttention() {
		return checks
	}
	return append(checks,
		check{"LightningIndexer, SparseFlashAttention", latentRoundings, on(sparse, (*latentLayers).everyState)},
		check{"Sparse attention, graph replay with new lengths", latentRoundings, on(sparse, (*latentLayers).replay)},
	)
}

// latentLayers is a cache group on the device, beside the reference. It has one layer,
// or if it is sparse a second, which has no indexer.
type latentLayers struct {
	*trial
	spec    attention.LatentSpec
	backend attention.LatentBackend
	layers  []latentLayer
	// steps is there to describe steps.
	steps layer
}

type latentLayer struct {
	weights   attention.Weights
	cache     attention.Cache
	reference *attention.LatentReference
}

// newLatentLayers completes spec with the published sizes. The result is of no use if the trial has an error.
func newLatentLayers(t *trial, spec attention.LatentSpec, numBlocks int) *latentLayers {
	spec.Rank, spec.RoPESize, spec.IndexSize = 512, 64, 128
	spec.Scale = float32(1 / math.Sqrt(float64(spec.KeySize+spec.RoPESize)))
	cfg := plugin.Config{MaxNumSeqs: trialSeqs, MaxNumBatchedTokens: numBlocks * blockSize, MaxModelLen: numBlocks * blockSize}
	l := &latentLayers{trial: t, spec: spec, steps: layer{trial: t, spec: attention.Spec{MaxModelLen: cfg.MaxModelLen}}}
	var err error
	l.backend, err = newLatentBackend(t.dev, spec, cfg)
	for t.note(err); t.err == nil && len(l.layers) < min(2, 1+spec.TopK); {
		up := t.random(spec.Heads * (spec.KeySize + spec.ValueSize) * spec.Rank)
		for i := range up {
			up[i] /= 32 // Keys and values then have about the size of the latents.
		}
		next := latentLayer{reference: attention.NewLatentReference(spec, up)}
		next.weights, err = l.backend.NewWeights(array(spec.Rank, up))
		t.note(err)
		next.cache, err = l.backend.NewCache(numBlocks)
		t.note(err)
		l.layers = append(l.layers, next)
	}
	return l
}

// latentOperands are the tensors of a step. The layers have the same inputs.
type latentOperands struct {
	// in is in the order of the fields of [attention.LatentInputs].
	in, out []device.Tensor
}

func (l *latentLayers) newOperands(tokens int) (o latentOperands) {
	s := &l.spec
	widths := []int{s.Heads * s.KeySize, s.Heads * s.RoPESize, s.Rank, s.RoPESize}
	if s.TopK > 0 {
		widths = append(widths, s.IndexHeads*s.IndexSize, s.IndexSize, s.IndexHeads)
	}
	for _, width := range widths {
		o.in = append(o.in, l.empty(tokens, width))
	}
	for range l.layers {
		o.out = append(o.out, l.empty(tokens, s.Heads*s.ValueSize))
	}
	return o
}

// eager returns a function that enqueues the layers on the first rows of o.
func (l *latentLayers) eager(o latentOperands, rows int, plan attention.Metadata) func() {
	x := func(i int) device.Tensor { return o.in[i].Slice(0, rows) }
	return func() {
		for i, layer := range l.layers {
			in := attention.LatentInputs{Q: x(0), QRoPE: x(1), Latent: x(2), KRoPE: x(3)}
			if i == 0 && l.spec.TopK > 0 {
				in.IndexQ, in.IndexK, in.IndexWeights = x(4), x(5), x(6)
			}
			l.backend.Forward(o.out[i].Slice(0, rows), in, layer.weights, layer.cache, plan)
		}
	}
}

func (l *latentLayers) describe(state attention.State, padding int, requests ...request) *attention.CommonMetadata {
	return &l.steps.describe(state, padding, requests...).Attention
}

// step runs a step eagerly, and compares it with the reference.
func (l *latentLayers) step(state attention.State, requests ...request) {
	step := l.describe(state, 0, requests...)
	l.run(step, requests, l.newOperands(step.NumInputTokens), func(_ *attention.CommonMetadata, _ attention.Metadata, eager func()) { eager() })
}

// run has forward enqueue a step on random values. It compares the ends of each request
// and a sample of the tokens between.
func (l *latentLayers) run(step *attention.CommonMetadata, requests []request, o latentOperands, forward func(*attention.CommonMetadata, attention.Metadata, func())) {
	var in, got [][]float32
	for _, t := range o.in {
		if in = append(in, l.random(step.NumInputTokens*t.Cols)); l.err == nil {
			l.note(l.dev.lib.Upload(address(t), device.NewArray(t.DType, t.Cols, in[len(in)-1]).Data))
		}
	}
	if l.err != nil {
		return
	}
	plan := l.backend.Plan(step)
	forward(step, plan, l.eager(o, step.NumInputTokens, plan))
	for _, out := range o.out {
		got = append(got, l.read(out))
	}
	if l.err != nil {
		return
	}

	store := &attention.CommonMetadata{SlotMapping: step.SlotMapping}
	for _, layer := range l.layers {
		layer.reference.Forward(nil, nil, nil, in[2], in[3], nil, store)
	}
	if l.spec.TopK > 0 {
		l.layers[0].reference.Select(nil, in[5], nil, store)
	}
	for i, r := range requests {
		for j := range r.scheduled {
			if j < 2 || j >= r.scheduled-2 || j%(1+r.scheduled/8) == 0 {
				l.compareToken(in, got, step, step.FirstToken(i)+j, r.blocks)
			}
		}
	}
}

func (l *latentLayers) compareToken(in, got [][]float32, step *attention.CommonMetadata, token int, blocks []int32) {
	one := l.describe(step.State, 0, request{int(step.Positions[token]), 1, blocks})
	one.SlotMapping = nil
	row := func(i int) []float32 { return rowsOf(in[i], len(in[i])/step.NumInputTokens, token) }
	var chosen [][]int
	if l.spec.TopK > 0 {
		chosen = l.layers[0].reference.Select(row(4), nil, row(6), one)
	}
	want := make([]float32, l.spec.Heads*l.spec.ValueSize)
	for i, layer := range l.layers {
		layer.reference.Forward(want, row(0), row(1), nil, nil, chosen, one)
		l.compare(want, rowsOf(got[i], len(want), token))
	}
}

// everyState runs steps in all five states, on scattered and shared blocks of a pool of nine.
func (l *latentLayers) everyState() {
	long, short, sharing, late := []int32{6, 1}, []int32{3}, []int32{6, 0}, []int32{8}
	l.step(attention.PrefillNoCache, request{0, 1, short}, request{0, 128, long})
	l.step(attention.DecodeOnly, request{128, 1, long}, request{1, 1, short})
	l.step(attention.PrefillCacheHit, request{128, 17, sharing})
	l.step(attention.ChunkedPrefill, request{129, 1, long}, request{145, 40, sharing}, request{0, 5, late})
	l.step(attention.SpecDecoding, request{130, 4, long}, request{2, 1, short}, request{5, 3, late})
}

// replay replays padded and full graphs while a request crosses into a new block.
func (l *latentLayers) replay() {
	o := l.newOperands(trialSeqs * trialWidth)
	if l.err != nil {
		return
	}
	g := l.steps.warmUp(l.backend.(graphBackend), func(in *worker.Inputs) func() {
		return l.eager(o, in.Attention.NumInputTokens, l.backend.Plan(&in.Attention))
	})
	requests := []request{{0, 126, []int32{5, 2}}, {0, 3, []int32{4}}, {0, 9, []int32{0}}}
	l.step(attention.PrefillNoCache, requests...)
	l.steps.replaySteps(g, requests, func(in *worker.Inputs, requests []request) { l.run(&in.Attention, requests, o, g.Forward) })
}
