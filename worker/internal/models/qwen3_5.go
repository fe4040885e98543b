package models

import (
	"cmp"

	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/nn"
)

// readQwen35 reads the language model's settings, and adds Qwen3-VL's tower, without DeepStack.
func readQwen35(m *nn.Model, file configFile, c *qwen3NextConfig) error {
	c.Sections, c.Alternating = &[3]int{11, 11, 10}, true
	text := file.text()
	return cmp.Or(text.read(c), text.require(settings{"attn_output_gate": true, "output_gate_type": "swish"}), qwenTower(m, file, qwen3Tower()))
}

// qwen35 is Qwen3.5 and its successors: Qwen3-Next with an MLP.
func qwen35(m *nn.Model, file configFile) error {
	c := qwen3NextDefaults()
	c.VocabSize, c.HiddenSize, c.MLPSize, c.Layers, c.KVHeads = 248320, 4096, 12288, 32, new(4)
	if err := readQwen35(m, file, &c); err != nil {
		return err
	}
	return c.describe(m, false, func(_ int, l nn.Scope, x *nn.Value) *nn.Value { return l.MLP("mlp", x, nn.MLP{Size: c.MLPSize}) })
}

// qwen35MoE is the same with experts, whose weights always add up to 1.
func qwen35MoE(m *nn.Model, file configFile) error {
	c, routing := qwen3NextDefaults(), router(device.Softmax, 256, 8)
	c.VocabSize, c.Layers = 248320, 40
	if err := cmp.Or(readQwen35(m, file, &c), file.text().readRouter(&routing)); err != nil {
		return err
	}
	return c.describe(m, false, func(layer int, l nn.Scope, x *nn.Value) *nn.Value { return c.feedForward(layer, l, x, routing) })
}
