// Package quant knows the formats that checkpoints store their layers in, a file
// for each. It turns every one into the few forms that a device takes, so that
// neither models nor devices know a format.
package quant

import (
	"fmt"
	"path/filepath"
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/checkpoint"
)

// Checkpoint is a model's tensors, and the format that its layers are in.
type Checkpoint struct {
	*checkpoint.Weights
	Format
}

// Format reads layers from a checkpoint's tensors, and takes each tensor that it uses.
type Format interface {
	// Scheme is the zero value for plain floating-point weights.
	Scheme() Scheme

	// Matrix checks a linear layer with that many outputs and inputs, without
	// reading its weights. bias says whether config.json calls for one.
	Matrix(layer string, rows, cols int, bias bool) (Matrix, error)

	// NormBias returns the bias that a quantizer gave a norm, or an array without Data.
	NormBias(layer string, size int) (device.Array, error)
}

// Matrix is a checked linear layer.
type Matrix struct {
	Form
	// DType is the type of floating-point weights, and empty for quantized ones.
	DType   plugin.DType
	HasBias bool
	// Read returns the whole layer, which is valid until the checkpoint is closed.
	Read func() device.LinearPart
}

// Form is what layers must have in common to run as one matmul. The zero value is
// floating point.
type Form struct {
	// Bits is the size of a quantized weight.
	Bits int
	// Input is as in [device.Int8Weight].
	Input device.StaticInput
}

// Scheme is a way that checkpoints come quantized.
type Scheme struct {
	// Name is its value for --quantization, and its quant_method in config.json.
	Name string
	// Producer is the program that writes such checkpoints, and File marks them.
	Producer, File string
}

func schemes() []Scheme { return []Scheme{modelSlimScheme()} }

// FindScheme returns the scheme with that name, if checkpoints come in it.
func FindScheme(name string) (Scheme, bool) {
	all := schemes()
	if i := slices.IndexFunc(all, func(s Scheme) bool { return s.Name == name }); i >= 0 {
		return all[i], true
	}
	return Scheme{}, false
}

// Config is the quantization_config of config.json.
type Config map[string]any

// Check refuses a method that no format reads. ModelSlim may name none.
func (c Config) Check() error {
	method, _ := c["quant_method"].(string)
	if _, ok := FindScheme(method); !ok && method != "" {
		return fmt.Errorf("quantization_config (method %q) is not supported; use the model's bf16, f16 or f32 release, or one from ModelSlim", method)
	}
	return nil
}

// Open maps the checkpoint in dir, whose config has passed [Config.Check].
func Open(dir string, config Config) (*Checkpoint, error) {
	if c, err := openModelSlim(dir); c != nil || err != nil {
		return c, err
	}
	if len(config) > 0 {
		return nil, fmt.Errorf("%s: file does not exist, and the quantization_config in %s needs it",
			filepath.Join(dir, descriptionFile), checkpoint.ConfigFile)
	}
	weights, err := checkpoint.Open(dir)
	if err != nil {
		return nil, err
	}
	return &Checkpoint{Weights: weights, Format: floats{weights}}, nil
}
