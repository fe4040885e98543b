package quant

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/worker/internal/checkpoint"
)

const methodCompressed = "compressed-tensors"

// compressed is the format of llm-compressor. Integer weights have a row per output, and
// consecutive inputs in each word. Their zero points have consecutive outputs in each word.
type compressed struct {
	// fp8 reads the other layers.
	fp8
	packings []packing
}

type packing struct {
	precision
	symmetric bool
}

// compressedArgs says how compressed-tensors quantizes one kind of tensor.
type compressedArgs struct {
	Bits      int    `json:"num_bits"`
	Type      string `json:"type"`
	Strategy  string `json:"strategy"`
	GroupSize int    `json:"group_size"`
	Block     []int  `json:"block_structure"`
	Symmetric *bool  `json:"symmetric"`
}

func (a compressedArgs) isFP8() bool { return a.Type == "float" && a.Bits == 8 }

// compressedGroup is a scheme, which some of the layers have.
type compressedGroup struct {
	Format  string          `json:"format"`
	Weights *compressedArgs `json:"weights"`
	Inputs  *compressedArgs `json:"input_activations"`
	Outputs *compressedArgs `json:"output_activations"`
}

func (c Config) compressed() (newFormat, error) {
	var config struct {
		Format   string                     `json:"format"`
		Groups   map[string]compressedGroup `json:"config_groups"`
		Sparsity struct {
			Format string `json:"format"`
		} `json:"sparsity_config"`
	}
	if err := cmp.Or(c.absent("kv_cache_scheme", "transform_config", "moe_sparsity_config"), c.decode(&config)); err != nil {
		return nil, err
	}
	if sparse := cmp.Or(config.Sparsity.Format, "dense"); sparse != "dense" {
		return nil, fmt.Errorf("sparsity_config in quantization_config has the format %q, which is not supported", sparse)
	}
	f := compressed{fp8: fp8{scale: ".weight_scale", dtype: plugin.BFloat16}}
	for _, name := range slices.Sorted(maps.Keys(config.Groups)) {
		g := config.Groups[name]
		g.Format = cmp.Or(g.Format, config.Format)
		if err := f.add(g); err != nil {
			return nil, fmt.Errorf("%q in the config_groups of quantization_config %w; of compressed-tensors, only W4A16, W8A16 and FP8 are supported", name, err)
		}
	}
	return func(w *checkpoint.Weights) Format { f.floats = floats{w}; return &f }, nil
}

// add accepts a scheme, or returns the predicate of a sentence that says why not.
func (f *compressed) add(g compressedGroup) error {
	w := g.Weights
	if w == nil {
		return errors.New("quantizes no weights")
	}
	symmetric, kind := w.Symmetric == nil || *w.Symmetric, cmp.Or(w.Type, "int")
	switch {
	case g.Outputs != nil, g.Inputs != nil && (!w.isFP8() || !g.Inputs.isFP8()):
		a := cmp.Or(g.Outputs, g.Inputs)
		return fmt.Errorf("quantizes activations to %d bits of type %q", a.Bits, cmp.Or(a.Type, "int"))
	case w.isFP8() && symmetric && (g.Format == "float-quantized" || g.Format == "naive-quantized"):
		return f.addFP8(w)
	case g.Format != "pack-quantized":
		return fmt.Errorf("has %d-bit weights of type %q in the format %q", w.Bits, kind, g.Format)
	case kind != "int" || w.Bits != 4 && w.Bits != 8:
		return fmt.Errorf("has %d-bit weights of type %q", w.Bits, kind)
	case w.Strategy == "channel":
		f.packings = append(f.packings, packing{precision{w.Bits, -1}, symmetric})
	case w.Strategy == "group" && w.GroupSize > 0:
		f.packings = append(f.packings, packing{precision{w.Bits, w.GroupSize}, symmetric})
	default:
		return fmt.Errorf("has the strategy %q with a group_size of %d", w.Strategy, w.GroupSize)
	}
	return nil
}

func (f *compressed) addFP8(w *compressedArgs) error {
	switch {
	case w.Strategy == "tensor":
		f.blocks = append(f.blocks, perTensor())
	case w.Strategy == "channel":
		f.blocks = append(f.blocks, blockSize{rows: 1})
	case w.Strategy == "block" && len(w.Block) == 2 && slices.Min(w.Block) > 0:
		f.blocks = append(f.blocks, blockSize{w.Block[0], w.Block[1]})
	default:
		return fmt.Errorf("has FP8 weights with the strategy %q and the block_structure %v", w.Strategy, w.Block)
	}
	return nil
}

func (f *compressed) Scheme() Scheme {
	if len(f.blocks) > 0 {
		return f.fp8.Scheme()
	}
	return Scheme{}
}

// Matrix goes by the tensors that the layer has, whatever targets and ignore say.
func (f *compressed) Matrix(layer string, rows, cols int, bias bool) (Matrix, error) {
	if len(f.packings) == 0 || !f.weights.Has(layer+".weight_packed") {
		return f.fp8.Matrix(layer, rows, cols, bias)
	}
	w, err := firstFit(f.packings, func(p packing) (*integers, error) { return f.integers(p, layer, rows, cols) })
	if err != nil {
		return Matrix{}, err
	}
	f.weights.Skip(layer + ".weight_shape")
	return w.matrix(f.weights, layer, bias)
}

func (f *compressed) integers(p packing, layer string, rows, cols int) (*integers, error) {
	w, n := &integers{precision: p.precision, rows: rows, cols: cols}, p.perWord()
	packed, err := takeWords(f.weights, layer+".weight_packed", rows, ceilDiv(cols, n))
	if err = cmp.Or(err, w.take(f.weights, layer+".weight_scale", layer+".weight_g_idx")); err != nil {
		return nil, err
	}
	w.codes = func(row int, codes []int8) { p.unpack(codes, packed.data[4*row*packed.cols:]) }

	name, groups := layer+".weight_zero_point", p.groups(cols)
	if p.symmetric && !f.weights.Has(name) {
		return w, nil
	}
	t, err := f.weights.Take(name)
	if err != nil {
		return nil, err
	}
	// Early releases stored a signed byte for each zero point, even of symmetric weights.
	if signed, err := t.Int8s(rows, groups); err == nil {
		if !p.symmetric || slices.Max(signed) > 0 {
			w.zero = func(row, group int) int { return int(int8(signed[row*groups+group])) + 1<<(p.Bits-1) }
		}
		return w, nil
	}
	zeros, err := takeWords(f.weights, name, ceilDiv(rows, n), groups)
	w.zero = func(row, group int) int { return p.field(zeros.at(row/n, group), row%n) }
	return w, err
}
