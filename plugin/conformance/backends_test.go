package conformance_test

import (
	"slices"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// group is what the backends of every kind share. They compute with package
// attention's references, until their fault says otherwise.
type group struct{ fault }

func (g group) Layout() attention.Layout {
	return attention.Layout{PageBytes: 1, CountsSharedBlocks: g.countsShared}
}

// NewCache returns nothing for a backend that keeps a layer's cache with its weights.
func (group) NewCache(int) (attention.Cache, error) { return nil, nil }

func (g group) Plan(common *attention.CommonMetadata) attention.Metadata {
	m := *common
	m.Positions, m.SlotMapping, m.BlockTable = slices.Clone(m.Positions), slices.Clone(m.SlotMapping), slices.Clone(m.BlockTable)
	m.InitialStates = slices.Clone(m.InitialStates)
	call(g.plan, &m)
	if m.InitialStates != nil {
		call(g.states, &m)
	}
	return &m
}

type paged struct {
	group
	spec attention.Spec
}

func newPaged[D parts](dev D, spec attention.Spec, _ plugin.Config) (attention.Backend, error) {
	call(dev.faults().spec, &spec)
	return paged{group{dev.faults()}, spec}, nil
}

func (b paged) NewCache(numBlocks int) (attention.Cache, error) {
	return attention.NewReference(b.spec, numBlocks), nil
}

func (b paged) Forward(out, q, k, v device.Tensor, cache attention.Cache, step attention.Metadata) {
	cache.(*attention.Reference).Forward(all(out), all(q), all(k), all(v), step.(*attention.CommonMetadata))
	call(b.attended, out)
}

func (paged) NewSinks(logits device.Array) (attention.Weights, error) { return logits.Float32s(), nil }

func (b paged) ForwardWithSinks(out, q, k, v device.Tensor, sinks attention.Weights, cache attention.Cache, step attention.Metadata) {
	logits := slices.Clone(sinks.([]float32))
	if b.sinks != nil {
		b.sinks(step.(*attention.CommonMetadata), logits)
	}
	cache.(*attention.Reference).Sinks = logits
	b.Forward(out, q, k, v, cache, step)
}

type latent struct {
	group
	spec   attention.LatentSpec
	chosen [][]int
}

func newLatent[D parts](dev D, spec attention.LatentSpec, _ plugin.Config) (attention.LatentBackend, error) {
	call(dev.faults().latentSpec, &spec)
	return &latent{group: group{dev.faults()}, spec: spec}, nil
}

func (b *latent) NewWeights(up device.Array) (attention.Weights, error) {
	return attention.NewLatentReference(b.spec, up.Float32s()), nil
}

func (b *latent) Forward(out device.Tensor, in attention.LatentInputs, w attention.Weights, _ attention.Cache, step attention.Metadata) {
	layer, m := w.(*attention.LatentReference), step.(*attention.CommonMetadata)
	call(b.latentInputs, in)
	if in.IndexQ.Rows > 0 {
		b.chosen = layer.Select(all(in.IndexQ), all(in.IndexK), all(in.IndexWeights), m)
	}
	if b.attendsToAll != nil && b.attendsToAll(in) {
		b.chosen = nil
	}
	layer.Forward(all(out), all(in.Q), all(in.QRoPE), all(in.Latent), all(in.KRoPE), b.chosen, m)
}

type delta struct {
	group
	spec attention.DeltaSpec
}

func newDelta[D parts](dev D, spec attention.DeltaSpec, _ plugin.Config) (attention.DeltaBackend, error) {
	return delta{group{dev.faults()}, spec}, nil
}

func (b delta) NewWeights(w attention.DeltaWeights) (attention.Weights, error) {
	call(b.deltaWeights, &w)
	return attention.NewDeltaReference(b.spec, w), nil
}

func (delta) Forward(out device.Tensor, in attention.DeltaInputs, w attention.Weights, _ attention.Cache, step attention.Metadata) {
	w.(*attention.DeltaReference).Forward(all(out), all(in.QKV), all(in.A), all(in.B), step.(*attention.CommonMetadata))
}
