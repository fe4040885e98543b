package nn

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/rope"
)

// Attention describes causal self-attention: q_proj, k_proj and v_proj, perhaps
// q_norm and k_norm, RoPE, and o_proj.
type Attention struct {
	// Heads is a multiple of KVHeads.
	Heads, KVHeads, HeadSize int
	// Scale multiplies q·k before the softmax.
	Scale float32
	// Window is the most tokens that a token attends to, itself included, or 0 for all.
	Window int
	RoPE   *rope.Embedding

	QKVBias, OutBias bool
	// Fused says that qkv_proj holds the rows of q_proj, k_proj and v_proj.
	Fused bool
	// QKNorm says how queries and keys are normalised, with NormEps.
	QKNorm  QKNorm
	NormEps float32
}

// QKNorm is a norm of queries and keys, before RoPE. The zero value is none.
type QKNorm int

const (
	// NormEachHead normalises every head on its own, with the same weights.
	NormEachHead QKNorm = iota + 1
	// NormAllHeads normalises all of a token's heads together.
	NormAllHeads
)

// Attention adds self-attention, of which each rank has some heads.
func (s Scope) Attention(name string, x *Value, c Attention) *Value {
	s, m := s.In(name), s.m
	h := m.newHeads(c)
	parts := []part{
		{s.prefix + "q_proj", h.share(c.Heads, h.rotary)},
		{s.prefix + "k_proj", h.share(c.KVHeads, h.rotary)},
		{s.prefix + "v_proj", h.share(c.KVHeads, h.plain)},
	}
	if c.Fused {
		parts = fuse(s.prefix+"qkv_proj", parts...)
	}
	qkv := s.columnParallel(x, true, c.QKVBias, parts...)
	q, k := s.qkNorm("q_norm", qkv[0], c, h, c.Heads), s.qkNorm("k_norm", qkv[1], c, h, c.KVHeads)
	rotated := m.applyAll(&rotate{table: ropeTable{c.RoPE, h.padded}}, []int{q.cols, k.cols}, q, k)
	attended := m.apply(attend{layer: m.shape.Layers}, q.cols, rotated[0], rotated[1], qkv[2])
	m.recordAttention(c, q.cols/h.padded, k.cols/h.padded, h.padded)
	return s.rowParallel("o_proj", attended, h.share(c.Heads, h.plain), x.cols, c.OutBias)
}

// qkNorm normalises x, which is the rank's share of n heads.
func (s Scope) qkNorm(name string, x *Value, c Attention, h heads, n int) *Value {
	filled, place := float64(h.size)/float64(h.padded), h.place
	switch {
	case c.QKNorm == NormEachHead:
		return s.rmsNorm(name, x, c.NormEps, h.take(0, 1, 1, h.rotary), filled)
	case c.QKNorm != NormAllHeads:
		return x
	}
	// A head that several ranks hold is gathered as often, which leaves the mean as it is.
	weights := h.take(0, n, n, slices.Repeat(h.rotary, max(place.Size/n, 1)))
	if place.Size == 1 {
		return s.rmsNorm(name, x, c.NormEps, weights, filled)
	}
	all := s.rmsNorm(name, s.m.apply(allGather{}, x.cols*place.Size, x), c.NormEps, weights, filled)
	return s.m.apply(sliceColumns{place.Rank * x.cols}, x.cols, all)
}

// recordAttention adds a layer with the rank's heads to the model's shape.
func (m *Model) recordAttention(c Attention, heads, kvHeads, headSize int) {
	s := &m.shape
	if s.Layers > 0 && (s.Heads != heads || s.KVHeads != kvHeads || s.HeadSize != headSize || s.Scale != c.Scale) {
		m.fail(errors.New("the model's attention layers differ in their heads or scale, which is not supported"))
	}
	s.Layers, s.Heads, s.KVHeads, s.HeadSize, s.Scale = s.Layers+1, heads, kvHeads, headSize, c.Scale
	s.MaxPositions, s.ShortPositions = c.RoPE.MaxPositions, c.RoPE.ShortPositions
	if c.Window > 0 {
		s.SlidingWindow = min(c.Window, cmp.Or(s.SlidingWindow, c.Window))
	}
}

// ropeTable identifies a table, which layers share.
type ropeTable struct {
	embedding *rope.Embedding
	headSize  int
}

type rotate struct {
	table    ropeTable
	uploaded device.Tensor
}

func (op *rotate) run(s *step, out, in []device.Tensor) {
	s.dev.RoPE(out[0], out[1], in[0], in[1], s.Positions, op.uploaded)
}

func (op *rotate) load(l *loader) (err error) {
	var ok bool
	if op.uploaded, ok = l.ropeTables[op.table]; ok || l.dev == nil {
		return nil
	}
	op.uploaded, err = l.dev.Upload(op.table.embedding.Table(l.limits.MaxPositions, op.table.headSize))
	l.ropeTables[op.table] = op.uploaded
	return loading(fmt.Sprintf("the RoPE table for %d positions", l.limits.MaxPositions), err)
}

// attend is the one operator that mixes tokens.
type attend struct{ layer int }

func (op attend) run(s *step, out, in []device.Tensor) {
	var cache attention.Cache
	if s.Caches != nil {
		cache = s.Caches[op.layer]
	}
	s.Attention.Forward(out[0], in[0], in[1], in[2], cache, s.Metadata)
}
