package bench

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"github.com/belay-engine/belay/internal/configjson"
	"github.com/belay-engine/belay/internal/gguf"
	"github.com/belay-engine/belay/internal/safetensors"
	"github.com/belay-engine/belay/plugin"
)

// Cost is the least work that a model's weights demand. It leaves out attention
// and a quantized model's scales, so a share of a limit is never overstated. Of a
// mixture of experts, it counts as many as one token chooses.
type Cost struct {
	// StepBytes is what a decode step reads: the layers and the output head. It is
	// zero if the platform does not say how large its quantized weights are.
	StepBytes int64 `json:"weight_bytes_per_step"`
	// TokenFLOPs is what the layers' matmuls do for a prompt token, which need
	// not go beyond the last layer's attention.
	TokenFLOPs int64 `json:"flops_per_prompt_token"`
	// Experts is true for a mixture of experts. StepBytes then holds only for one
	// stream, since each further one may choose others.
	Experts bool `json:"mixture_of_experts,omitzero"`
}

var (
	// A checkpoint that also has a vision tower nests the language model in one of two ways.
	languageModel  = strings.NewReplacer("model.language_model.", "model.", "language_model.", "")
	layerName      = regexp.MustCompile(`^model\.layers\.(\d+)\.`)
	afterAttention = regexp.MustCompile(`\.(self_attn\.o_proj|linear_attn\.out_proj|mlp|block_sparse_moe)\.`)
	scalesName     = regexp.MustCompile(`_(scale_inv|scales)$`)
)

// CostOf returns the cost of the model that cfg runs.
func CostOf(cfg plugin.Config, model plugin.Model) (Cost, error) {
	var c modelConfig
	if err := configjson.ReadTextModel(cfg.ModelPath(), cfg.HFOverrides, &c); err != nil {
		return Cost{}, err
	}
	shapes, err := readShapes(cfg.ModelPath())
	if err == nil {
		err = unpackShapes(shapes, cfg)
	}
	if err != nil {
		return Cost{}, err
	}
	// An embedding is read whole only where it is also the output head.
	step := cmp.Or(elements(shapes["lm_head.weight"]), elements(shapes["model.embed_tokens.weight"]))
	var prompt int64
	for name, shape := range shapes {
		match := layerName.FindStringSubmatch(name)
		if match == nil || scalesName.MatchString(name) {
			continue
		}
		// Layers past the configured ones predict further tokens, and are not run.
		layer, err := strconv.Atoi(match[1])
		if err != nil || layer >= c.Layers {
			continue
		}
		size := elements(shape)
		if strings.HasSuffix(name, "_blocks") {
			size *= 2 // MXFP4 has two weights in a byte.
		}
		// Experts are stored one by one, or stacked along a third dimension.
		if c.experts() > 0 && (strings.Contains(name, ".experts.") || len(shape) == 3 && !strings.Contains(name, ".conv1d.")) {
			size = size * int64(c.TopK) / int64(c.experts())
		}
		step += size
		if layer < c.Layers-1 || !afterAttention.MatchString(name) {
			prompt += size
		}
	}
	bits := model.WeightBits
	if cfg.Quantization == "" || cfg.Quantization == "none" {
		bits = min(cmp.Or(bits, 8*cfg.DType.Size()), fewestStoredBits(cfg.ModelPath()))
	}
	return Cost{StepBytes: int64(bits) * step / 8, TokenFLOPs: 2 * prompt, Experts: c.experts() > 0}, nil
}

// modelConfig is the part of config.json that says which weights a token meets.
type modelConfig struct {
	Layers int `json:"num_hidden_layers"`
	TopK   int `json:"num_experts_per_tok"`
	// Families differ in their name for the number of experts.
	Experts       int `json:"num_experts"`
	LocalExperts  int `json:"num_local_experts"`
	RoutedExperts int `json:"n_routed_experts"`
}

func (c modelConfig) experts() int { return cmp.Or(c.Experts, c.LocalExperts, c.RoutedExperts) }

// readShapes returns the shape of each tensor of a checkpoint.
func readShapes(dir string) (map[string][]uint64, error) {
	if gguf.IsFile(dir) {
		return readGGUFShapes(dir)
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	shapes := map[string][]uint64{}
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), "model") && filepath.Ext(entry.Name()) == ".safetensors" {
			if err := addShapes(shapes, filepath.Join(dir, entry.Name())); err != nil {
				return nil, fmt.Errorf("counting the weights in %s: %w", entry.Name(), err)
			}
		}
	}
	return shapes, nil
}

// fewestStoredBits returns the size of the smallest codes in a GGUF file, which a device
// may keep as they are. For any other checkpoint it is that of a float32.
func fewestStoredBits(model string) int {
	bits := 32
	if file, err := gguf.Open(model); err == nil {
		for _, t := range file.Tensors {
			if weights, bytes := t.Type.Block(); weights > 1 {
				bits = min(bits, 8*bytes/weights)
			}
		}
	}
	return bits
}

func readGGUFShapes(path string) (map[string][]uint64, error) {
	file, err := gguf.Open(path)
	if err != nil {
		return nil, err
	}
	weights, err := file.Weights()
	shapes := map[string][]uint64{}
	for _, w := range weights {
		for _, extent := range w.Shape {
			shapes[w.Key] = append(shapes[w.Key], uint64(extent))
		}
	}
	return shapes, err
}

func addShapes(shapes map[string][]uint64, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	entries, err := safetensors.ReadHeader(file, info.Size())
	for _, tensor := range entries {
		shapes[languageModel.Replace(tensor.Name)] = tensor.Shape
	}
	return err
}

// elements returns the size of a tensor, or zero for a scalar or a missing one.
func elements(shape []uint64) int64 {
	size := int64(min(len(shape), 1))
	for _, extent := range shape {
		size *= int64(extent)
	}
	return size
}
