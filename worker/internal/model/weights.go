package model

import (
	"fmt"

	"github.com/belay-engine/belay/plugin/device"
)

// weights holds a decoder's parameters, on a device.
type weights struct {
	embedding, head device.Linear
	layers          []layer
	finalNorm       device.Tensor
}

type layer struct {
	attentionNorm, mlpNorm device.Tensor
	qNorm, kNorm           device.Tensor // Only with [variant.qkNorm].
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
	embedding = l.linear(device.LinearSpec{Embedding: true}, s.HiddenSize, false, part{source, s.VocabSize})
	if s.tied {
		l.skip(headLayer)
		return embedding, embedding
	}
	return embedding, l.linear(device.LinearSpec{}, s.HiddenSize, false, part{headLayer, s.VocabSize})
}

func (s *Spec) loadLayer(l *loader, prefix string) layer {
	attn, mlp := prefix+"self_attn.", prefix+"mlp."
	hidden, q, kv, v := s.HiddenSize, s.Heads*s.HeadSize, s.KVHeads*s.HeadSize, s.variant
	w := layer{
		attentionNorm: l.norm(prefix+"input_layernorm", hidden),
		qkv: l.linear(device.LinearSpec{Split: true}, hidden, v.qkvBias,
			part{attn + "q_proj", q}, part{attn + "k_proj", kv}, part{attn + "v_proj", kv}),
		out:     l.linear(device.LinearSpec{}, q, v.outBias, part{attn + "o_proj", hidden}),
		mlpNorm: l.norm(prefix+"post_attention_layernorm", hidden),
		gateUp: l.linear(device.LinearSpec{}, hidden, v.mlpBias,
			part{mlp + "gate_proj", s.mlpSize}, part{mlp + "up_proj", s.mlpSize}),
		down: l.linear(device.LinearSpec{}, s.mlpSize, v.mlpBias, part{mlp + "down_proj", hidden}),
	}
	if v.qkNorm {
		w.qNorm, w.kNorm = l.norm(attn+"q_norm", s.HeadSize), l.norm(attn+"k_norm", s.HeadSize)
	}
	return w
}
