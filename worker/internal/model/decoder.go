package model

import (
	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin/device"
)

// decoder is the pre-norm transformer that every architecture is a [variant] of.
type decoder struct {
	weights
	ops       device.Operators
	w8a8      device.W8A8 // Only for a quantized checkpoint.
	headSize  int
	eps       float32
	qkNorm    bool
	ropeTable device.Tensor

	buffers buffers
	// outs carries Linear's results: a slice literal would escape to the heap.
	outs [3]device.Tensor
}

func (m *decoder) Forward(b Batch) device.Tensor {
	a := m.buffers.activations.first(b.Tokens.Rows)
	m.ops.Embed(a.stream, m.embedding, b.Tokens)
	m.normalize(a.normed, a.stream, &m.layers[0].attentionNorm)
	for i := range m.layers {
		l := &m.layers[i]
		var cache attention.Cache
		if b.Caches != nil {
			cache = b.Caches[i]
		}
		m.attend(&a, l, &b, cache)
		if i == len(m.layers)-1 && b.Keep.Rows > 0 {
			a = m.keep(&a, b.Keep)
		}
		m.addAndNormalize(&a, a.midStream, a.stream, &l.mlpNorm)
		m.feedForward(&a, l)
		m.addAndNormalize(&a, a.stream, a.midStream, m.normAfter(i))
	}
	return a.normed
}

// attend sets a.delta to the self-attention of a.normed.
func (m *decoder) attend(a *activations, l *layer, b *Batch, cache attention.Cache) {
	m.linear(l.qkv, a.normed, a.q, a.k, a.v)
	q, k := a.q, a.k
	if m.qkNorm {
		m.normalize(a.qNormed.Reshape(m.headSize), q.Reshape(m.headSize), &l.qNorm)
		m.normalize(a.kNormed.Reshape(m.headSize), k.Reshape(m.headSize), &l.kNorm)
		q, k = a.qNormed, a.kNormed
	}
	m.ops.RoPE(a.qRotated, a.kRotated, q, k, b.Positions, m.ropeTable)
	b.Attention.Forward(a.attended, a.qRotated, a.kRotated, a.v, cache, b.Metadata)
	m.linear(l.out, a.attended, a.delta)
}

// keep returns activations whose stream and delta are the listed rows of a's. They
// move to the two buffers that are free between attention and the MLP.
func (m *decoder) keep(a *activations, rows device.Tensor) activations {
	kept := a.first(rows.Rows)
	kept.stream, kept.midStream = kept.midStream, kept.stream
	kept.delta, kept.normed = kept.normed, kept.delta
	m.ops.Gather(kept.stream, a.stream, rows)
	m.ops.Gather(kept.delta, a.delta, rows)
	return kept
}

// feedForward sets a.delta to the MLP of a.normed.
func (m *decoder) feedForward(a *activations, l *layer) {
	m.linear(l.gateUp, a.normed, a.gateUp)
	m.ops.SwiGLU(a.gated, a.gateUp)
	m.linear(l.down, a.gated, a.delta)
}

func (m *decoder) normalize(out, x device.Tensor, n *norm) {
	m.ops.RMSNorm(out, x, n.weight, m.eps)
	m.addBias(out, n)
}

// addAndNormalize sets sum to residual + a.delta, and a.normed to the norm of that.
func (m *decoder) addAndNormalize(a *activations, sum, residual device.Tensor, n *norm) {
	m.ops.AddRMSNorm(a.normed, sum, a.delta, residual, n.weight, m.eps)
	m.addBias(a.normed, n)
}

func (m *decoder) addBias(x device.Tensor, n *norm) {
	if n.bias.Rows > 0 {
		m.w8a8.AddBias(x, n.bias)
	}
}

// normAfter returns the norm that reads layer i's output.
func (m *decoder) normAfter(i int) *norm {
	if i+1 < len(m.layers) {
		return &m.layers[i+1].attentionNorm
	}
	return &m.finalNorm
}

func (m *decoder) Gather(hidden, rows device.Tensor) device.Tensor {
	out := m.buffers.gathered.Slice(0, rows.Rows)
	m.ops.Gather(out, hidden, rows)
	return out
}

func (m *decoder) Logits(hidden device.Tensor) device.Tensor {
	out := m.buffers.logits.Slice(0, hidden.Rows)
	m.linear(m.head, hidden, out)
	return out
}

func (m *decoder) linear(w device.Linear, x device.Tensor, out ...device.Tensor) {
	m.ops.Linear(m.outs[:copy(m.outs[:], out)], x, w)
}
