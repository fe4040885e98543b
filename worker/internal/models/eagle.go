package models

import (
	"cmp"

	"github.com/belay-engine/belay/worker/nn"
)

// eagle is EAGLE and EAGLE-2: Llama layers that predict the state which the target's head
// reads. They lack the first norm and the last.
func eagle(m *nn.Model, file configFile) error {
	c := llamaConfig{decoderConfig: decoderDefaults()}
	fixed := settings{"bias": false, "logit_scale": 1, "draft_vocab_size": m.Target().VocabSize}
	if err := cmp.Or(file.read(&c), c.checkTarget(m), file.require(fixed)); err != nil {
		return err
	}

	x := m.Linear("fc", nn.Concat(m.TargetEmbedding("embed_tokens"), m.TargetStates(nil)), c.HiddenSize)
	for i, l := range m.Layers("layers", c.Layers) {
		input := x
		if i > 0 {
			input = l.RMSNorm("input_layernorm", x, c.NormEps)
		}
		x = c.layer(i, l, x, input)
	}
	m.TargetHead("lm_head", x)
	return nil
}
