package models

import (
	"cmp"

	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/nn"
)

// deepSeekMoEConfig holds the keys of DeepSeek's experts, which GLM has too: a few
// dense layers, and then routed experts beside shared ones.
type deepSeekMoEConfig struct {
	decoderConfig
	ExpertSize    int      `json:"moe_intermediate_size"`
	SharedExperts int      `json:"n_shared_experts"`
	DenseLayers   int      `json:"first_k_dense_replace"`
	MLPTypes      []string `json:"mlp_layer_types"`

	routing device.Routing
}

// read reads the file into a family's config, which embeds c. free names the router's
// keys that the family obeys, besides those for groups and the scale.
func (c *deepSeekMoEConfig) read(m *nn.Model, file configFile, family config, free ...string) error {
	if err := file.read(family); err != nil {
		return err
	}
	c.skipMTP(m)
	return cmp.Or(
		file.readRouter(&c.routing, append(free, "routed_scaling_factor", "n_group", "topk_group")...),
		file.require(settings{"moe_layer_freq": 1, "mlp_bias": false}),
		checkSize("moe_intermediate_size", c.ExpertSize, maxSize),
		checkSize("n_shared_experts", c.SharedExperts, maxSize/max(c.ExpertSize, 1)),
		checkPerLayer("mlp_layer_types", c.MLPTypes, c.Layers, "dense", "sparse"),
	)
}

func (c *deepSeekMoEConfig) feedForward(layer int, l nn.Scope, x *nn.Value) *nn.Value {
	if c.MLPTypes == nil && layer < c.DenseLayers || c.MLPTypes != nil && c.MLPTypes[layer] == "dense" {
		return l.MLP("mlp", x, nn.MLP{Size: c.MLPSize})
	}
	moe := nn.Experts{Routing: c.routing, Size: c.ExpertSize, Router: "gate"}
	if c.routing.Scoring == device.Sigmoid {
		moe.CorrectionBias = "gate.e_score_correction_bias"
	}
	shared := l.MLP("mlp.shared_experts", x, nn.MLP{Size: c.SharedExperts * c.ExpertSize})
	return l.Experts("mlp", x, moe).Add(shared)
}
