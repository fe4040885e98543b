package models

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/belay-engine/belay/worker/nn"
	"github.com/belay-engine/belay/worker/nn/rope"
)

// qwenVisionConfig holds the keys that all of Qwen's towers have.
type qwenVisionConfig struct {
	encoderConfig
	Depth     int `json:"depth"`
	NumHeads  int `json:"num_heads"`
	Outputs   int `json:"out_hidden_size"`
	PatchSize int `json:"patch_size"`
	Merge     int `json:"spatial_merge_size"`
	Frames    int `json:"temporal_patch_size"`
	RoPE      struct {
		Theta float64 `json:"rope_theta"`
	} `json:"rope_parameters"`

	attention nn.Bidirectional
}

func qwenVisionDefaults() qwenVisionConfig {
	c := qwenVisionConfig{NumHeads: 16, Outputs: 3584, Merge: 2, Frames: 2}
	c.RoPE.Theta = 10000
	return c
}

// resolve leaves the activation to the family.
func (c *qwenVisionConfig) resolve() (err error) {
	c.Layers, c.Heads, c.NormEps = c.Depth, c.NumHeads, 1e-6
	if err := cmp.Or(
		c.checkSizes(), checkSize("out_hidden_size", c.Outputs, maxSize), checkSize("patch_size", c.PatchSize, maxSide),
		checkSize("spatial_merge_size", c.Merge, maxSide), checkSize("temporal_patch_size", c.Frames, maxSide),
	); err != nil {
		return err
	}
	c.attention = nn.Bidirectional{Heads: c.Heads, QKV: []string{"qkv"}, Out: "proj"}
	c.attention.RoPE, err = rope.NewAxial(c.RoPE.Theta, c.HiddenSize/c.Heads)
	return err
}

// merger describes the MLP from a token's patches to the language model.
func (c *qwenVisionConfig) merger(up, down string) nn.GELUMLP {
	return nn.GELUMLP{Up: up, Down: down, Size: c.HiddenSize * c.Merge * c.Merge, Outputs: c.Outputs}
}

// qwen25VL is Qwen2.5 with M-RoPE, and a tower most of whose layers attend within windows.
func qwen25VL(m *nn.Model, file configFile) error {
	c := qwenDefaults()
	c.VocabSize, c.HiddenSize, c.MLPSize, c.Layers, c.Heads, c.KVHeads = 152064, 8192, 29568, 80, 64, new(8)
	c.NormEps, c.Theta, c.MaxWindowLayers = 1e-5, 1e6, 80
	c.Sections, c.TypeAliases = &[3]int{16, 24, 24}, map[string]string{"mrope": "default"}
	return cmp.Or(qwenTower(m, file, qwen25Tower), c.describeQwen2(m, file.text()))
}

// qwenTower finds the language model among the tensors, and adds the tower or skips it.
func qwenTower(m *nn.Model, file configFile, describe func(*nn.Model, configFile) error) error {
	if !m.TakesImages() {
		acceptTower(m, "visual")
		return nil
	}
	acceptTower(m)
	m.Alias("visual", "model.visual")
	return describe(m, file)
}

func qwen25Tower(m *nn.Model, file configFile) error {
	c := struct {
		qwenVisionConfig
		Window     int   `json:"window_size"`
		FullLayers []int `json:"fullatt_block_indexes"`
	}{qwenVisionDefaults(), 112, []int{7, 15, 23, 31}}
	c.Depth, c.HiddenSize, c.MLPSize, c.PatchSize = 32, 3584, 3420, 14
	if err := file.readVision(&c, settings{"hidden_act": "silu", "in_channels": 3, "in_chans": 3}); err != nil {
		return err
	}
	vision := nn.Vision{Patch: c.PatchSize, Merge: c.Merge, Frames: c.Frames, Window: c.Window / c.Merge / c.PatchSize}
	if vision.Window < 1 {
		return fmt.Errorf("vision_config: window_size is %d, and must hold a token of %d pixels", c.Window, c.Merge*c.PatchSize)
	}
	m.Tower(vision, func(t nn.Scope) []*nn.Value {
		v := t.In("visual")
		x := v.Patches("patch_embed.proj", c.HiddenSize, false)
		for i, l := range v.Layers("blocks", c.Layers) {
			c.attention.Windowed = !slices.Contains(c.FullLayers, i)
			x = x.Add(l.Bidirectional("attn", l.RMSNorm("norm1", x, c.NormEps), c.attention))
			x = x.Add(l.MLP("mlp", l.RMSNorm("norm2", x, c.NormEps), nn.MLP{Size: c.MLPSize, Bias: true}))
		}
		return []*nn.Value{v.GELUMLP(v.RMSNorm("merger.ln_q", x, c.NormEps).Merge(), c.merger("merger.mlp.0", "merger.mlp.2"))}
	})
	return nil
}
