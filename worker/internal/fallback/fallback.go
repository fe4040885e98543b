// Package fallback runs the kinds of attention that a platform lacks. Each backend
// reads its inputs from the device, calls a reference of package attention, and writes
// the result back. Its caches are in the process's own memory, though they count
// against the device's.
package fallback

import (
	"slices"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/portable"
)

// Device is what the backends need of a device.
type Device = portable.Device

// Attention makes backends for one device.
type Attention struct {
	dev       Device
	blockSize int
	err       error
}

// New returns the fallback for dev. Only dev's goroutine may use it.
func New(dev Device, blockSize int) *Attention { return &Attention{dev: dev, blockSize: blockSize} }

// Err returns the first error that the device has reported to a backend since the
// last call. A nil Attention has none.
func (a *Attention) Err() (err error) {
	if a != nil {
		err, a.err = a.err, nil
	}
	return err
}

// read returns a copy of t. After an error it holds zeros.
func (a *Attention) read(t device.Tensor) []float32 {
	if a.err == nil {
		var values []float32
		if values, a.err = a.dev.Read(t); a.err == nil {
			return slices.Clone(values)
		}
	}
	return make([]float32, t.Len())
}

// group is what the backends share. A layer's weights are its reference, which holds
// the cache too.
type group struct {
	*Attention
	// floats counts the float32s in a block.
	floats int
}

func (g group) Layout() attention.Layout                             { return attention.Layout{PageBytes: 4 * int64(g.floats)} }
func (group) NewCache(int) (attention.Cache, error)                  { return struct{}{}, nil }
func (group) Plan(step *attention.CommonMetadata) attention.Metadata { return step }

// run writes to out what compute fills in. Without a cache the step is only being profiled.
func (g group) run(out device.Tensor, cache attention.Cache, plan attention.Metadata, compute func([]float32, *attention.CommonMetadata)) {
	if cache != nil {
		result := make([]float32, out.Len())
		compute(result, plan.(*attention.CommonMetadata))
		g.dev.Write(out, result)
	}
}

type sinks struct {
	group
	spec attention.Spec
}

// Sinks returns a backend for layers with sinks, and with any window.
func (a *Attention) Sinks(spec attention.Spec) attention.Group {
	return &sinks{group{a, 2 * a.blockSize * spec.KVHeads * spec.HeadSize}, spec}
}

func (b *sinks) NewSinks(logits device.Array) (attention.Weights, error) {
	layer := attention.NewReference(b.spec, 0)
	layer.Sinks = logits.Float32s()
	return layer, nil
}

func (b *sinks) ForwardWithSinks(out, q, k, v device.Tensor, w attention.Weights, cache attention.Cache, plan attention.Metadata) {
	b.run(out, cache, plan, func(out []float32, step *attention.CommonMetadata) {
		w.(*attention.Reference).Forward(out, b.read(q), b.read(k), b.read(v), step)
	})
}

type latent struct {
	group
	spec attention.LatentSpec
	// chosen is the choice of the last indexer.
	chosen [][]int
}

// Latent returns a backend for latent attention, sparse or not.
func (a *Attention) Latent(spec attention.LatentSpec) attention.LatentBackend {
	return &latent{group: group{a, a.blockSize * (spec.Rank + spec.RoPESize + spec.IndexSize)}, spec: spec}
}

func (b *latent) NewWeights(up device.Array) (attention.Weights, error) {
	return attention.NewLatentReference(b.spec, up.Float32s()), nil
}

func (b *latent) Forward(out device.Tensor, in attention.LatentInputs, w attention.Weights, cache attention.Cache, plan attention.Metadata) {
	b.run(out, cache, plan, func(out []float32, step *attention.CommonMetadata) {
		layer := w.(*attention.LatentReference)
		if in.IndexQ.Rows > 0 {
			b.chosen = layer.Select(b.read(in.IndexQ), b.read(in.IndexK), b.read(in.IndexWeights), step)
		}
		layer.Forward(out, b.read(in.Q), b.read(in.QRoPE), b.read(in.Latent), b.read(in.KRoPE), b.chosen, step)
	})
}

type delta struct {
	group
	spec attention.DeltaSpec
}

// Delta returns a backend for the gated delta rule, which keeps its states in float64.
func (a *Attention) Delta(spec attention.DeltaSpec) attention.DeltaBackend {
	return &delta{group{a, 2*spec.ValueHeads*spec.ValueSize*spec.KeySize + (spec.ConvWidth-1)*spec.Channels()}, spec}
}

func (b *delta) NewWeights(w attention.DeltaWeights) (attention.Weights, error) {
	return attention.NewDeltaReference(b.spec, w), nil
}

func (b *delta) Forward(out device.Tensor, in attention.DeltaInputs, w attention.Weights, cache attention.Cache, plan attention.Metadata) {
	b.run(out, cache, plan, func(out []float32, step *attention.CommonMetadata) {
		w.(*attention.DeltaReference).Forward(out, b.read(in.QKV), b.read(in.A), b.read(in.B), step)
	})
}
