package models

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/belay-engine/belay/worker/nn"
)

type glm5Config struct {
	sparseConfig
	// The first of these that is given says which layers have an indexer of their
	// own. Pattern is a list like Indexers, or has a letter for each entry.
	Indexers  []string `json:"indexer_types"`
	Pattern   any      `json:"index_topk_pattern"`
	Frequency int      `json:"index_topk_freq"`
	Offset    int      `json:"index_skip_topk_offset"`
}

func (c *glm5Config) resolve() error {
	if err := c.sparseConfig.resolve(); err != nil {
		return err
	}
	key := "indexer_types"
	if c.Indexers == nil {
		key, c.Indexers = "index_topk_pattern", c.deriveIndexers()
	}
	if err := checkPerLayer(key, c.Indexers, c.Layers, "full", "shared"); err != nil {
		return err
	}
	if c.Indexers[0] == "shared" {
		return errors.New("the first layer must have an indexer of its own")
	}
	return nil
}

func (c *glm5Config) deriveIndexers() []string {
	kinds := []string{}
	switch pattern := c.Pattern.(type) {
	case string:
		for _, letter := range pattern {
			kinds = append(kinds, cmp.Or(map[rune]string{'F': "full", 'S': "shared"}[letter], string(letter)))
		}
	case []any:
		for _, kind := range pattern {
			kinds = append(kinds, fmt.Sprint(kind))
		}
	case nil:
		for i := range c.Layers {
			kinds = append(kinds, "shared")
			if max(i-c.Offset+1, 0)%max(c.Frequency, 1) == 0 {
				kinds[i] = "full"
			}
		}
	}
	return kinds
}

// glm5 is DeepSeek V3.2 with wider heads. A layer may reuse the choice of the one before it.
func glm5(m *nn.Model, file configFile) error {
	c := glm5Config{sparseConfig: sparseDefaults(), Offset: 2}
	c.VocabSize, c.HiddenSize, c.MLPSize, c.Layers, c.Heads, c.MaxPositions, c.NormEps = 154880, 6144, 12288, 78, 64, 202752, 1e-5
	c.QueryRank, c.KeySize, c.ValueSize, c.IndexHeads, c.IndexInterleave = new(2048), 192, 256, 32, true
	c.routing.Groups, c.routing.TopGroups = 1, 1
	if err := cmp.Or(c.read(file, &c, "norm_topk_prob"), file.require(settings{"attention_bias": false})); err != nil {
		return err
	}
	return c.describeLatent(m, func(layer int) nn.LatentAttention {
		a := c.sparseAttention(layer)
		if layer < c.Layers && c.Indexers[layer] == "shared" {
			// Sharing may be turned on for a checkpoint that has every indexer.
			m.Skip(fmt.Sprint("model.layers.", layer, ".self_attn.indexer"))
			a.IndexRoPE = nil
		}
		return a
	})
}
