package reference

import (
	"encoding/json"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/belay-engine/belay/internal/safetensors"
	"github.com/belay-engine/belay/plugin"
)

const loraPrefix, loraA, loraB = "base_model.model.", ".lora_A", ".lora_B"

// Adapt returns a random LoRA adapter for the projections whose names hold a text, and
// the model with that adapter merged into it.
func (m *Model) Adapt(seed uint64, rank int, within string) (plugin.Adapter, *Model) {
	const scale = 2
	g := generator{m.Config, rand.New(rand.NewPCG(seed, 3)), map[string]Tensor{}}
	targets := map[string]bool{}
	for _, name := range slices.Sorted(maps.Keys(m.stored)) {
		if module := strings.TrimSuffix(name, ".weight"); strings.HasSuffix(module, "_proj") && strings.Contains(module, within) {
			shape := m.stored[name].Shape
			g.linear(loraPrefix+module+loraA, 1, rank, int(shape[1]))
			g.linear(loraPrefix+module+loraB, 0.4/scale, int(shape[0]), rank)
			targets[module[strings.LastIndex(module, ".")+1:]] = true
		}
	}
	// Marshal cannot fail on these types.
	config, _ := json.Marshal(map[string]any{
		"peft_type": "LORA", "r": rank, "lora_alpha": scale * rank, "target_modules": slices.Sorted(maps.Keys(targets)),
	})
	return plugin.Adapter{Config: config, Weights: safetensors.Encode((&Model{stored: g.weights}).encode())}, m.merge(g.weights, scale)
}

// merge returns the model with scale·B·A added to each matrix that the adapter has.
func (m *Model) merge(adapter map[string]Tensor, scale float64) *Model {
	weights := maps.Clone(m.stored)
	for name, w := range m.stored {
		module := loraPrefix + strings.TrimSuffix(name, ".weight")
		a, b := adapter[module+loraA+".weight"], adapter[module+loraB+".weight"]
		w.Values = slices.Clone(w.Values)
		for i, factor := range b.Values {
			rank, inputs := int(a.Shape[0]), int(a.Shape[1])
			addScaled(w.Values[i/rank*inputs:][:inputs], scale*factor, a.Values[i%rank*inputs:])
		}
		weights[name] = w
	}
	merged := New(m.Config, weights)
	merged.angle = m.angle
	return merged
}
