package models

import (
	"cmp"

	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/nn"
)

// mixtral is Mistral with experts in place of each MLP.
func mixtral(m *nn.Model, file configFile) error {
	c := decoderDefaults()
	c.MLPSize, c.KVHeads, c.MaxPositions, c.NormEps, c.Theta = 14336, new(8), 131072, 1e-5, 1e6
	routing := router(device.Softmax, 8, 2)
	if err := cmp.Or(file.read(&c), file.readRouter(&routing)); err != nil {
		return err
	}
	moe := nn.Experts{Routing: routing, Size: c.MLPSize, Router: "gate"}
	aliasMixtralExperts(m)

	x := m.Embed("model.embed_tokens", c.VocabSize, c.HiddenSize)
	for i, l := range m.Layers("model.layers", c.Layers) {
		x = x.Add(l.Attention("self_attn", l.RMSNorm("input_layernorm", x, c.NormEps), c.attention(i)))
		x = x.Add(l.Experts("block_sparse_moe", l.RMSNorm("post_attention_layernorm", x, c.NormEps), moe))
	}
	m.Head("lm_head", m.RMSNorm("model.norm", x, c.NormEps), c.Tied)
	return nil
}

// aliasMixtralExperts adds the names of single experts, and transformers 5's name for the layer.
func aliasMixtralExperts(m *nn.Model) {
	m.Alias("gate_proj", "w1")
	m.Alias("up_proj", "w3")
	m.Alias("down_proj", "w2")
	m.Alias("block_sparse_moe", "mlp")
}
