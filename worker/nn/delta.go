package nn

import (
	"cmp"
	"slices"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/program"
)

// DeltaRule describes Qwen's gated delta rule, with its names for the weights: the
// projections in, conv1d, A_log and dt_bias, a gated norm of each head, and out_proj.
type DeltaRule struct {
	// The spec counts the heads of all ranks.
	attention.DeltaSpec
	NormEps float32
	// Packed says that in_proj_qkvz and in_proj_ba hold their parts key head by key
	// head, in place of in_proj_qkv, in_proj_z, in_proj_b and in_proj_a.
	Packed bool
}

// DeltaRule adds a gated delta rule, and needs [device.Activations]. Each rank has some key
// heads, and the value heads that read them.
func (s Scope) DeltaRule(name string, x *Value, c DeltaRule) *Value {
	if !s.valid(name, min(c.KeyHeads, c.ValueHeads, c.KeySize, c.ValueSize, c.ConvWidth-1) > 0 && c.ValueHeads%c.KeyHeads == 0,
		"positive sizes, a ConvWidth of 2 or more, and ValueHeads that are a multiple of KeyHeads") {
		return x
	}
	s, m := s.In(name), s.m
	m.checkHeadsSplit("linear-attention key", c.KeyHeads, c.KeyHeads)
	// All sizes here are those of one key head.
	perKey := c.ValueHeads / c.KeyHeads
	keys, values, gates := m.heads(c.KeyHeads, c.KeySize).axis(), m.heads(c.KeyHeads, perKey*c.ValueSize).axis(), m.heads(c.KeyHeads, perKey).axis()
	channels := fuse(s.prefix+"in_proj_qkv", part{rows: keys}, part{rows: keys}, part{rows: values})
	parts := append(slices.Clip(channels), part{s.prefix + "in_proj_z", values}, part{s.prefix + "in_proj_b", gates}, part{s.prefix + "in_proj_a", gates})
	if c.Packed {
		parts = slices.Concat(
			s.packed("in_proj_qkvz", c.KeyHeads, c.KeySize, c.KeySize, perKey*c.ValueSize, perKey*c.ValueSize),
			s.packed("in_proj_ba", c.KeyHeads, perKey, perKey))
	}
	qkv, zba := s.columnParallel(x, false, false, parts[:3]...)[0], s.columnParallel(x, true, false, parts[3:]...)

	spec := c.DeltaSpec
	spec.KeyHeads, spec.ValueHeads = keys.size()/c.KeySize, gates.size()
	op := &deltaRule{mixer: m.addMixer(program.Mixer{Delta: &spec}), prefix: s.prefix, width: c.ConvWidth, gates: gates}
	op.channels = axis{total: c.Channels(), repeat: 1}
	for _, p := range channels {
		op.channels.runs = slices.AppendSeq(op.channels.runs, p.rows.all())
	}
	y := m.apply(op, values.size(), qkv, zba[2], zba[1])
	y = m.normalize(y, rmsNorm{layer: s.prefix + "norm", cols: whole(c.ValueSize), eps: c.NormEps})
	return s.rowParallel("out_proj", m.apply(siluGate{}, y.cols, y, zba[0]), values, x.cols, false)
}

// packed returns the parts of a matrix that holds, for each of n heads, rows of each size in turn.
func (s Scope) packed(name string, n int, sizes ...int) (parts []part) {
	stride, offset := 0, 0
	for _, size := range sizes {
		stride += size
	}
	for _, size := range sizes {
		parts, offset = append(parts, part{s.prefix + name, s.m.heads(n, stride).part(offset, size).axis()}), offset+size
	}
	return parts
}

type deltaRule struct {
	mixer
	prefix          string
	width           int
	channels, gates axis

	backend attention.DeltaBackend
	weights attention.Weights
}

func (op *deltaRule) run(s *step, out, in []device.Tensor) {
	op.backend.Forward(out[0], attention.DeltaInputs{QKV: in[0], A: in[1], B: in[2]}, op.weights, s.Caches[op.mixer], s.Metadata[op.mixer])
}

func (op *deltaRule) load(l *loader) error {
	conv, errConv := l.floats(l.name(op.prefix+"conv1d.weight"), op.channels.total, 1, op.width)
	aLog, errA := l.vector(op.prefix+"A_log", op.gates)
	dtBias, errBias := l.vector(op.prefix+"dt_bias", op.gates)
	err := cmp.Or(errConv, errA, errBias)
	if err != nil || l.dev == nil {
		return err
	}
	if op.backend, err = backendOf[attention.DeltaBackend](l, op.mixer); err == nil {
		op.weights, err = op.backend.NewWeights(attention.DeltaWeights{Conv: cutArray(conv, op.channels, whole(op.width)), ALog: aLog, DTBias: dtBias})
	}
	return loading(l.name(op.prefix+"conv1d"), err)
}
