package models

import (
	"fmt"
	"path/filepath"
	"slices"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/internal/configjson"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/checkpoint"
	"github.com/belay-engine/belay/worker/internal/nn"
	"github.com/belay-engine/belay/worker/internal/quant"
)

// Summary is what the rest of the worker needs to know of a model. Its sizes are
// those of rank 0, except that Experts lists the shapes of all ranks.
type Summary struct {
	// Architecture is the family's class.
	Architecture string
	nn.Shape
	nn.Weights
}

// Spec is a checkpoint that [Inspect] found fit to load.
type Spec struct {
	Summary

	dir          string
	family       family
	config       configFile
	quantization quant.Config
	layout       nn.Layout
}

// Inspect reads dir's config.json, with a JSON object of overrides if there is one,
// and checks the checkpoint against it. It needs no device, and keeps nothing open.
// Of the layout's place only the size counts.
func Inspect(dir, overrides string, layout nn.Layout) (*Spec, error) {
	config, err := checkpoint.ReadConfig(dir)
	if err != nil {
		return nil, err
	}
	s := &Spec{dir: dir, layout: layout}
	if err := s.readConfig(config, overrides); err != nil {
		source := filepath.Join(dir, checkpoint.ConfigFile)
		if overrides != "" {
			source += " with --hf-overrides"
		}
		return nil, fmt.Errorf("%s: %w", source, err)
	}
	m, err := s.summarizeRanks()
	if err != nil {
		return nil, err
	}
	file, err := quant.Open(dir, s.quantization)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	if s.Weights, err = m.Check(file); err != nil {
		return nil, err
	}
	return s, nil
}

// readConfig finds the family, and has it check the settings.
func (s *Spec) readConfig(config []byte, overrides string) (err error) {
	if s.config, err = configjson.Override(config, overrides); err != nil {
		return err
	}
	var c struct {
		Classes      []string     `json:"architectures"`
		ModelType    string       `json:"model_type"`
		Quantization quant.Config `json:"quantization_config"`
	}
	if err := configjson.Unmarshal(s.config, &c); err != nil {
		return err
	}
	if s.family, err = findFamily(c.Classes, c.ModelType); err != nil {
		return err
	}
	s.Architecture, s.quantization = s.family.class, c.Quantization
	if err := c.Quantization.Check(); err != nil {
		return err
	}
	_, s.Shape, err = s.family.build(s.config, nn.Layout{})
	return err
}

// summarizeRanks sets the shape, or says why the ranks cannot share the model. It
// returns rank 0's model.
func (s *Spec) summarizeRanks() (first *nn.Model, err error) {
	for rank := range max(s.layout.Place.Size, 1) {
		m, shape, err := s.build(rank)
		if err != nil {
			return nil, err
		}
		if rank == 0 {
			first, s.Shape = m, shape
		}
		for _, experts := range shape.Experts {
			if !slices.Contains(s.Experts, experts) {
				s.Experts = append(s.Experts, experts)
			}
		}
	}
	return first, nil
}

// Load puts a rank's share of the model on dev, as [nn.Model.Load] does. Ranks may
// load at the same time.
func (s *Spec) Load(dev device.Device, rank int, backends []attention.Group, limits nn.Limits) (*nn.Program, error) {
	m, _, err := s.build(rank)
	if err != nil {
		return nil, err
	}
	file, err := quant.Open(s.dir, s.quantization)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	return m.Load(file, dev, backends, limits)
}

func (s *Spec) build(rank int) (*nn.Model, nn.Shape, error) {
	layout := s.layout
	layout.Place.Rank = rank
	return s.family.build(s.config, layout)
}

func (f family) build(config configFile, layout nn.Layout) (*nn.Model, nn.Shape, error) {
	m := nn.New(layout)
	if err := f.describe(m, config); err != nil {
		return nil, nn.Shape{}, err
	}
	shape, err := m.Finish()
	return m, shape, err
}
