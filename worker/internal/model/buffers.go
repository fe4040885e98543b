package model

import "github.com/belay-engine/belay/plugin/device"

// buffers holds every tensor that a decoder writes.
type buffers struct {
	activations      activations
	gathered, logits device.Tensor
}

// activations have a row per token, and serve each layer in turn.
type activations struct {
	// stream is the residual stream between layers, and midStream within one.
	stream, midStream device.Tensor
	// normed is the input of attention or the MLP, and delta its output.
	normed, delta device.Tensor

	q, k, v            device.Tensor
	qNormed, kNormed   device.Tensor // Only with [variant.qkNorm].
	qRotated, kRotated device.Tensor
	attended           device.Tensor
	gateUp, gated      device.Tensor
}

// first returns views of the first n rows.
func (a activations) first(n int) activations {
	for _, t := range [...]*device.Tensor{
		&a.stream, &a.midStream, &a.normed, &a.delta, &a.q, &a.k, &a.v, &a.qNormed, &a.kNormed,
		&a.qRotated, &a.kRotated, &a.attended, &a.gateUp, &a.gated,
	} {
		*t = t.Slice(0, n)
	}
	return a
}

func (s *Spec) newBuffers(l *loader, limits Limits) buffers {
	perToken := func(cols int) device.Tensor { return l.buffer(limits.MaxTokens, cols) }
	hidden, q, kv := s.HiddenSize, l.q.count, l.kv.count
	a := activations{
		stream: perToken(hidden), midStream: perToken(hidden),
		normed: perToken(hidden), delta: perToken(hidden),
		q: perToken(q), k: perToken(kv), v: perToken(kv),
		qRotated: perToken(q), kRotated: perToken(kv), attended: perToken(q),
		gateUp: perToken(2 * l.mlp.count), gated: perToken(l.mlp.count),
	}
	if s.variant.qkNorm {
		a.qNormed, a.kNormed = perToken(q), perToken(kv)
	}
	return buffers{
		activations: a,
		gathered:    l.buffer(limits.MaxLogitsRows, hidden),
		logits:      l.buffer(limits.MaxLogitsRows, s.VocabSize),
	}
}
