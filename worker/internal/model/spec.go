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
	// labels is nil unless the checkpoint is from ModelSlim.
	labels map[string]checkpoint.Label
}

// Inspect reads dir's config.json and safetensors headers, and checks every
// tensor's presence, shape and type. It keeps nothing open, and reads no
// weights except a quantizer's parameters, and a tied head that is stored twice.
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
	if err := s.readLabels(); err != nil {
		return nil, err
	}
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
	s.Parameters, s.Int8Parameters = s.Parameters+l.int8Elements, l.int8Elements
	return s, nil
}

func (s *Spec) readLabels() (err error) {
	switch s.labels, err = checkpoint.ReadLabels(s.dir); {
	case s.labels != nil:
		s.Quantization = ModelSlim
	case err == nil && s.Quantization != "":
		err = fmt.Errorf("%s: file does not exist, and the quantization_config in %s needs it",
			filepath.Join(s.dir, checkpoint.DescriptionFile), checkpoint.ConfigFile)
	}
	return err
}

// Load copies the weights to dev, and allocates every buffer that the model
// will use. A [device.Rank] of a group, whose size [Config.PerRank] accepts, gets
// only its share. After an error, closing dev frees what was made.
func (s *Spec) Load(dev device.Device, limits Limits) (Model, error) {
	if min(limits.MaxTokens, limits.MaxLogitsRows, limits.MaxPositions) < 1 || limits.MaxPositions > maxSize {
		return nil, fmt.Errorf("cannot size a model for %d tokens a step, %d rows of logits and %d positions (at most %d)",
			limits.MaxTokens, limits.MaxLogitsRows, limits.MaxPositions, maxSize)
	}
	w8a8, ok := dev.(device.W8A8)
	if s.labels != nil && !ok {
		return nil, fmt.Errorf("the checkpoint is quantized, but the plugin's device, a %T, is not a device.W8A8", dev)
	}
	weights, err := checkpoint.Open(s.dir)
	if err != nil {
		return nil, err
	}
	defer func() { _ = weights.Close() }()

	l := s.newLoader(weights, dev)
	m := &decoder{ops: s.operators(l, dev, limits), w8a8: w8a8, headSize: s.HeadSize, eps: s.normEps, qkNorm: s.variant.qkNorm}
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
