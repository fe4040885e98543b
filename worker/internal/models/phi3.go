package models

import "github.com/belay-engine/belay/worker/nn"

// phi3 is Phi-3, 3.5 and 4: Llama's formula with fused matrices, and often LongRoPE.
func phi3(m *nn.Model, file configFile) error {
	c := decoderDefaults()
	c.VocabSize, c.HiddenSize, c.MLPSize, c.NormEps = 32064, 3072, 8192, 1e-5
	c.MaxPositions, c.OriginalMaxPositions, c.AllowPartial = 4096, new(4096), true
	c.TypeAliases = map[string]string{"su": "longrope", "yarn": "longrope"}
	if err := file.read(&c); err != nil {
		return err
	}

	x := m.Embed("model.embed_tokens", c.VocabSize, c.HiddenSize)
	for i, l := range m.Layers("model.layers", c.Layers) {
		attn := c.attention(i)
		attn.Fused = true
		x = x.Add(l.Attention("self_attn", l.RMSNorm("input_layernorm", x, c.NormEps), attn))
		x = x.Add(l.MLP("mlp", l.RMSNorm("post_attention_layernorm", x, c.NormEps), nn.MLP{Size: c.MLPSize, Fused: true}))
	}
	m.Head("lm_head", m.RMSNorm("model.norm", x, c.NormEps), c.Tied)
	return nil
}
