// Package quant knows the formats that checkpoints store their layers in, a file
// for each. It turns every one into the few forms that a device takes, so that
// neither models nor devices know a format.
package quant

import (
	"fmt"
	"path/filepath"
	"slices"

	"github.com/belay-engine/belay/internal/gguf"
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
	// DType is the type that floating-point or Grouped weights are meant for, and empty for Int8 ones.
	DType plugin.DType
	// Grouped says that the weights are a [device.QuantizedWeight]. Read must then be cheap,
	// and leave the work to ReadRow. The Form is that of floats.
	Grouped bool
	HasBias bool
	// Read returns the whole layer, which is valid until the checkpoint is closed. Each
	// call may convert the weights anew.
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
	// Widened is the quant_method of a checkpoint whose weights become floats as they
	// load. A device then needs no scheme, and the other fields are empty.
	Widened string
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

// Open maps the checkpoint in dir, whose config has passed [Config.Check]. dir may also be a GGUF file.
func Open(dir string, config Config) (*Checkpoint, error) {
	if gguf.IsFile(dir) {
		return openGGML(dir, config)
	}
	// ModelSlim may have copied the config of an FP8 original.
	if c, err := openModelSlim(dir); c != nil || err != nil {
		return c, err
	}
	format, err := config.format()
	if err != nil {
		return nil, err
	}
	if format == nil {
		return nil, fmt.Errorf("%s: file does not exist, and the quantization_config in %s needs it",
			filepath.Join(dir, descriptionFile), checkpoint.ConfigFile)
	}
	weights, err := checkpoint.Open(dir)
	if err != nil {
		return nil, err
	}
	return &Checkpoint{Weights: weights, Format: format(weights)}, nil
}

// WidenTo names the type that the model runs in, so that weights which must be
// computed are rounded only once. Until then, or if it is empty, that is bfloat16.
func (c *Checkpoint) WidenTo(dtype plugin.DType) {
	if f, ok := c.Format.(interface{ widenTo(plugin.DType) }); ok && dtype != "" {
		f.widenTo(dtype)
	}
}
