package models

import (
	"cmp"

	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/nn"
)

// graniteMoE is Granite with experts in place of each MLP. Its router takes the
// softmax of the best logits, which equals normalising the best of the softmax.
func graniteMoE(m *nn.Model, file configFile) error {
	c, routing := graniteDefaults(), router(device.Softmax, 8, 2)
	if err := cmp.Or(file.read(&c), file.readRouter(&routing)); err != nil {
		return err
	}
	// The published checkpoints have transformers 4's names.
	m.Alias("router", "router.layer")
	m.Alias("experts.gate_up_proj", "input_linear.weight")
	m.Alias("experts.down_proj", "output_linear.weight")

	c.describe(m, func(l nn.Scope, x *nn.Value) *nn.Value {
		return l.Experts("block_sparse_moe", x, nn.Experts{Routing: routing, Size: c.MLPSize, Router: "router"})
	})
	return nil
}
