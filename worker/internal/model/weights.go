package model

import (
	"fmt"

	"github.com/belay-engine/belay/plugin/device"
)

// weights holds a decoder's parameters, on a device.
type weights struct {
	embedding, head device.Linear
	layers          []layer
	finalNorm       norm
}

// norm has a bias, with Rows, only if a quantizer gave it one.
type norm struct{ weight, bias device.Tensor }

type layer struct {
	attentionNorm, mlpNorm norm
	qNorm, kNorm           norm // Only with [variant.qkNorm].
	qkv, out, gateUp, down device.Linear
}

// loadWeights names every tensor of the model, with its shape.
func (s *Spec) loadWeights(l *loader) weights {
	var w weights
	w.embedding, w.head = s.loadEmbedding(l)
	for i := 0; i < s.Layers && l.err == nil; i++ {
		w.layers = append(w.layers, s.loadLayer(l, fmt.Sprintf("model.layers.%d.", i)))
	}
	w.finalNorm = l.norm("model.norm", s.HiddenSize)
	return w
}

func (s *Spec) loadEmbedding(l *loader) (embedding, head device.Linear) {
	source := embeddingLayer
	// Either name may hold a tied matrix.
	if s.tied && !l.has(embeddingLayer) && l.has(headLayer) {
		source = headLayer
	}
	embedding = l.vocabulary(device.LinearSpec{Embedding: true, Head: s.tied}, source, s.HiddenSize)
	if s.tied {
		l.skip(headLayer)
		return embedding, embedding
	}
	return embedding, l.vocabulary(device.LinearSpec{Head: true}, headLayer, s.HiddenSize)
}

// loadLayer gives a rank the rows that make its heads and its part of the MLP,
// and the columns that read them.
func (s *Spec) loadLayer(l *loader, prefix string) layer {
	attn, mlp := prefix+"self_attn.", prefix+"mlp."
	hidden, v := whole(s.HiddenSize), s.variant
	w := layer{
		attentionNorm: l.norm(prefix+"input_layernorm", s.HiddenSize),
		qkv: l.linear(device.LinearSpec{Split: true}, hidden, v.qkvBias,
			part{attn + "q_proj", l.q}, part{attn + "k_proj", l.kv}, part{attn + "v_proj", l.kv}),
		out:     l.linear(device.LinearSpec{}, l.q, v.outBias, part{attn + "o_proj", hidden}),
		mlpNorm: l.norm(prefix+"post_attention_layernorm", s.HiddenSize),
		gateUp: l.linear(device.LinearSpec{}, hidden, v.mlpBias,
			part{mlp + "gate_proj", l.mlp}, part{mlp + "up_proj", l.mlp}),
		down: l.linear(device.LinearSpec{}, l.mlp, v.mlpBias, part{mlp + "down_proj", hidden}),
	}
	if v.qkNorm {
		w.qNorm, w.kNorm = l.norm(attn+"q_norm", s.HeadSize), l.norm(attn+"k_norm", s.HeadSize)
	}
	return w
}
