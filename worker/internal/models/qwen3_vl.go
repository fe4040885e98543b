package models

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/nn"
)

// qwen3VL is Qwen3 with M-RoPE and a tower.
func qwen3VL(m *nn.Model, file configFile) error {
	c := qwen3Config{qwenConfig: qwenDefaults()}
	c.HeadSize, c.MaxPositions, c.Theta, c.Sections, c.Alternating = new(128), 128000, 5e5, &[3]int{24, 20, 20}, true
	return cmp.Or(qwenTower(m, file, qwen3Tower(8, 16, 24)), c.describe(m, file.text()))
}

// qwen3VLMoE is the same with experts, whose weights always add up to 1.
func qwen3VLMoE(m *nn.Model, file configFile) error {
	c, routing := qwen3MoEConfig{qwenMoEConfig: qwenMoEDefaults()}, router(device.Softmax, 60, 4)
	c.MLPSize, c.ExpertSize, c.Heads, c.KVHeads, c.Tied = 5632, 1408, 16, new(16), true
	c.MaxPositions, c.Theta, c.Sections, c.Alternating = 128000, 5e5, &[3]int{24, 20, 20}, true
	text := file.text()
	if err := cmp.Or(qwenTower(m, file, qwen3Tower(8, 16, 24)), text.read(&c), text.readRouter(&routing)); err != nil {
		return err
	}
	c.describe(m, nn.Experts{Routing: routing, Size: c.ExpertSize, Router: "gate", MayBeTransposed: true})
	return nil
}

type qwen3VisionConfig struct {
	qwenVisionConfig
	Positions int `json:"num_position_embeddings"`
	// DeepStack lists the layers whose results are added after the first layers of the text.
	DeepStack []int `json:"deepstack_visual_indexes"`
}

func (c *qwen3VisionConfig) resolve() error {
	if err := cmp.Or(c.qwenVisionConfig.resolve(), c.encoderConfig.resolve(), checkSize("num_position_embeddings", c.Positions, maxSize)); err != nil {
		return err
	}
	for i, layer := range c.DeepStack {
		if layer < 0 || layer >= c.Layers || i > 0 && layer <= c.DeepStack[i-1] {
			return fmt.Errorf("deepstack_visual_indexes is %v, and must list some of the %d layers in order", c.DeepStack, c.Layers)
		}
	}
	return nil
}

// qwen3Tower returns the tower of Qwen3-VL and Qwen3.5, given the default of its DeepStack.
func qwen3Tower(deepStack ...int) func(*nn.Model, configFile) error {
	return func(m *nn.Model, file configFile) error {
		c := qwen3VisionConfig{qwenVisionDefaults(), 2304, deepStack}
		c.Depth, c.HiddenSize, c.MLPSize, c.PatchSize, c.Activation = 27, 1152, 4304, 16, "gelu_pytorch_tanh"
		err := file.readVision(&c, settings{"in_channels": 3})
		if err == nil {
			m.Tower(nn.Vision{Patch: c.PatchSize, Merge: c.Merge, Frames: c.Frames}, c.formula)
		}
		return err
	}
}

func (c *qwen3VisionConfig) formula(t nn.Scope) []*nn.Value {
	mlp := nn.GELUMLP{Up: "mlp.linear_fc1", Down: "mlp.linear_fc2", Size: c.MLPSize, Approximate: c.approximate}
	merger, v := c.merger("linear_fc1", "linear_fc2"), t.In("visual")
	var deep []*nn.Value

	x := v.Patches("patch_embed.proj", c.HiddenSize, true)
	x = x.Add(v.PatchPositions("pos_embed", int(math.Sqrt(float64(c.Positions))), c.HiddenSize, true))
	for i, l := range v.Layers("blocks", c.Layers) {
		x = x.Add(l.Bidirectional("attn", l.LayerNorm("norm1", x, c.NormEps), c.attention))
		x = x.Add(l.GELUMLP(l.LayerNorm("norm2", x, c.NormEps), mlp))
		if slices.Contains(c.DeepStack, i) {
			d := v.In(fmt.Sprint("deepstack_merger_list.", len(deep)))
			deep = append(deep, d.GELUMLP(d.LayerNorm("norm", x.Merge(), c.NormEps), merger))
		}
	}
	last := v.In("merger")
	return append([]*nn.Value{last.GELUMLP(last.LayerNorm("norm", x, c.NormEps).Merge(), merger)}, deep...)
}
