// Package peft reads a LoRA adapter as the PEFT library saves it.
package peft

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/belay-engine/belay/internal/safetensors"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/checkpoint"
)

const (
	configFile  = "adapter_config.json"
	weightsFile = "adapter_model.safetensors"
	// A module's tensors are named by its path in the model, between these.
	prefix, suffixA, suffixB = "base_model.model.", ".lora_A.weight", ".lora_B.weight"
)

// Adapter hands out an adapter's updates, and keeps track of those that a model has taken.
type Adapter struct {
	config  config
	maxRank int
	// largest is the largest number of the type that the model runs in.
	largest float64
	data    []byte
	tensors map[string]safetensors.Entry
	taken   map[string]device.LowRankPart
}

// Read checks an adapter's settings and the header of its weights.
func Read(files plugin.Adapter, maxRank int, dtype plugin.DType) (*Adapter, error) {
	c, err := readConfig(files.Config)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", configFile, err)
	}
	entries, err := safetensors.ReadHeader(bytes.NewReader(files.Weights), int64(len(files.Weights)))
	if err == nil && len(entries) == 0 {
		err = errors.New("it holds no tensor")
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", weightsFile, err)
	}
	a := &Adapter{config: c, maxRank: maxRank, largest: math.MaxFloat32, data: files.Weights, tensors: map[string]safetensors.Entry{}, taken: map[string]device.LowRankPart{}}
	if dtype == plugin.Float16 {
		a.largest = 65504
	}
	for _, e := range entries {
		a.tensors[e.Name] = e
	}
	return a, nil
}

// Take returns the update of a linear layer, which may go by any of the names, or the zero
// value if it has none. The arrays point into the adapter's files.
func (a *Adapter) Take(names []string, outputs, inputs int) (device.LowRankPart, error) {
	for _, module := range names {
		if part, ok := a.taken[module]; ok {
			return part, nil
		}
		if _, ok := a.tensors[prefix+module+suffixA]; ok {
			part, err := a.read(module, outputs, inputs)
			a.taken[module] = part
			return part, err
		}
	}
	if a.config.targets(names[0]) {
		return device.LowRankPart{}, a.misfit("it has no weights for %s, although target_modules names that", names[0])
	}
	return device.LowRankPart{}, nil
}

func (a *Adapter) read(module string, outputs, inputs int) (part device.LowRankPart, err error) {
	rank, scale, err := a.config.rankAndScale(module)
	switch {
	case err != nil:
		return part, fmt.Errorf("%s: %w", configFile, err)
	case rank > a.maxRank:
		return part, fmt.Errorf("its rank is %d, but --max-lora-rank is %d; raise that", rank, a.maxRank)
	}
	if part.A, err = a.matrix(prefix+module+suffixA, rank, inputs, 1); err == nil {
		part.B, err = a.matrix(prefix+module+suffixB, outputs, rank, scale)
	}
	part.Scale = scale
	return part, err
}

// matrix checks that the elements stay finite, also if a device multiplies them by scale.
func (a *Adapter) matrix(name string, rows, cols int, scale float32) (device.Array, error) {
	e, ok := a.tensors[name]
	delete(a.tensors, name)
	dtype := checkpoint.FloatType(e.DType)
	switch {
	case !ok:
		return device.Array{}, fmt.Errorf("%s: tensor %q is missing", weightsFile, name)
	case dtype == "":
		return device.Array{}, fmt.Errorf("%s: tensor %q has type %s; only BF16, F16 and F32 are supported", weightsFile, name, e.DType)
	case !slices.Equal(e.Shape, []uint64{uint64(rows), uint64(cols)}):
		return device.Array{}, a.misfit("tensor %q has shape %v, but this model and the adapter's rank imply %v", name, e.Shape, []int{rows, cols})
	}
	m := device.Array{DType: dtype, Rows: rows, Cols: cols, Data: a.data[e.Start:e.End]}
	limit := a.largest / max(1, math.Abs(float64(scale)))
	if slices.ContainsFunc(m.Float32s(), func(v float32) bool { return !(math.Abs(float64(v)) <= limit) }) {
		return device.Array{}, fmt.Errorf("%s: tensor %q has a value that is not a finite number in the model's --dtype", weightsFile, name)
	}
	return m, nil
}

// CheckUsed refuses a tensor that no layer has taken, unless its update is zero. Training
// leaves it so in a layer that never ran, such as BERT's pooler, or a tower that saw no image.
func (a *Adapter) CheckUsed() error {
	for name, e := range a.tensors {
		module, isB := strings.CutSuffix(name, suffixB)
		if isB && !slices.ContainsFunc(a.data[e.Start:e.End], func(b byte) bool { return b != 0 }) {
			delete(a.tensors, name)
			delete(a.tensors, module+suffixA)
		}
	}
	if len(a.tensors) == 0 {
		return nil
	}
	name := slices.Min(slices.Collect(maps.Keys(a.tensors)))
	return a.misfit("tensor %q has no place in this model, where adapters change only linear layers, and not those of routed experts, "+
		"routers, the latent's expansion, the embedding, the head or a vision tower", strings.TrimPrefix(name, prefix))
}

// misfit words an error that may mean that the adapter is for another base model.
func (a *Adapter) misfit(format string, args ...any) error {
	if a.config.Base == "" {
		return fmt.Errorf(format, args...)
	}
	return fmt.Errorf(format+"; the adapter was trained on %s", append(args, a.config.Base)...)
}
