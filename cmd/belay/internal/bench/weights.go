package bench

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/belay-engine/belay/internal/safetensors"
	"github.com/belay-engine/belay/plugin"
)

// Cost is the least work that a model's weights demand. It leaves out attention
// and a quantized model's scales, so a share of a limit is never overstated.
type Cost struct {
	// StepBytes is what a decode step reads: the layers and the output head. It is
	// zero if the platform does not say how large its quantized weights are.
	StepBytes int64 `json:"weight_bytes_per_step"`
	// TokenFLOPs is what the layers' matmuls do for a prompt token, which need
	// not go through the last MLP.
	TokenFLOPs int64 `json:"flops_per_prompt_token"`
}

// CostOf returns the cost of the model that cfg runs.
func CostOf(cfg plugin.Config, model plugin.Model) (Cost, error) {
	entries, err := os.ReadDir(cfg.ModelDir)
	if err != nil {
		return Cost{}, err
	}
	sizes := map[string]int64{}
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), "model") && filepath.Ext(entry.Name()) == ".safetensors" {
			if err := addTensorSizes(sizes, filepath.Join(cfg.ModelDir, entry.Name())); err != nil {
				return Cost{}, fmt.Errorf("counting the weights in %s: %w", entry.Name(), err)
			}
		}
	}
	// An embedding is read whole only where it is also the output head.
	const embedding, output = "model.embed_tokens.weight", "lm_head.weight"
	head := cmp.Or(sizes[output], sizes[embedding])
	var layers, firstMLP int64
	for name, size := range sizes {
		if name != embedding && name != output {
			layers += size
		}
		if strings.HasPrefix(name, "model.layers.0.mlp.") {
			firstMLP += size // It is as large as the last.
		}
	}
	bits := model.WeightBits
	if cfg.Quantization == "" {
		bits = 8 * cfg.DType.Size()
	}
	return Cost{StepBytes: int64(bits) * (layers + head) / 8, TokenFLOPs: 2 * (layers - firstMLP)}, nil
}

// addTensorSizes notes the number of elements in each tensor of a safetensors file.
func addTensorSizes(sizes map[string]int64, path string) error {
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
		sizes[tensor.Name] = 1
		for _, extent := range tensor.Shape {
			sizes[tensor.Name] *= int64(extent)
		}
	}
	return err
}
