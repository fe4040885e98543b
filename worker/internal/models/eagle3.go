package models

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/belay-engine/belay/worker/nn"
)

// eagle3Config holds the keys beside those of the drafter's Llama layer.
type eagle3Config struct {
	DraftVocabSize *int  `json:"draft_vocab_size"`
	TargetLayers   []int `json:"eagle_aux_hidden_state_layer_ids"`
	// NormResidual adds the attention to the norm of the state, and not to the state.
	NormResidual bool `json:"norm_before_residual"`
	// Inner is where SpecForge keeps some of these keys.
	Inner json.RawMessage `json:"eagle_config"`
}

// eagle3 is EAGLE-3 as its authors and SpecForge save it.
func eagle3(m *nn.Model, file configFile) error { return new(eagle3Config).describe(m, file, file) }

// eagle3Speculator is the same as the speculators library saves it.
func eagle3Speculator(m *nn.Model, file configFile) error {
	var outer struct {
		Layer json.RawMessage `json:"transformer_layer_config"`
	}
	if err := nn.ReadConfig(file, &outer); err != nil || outer.Layer == nil {
		return cmp.Or(err, errors.New("transformer_layer_config is missing"))
	}
	return (&eagle3Config{NormResidual: true}).describe(m, file, configFile(outer.Layer))
}

func (e *eagle3Config) read(file configFile, target nn.Target) error {
	fixed := settings{
		"speculators_model_type": "eagle3", "target_hidden_size": target.HiddenSize, "use_aux_hidden_state": true,
		"norm_before_fc": false, "fc_norm": false, "norm_output": false, "logit_scale": 1,
	}
	if err := cmp.Or(nn.ReadConfig(file, e), file.require(fixed)); err != nil {
		return err
	}
	if e.Inner != nil {
		var inner eagle3Config
		if err := cmp.Or(nn.ReadConfig(e.Inner, &inner), nn.Require(e.Inner, fixed)); err != nil {
			return fmt.Errorf("eagle_config: %w", err)
		}
		if len(e.TargetLayers) == 0 {
			e.TargetLayers = inner.TargetLayers
		}
	}
	if len(e.TargetLayers) == 0 {
		e.TargetLayers = []int{2, target.Layers / 2, target.Layers - 3}
	}
	// The states are joined in the target's order, whatever that of the list.
	slices.Sort(e.TargetLayers)
	e.DraftVocabSize = cmp.Or(e.DraftVocabSize, &target.VocabSize)
	return cmp.Or(checkSize("draft_vocab_size", *e.DraftVocabSize, target.VocabSize), checkSize("the number of layers to read", len(e.TargetLayers), maxCount))
}

// describe is one Llama layer, whose attention reads the token beside the state. The first
// state is a projection of the inputs of some of the target's layers.
func (e *eagle3Config) describe(m *nn.Model, file, layer configFile) error {
	c := llamaConfig{decoderConfig: decoderDefaults()}
	if err := cmp.Or(layer.read(&c), c.checkTarget(m), layer.require(settings{"model_type": "llama", "num_hidden_layers": 1}), e.read(file, m.Target())); err != nil {
		return err
	}
	m.Alias("layers.0", "midlayer")
	m.Skip("t2d")

	l := m.In("layers.0")
	token := l.RMSNorm("input_layernorm", m.TargetEmbedding("embed_tokens"), c.NormEps)
	x := m.TargetStates(func(s nn.Scope, states []*nn.Value) *nn.Value {
		return s.Linear("fc", nn.Concat(states...), c.HiddenSize)
	}, e.TargetLayers...)
	state := l.RMSNorm("hidden_norm", x, c.NormEps)
	if e.NormResidual {
		x = state
	}
	x = c.layer(0, l, x, nn.Concat(token, state))
	m.Carry(x)
	if x = m.RMSNorm("norm", x, c.NormEps); *e.DraftVocabSize < c.VocabSize {
		m.ReducedHead("lm_head", x, *e.DraftVocabSize, "d2t")
	} else {
		m.Skip("d2t")
		m.TargetHead("lm_head", x)
	}
	return nil
}
