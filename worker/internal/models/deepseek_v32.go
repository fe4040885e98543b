package models

import (
	"cmp"
	"errors"

	"github.com/belay-engine/belay/worker/nn"
	"github.com/belay-engine/belay/worker/nn/rope"
)

// sparseConfig adds the indexer's keys to DeepSeek V3's.
type sparseConfig struct {
	deepSeekConfig
	TopK            int  `json:"index_topk"`
	IndexHeads      int  `json:"index_n_heads"`
	IndexSize       int  `json:"index_head_dim"`
	IndexInterleave bool `json:"indexer_rope_interleave"`

	indexRoPE rope.Embedding
}

func sparseDefaults() sparseConfig {
	c := sparseConfig{deepSeekConfig: deepSeekDefaults(), TopK: 2048, IndexHeads: 64, IndexSize: 128}
	c.MaxPositions, c.ownLayerType = 163840, "indexed_attention"
	return c
}

func (c *sparseConfig) resolve() error {
	err := cmp.Or(
		c.deepSeekConfig.resolve(),
		checkSize("index_topk", c.TopK, maxSize),
		checkSize("index_n_heads", c.IndexHeads, maxCount),
		checkSize("index_head_dim", c.IndexSize, maxCount),
	)
	switch {
	case err != nil:
		return err
	case c.QueryRank == nil:
		return errors.New("q_lora_rank is null, but the indexer reads the compressed query")
	case c.IndexSize < c.RoPESize || c.IndexSize%2 != 0:
		return errors.New("index_head_dim must be even, and at least qk_rope_head_dim")
	}
	c.indexRoPE = *c.rope
	c.indexRoPE.Interleaved = c.IndexInterleave
	return nil
}

func (c *sparseConfig) sparseAttention(layer int) nn.LatentAttention {
	a := c.latentAttention(layer)
	a.TopK, a.IndexHeads, a.IndexSize, a.IndexRoPE = c.TopK, c.IndexHeads, c.IndexSize, &c.indexRoPE
	return a
}

// deepSeekV32 is V3 with an indexer in each layer, which chooses the positions to attend to.
func deepSeekV32(m *nn.Model, file configFile) error {
	c := sparseDefaults()
	if err := cmp.Or(
		c.read(file, &c, "norm_topk_prob"),
		file.require(settings{"attention_bias": false, "index_topk_freq": 1, "index_topk_pattern": nil}),
	); err != nil {
		return err
	}
	return c.describeLatent(m, c.sparseAttention)
}
