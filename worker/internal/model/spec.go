package model

import (
	"fmt"
	"path/filepath"

	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/checkpoint"
)

const (
	embeddingLayer = "model.embed_tokens"
	headLayer      = "lm_head"
)

// Spec is a checkpoint that [Inspect] found fit to load.
type Spec struct {
	Config

	dir     string
	normEps float32
	variant variant
	rope    rope
	// tied says that one matrix is both the embedding and the head.
	tied bool
}

// Inspect reads dir's config.json and safetensors headers, and checks every
// tensor's presence, shape and type. It keeps nothing open, and reads no
// weights except to compare a tied head that is stored twice.
func Inspect(dir string) (*Spec, error) {
	data, err := checkpoint.ReadConfig(dir)
	if err != nil {
		return nil, err
	}
	s, err := parseConfig(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", filepath.Join(dir, checkpoint.ConfigFile), err)
	}
	s.dir = dir
	weights, err := checkpoint.Open(dir)
	if err != nil {
		return nil, err
	}
	defer func() { _ = weights.Close() }()

	// As in transformers 5, a stored head that differs beats config.json.
	embedding, hasEmbedding := weights.Tensor(embeddingLayer + ".weight")
	if head, hasHead := weights.Tensor(headLayer + ".weight"); s.tied && hasEmbedding && hasHead {
		s.tied = embedding.Equal(head)
	}
	l := s.newLoader(weights, nil)
	s.loadWeights(l)
	if err := l.finish(); err != nil {
		return nil, err
	}
	s.DType, s.Parameters = l.census()
	return s, nil
}

// Load copies the weights to dev, and allocates every buffer that the model
// will use. A [device.Rank] of a group, whose size [Config.PerRank] accepts, gets
// only its share. After an error, closing dev frees what was made.
func (s *Spec) Load(dev device.Device, limits Limits) (Model, error) {
	if min(limits.MaxTokens, limits.MaxLogitsRows, limits.MaxPositions) < 1 || limits.MaxPositions > maxSize {
		return nil, fmt.Errorf("cannot size a model for %d tokens a step, %d rows of logits and %d positions (at most %d)",
			limits.MaxTokens, limits.MaxLogitsRows, limits.MaxPositions, maxSize)
	}
	weights, err := checkpoint.Open(s.dir)
	if err != nil {
		return nil, err
	}
	defer func() { _ = weights.Close() }()

	l := s.newLoader(weights, dev)
	m := &decoder{ops: s.operators(l, dev, limits), headSize: s.HeadSize, eps: s.normEps, qkNorm: s.variant.qkNorm}
	m.weights = s.loadWeights(l)
	m.buffers = s.newBuffers(l, limits)
	if err := l.finish(); err != nil {
		return nil, err
	}
	if m.ropeTable, err = dev.Upload(s.rope.table(limits.MaxPositions)); err != nil {
		return nil, fmt.Errorf("loading the RoPE table for %d positions: %w", limits.MaxPositions, err)
	}
	return m, nil
}
