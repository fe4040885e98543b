package models

import "github.com/belay-engine/belay/worker/nn"

// mistral is Llama without biases, and with a sliding window unless it is null.
func mistral(m *nn.Model, file configFile) error {
	c := decoderDefaults()
	c.MLPSize, c.KVHeads, c.MaxPositions, c.SlidingWindow = 14336, new(8), 131072, new(4096)
	if err := file.read(&c); err != nil {
		return err
	}

	x := m.Embed("model.embed_tokens", c.VocabSize, c.HiddenSize)
	for i, l := range m.Layers("model.layers", c.Layers) {
		x = x.Add(l.Attention("self_attn", l.RMSNorm("input_layernorm", x, c.NormEps), c.attention(i)))
		x = x.Add(l.MLP("mlp", l.RMSNorm("post_attention_layernorm", x, c.NormEps), nn.MLP{Size: c.MLPSize}))
	}
	m.Head("lm_head", m.RMSNorm("model.norm", x, c.NormEps), c.Tied)
	return nil
}
