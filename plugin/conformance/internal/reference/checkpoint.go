// Package reference makes the suite's checkpoints and says what a plugin must
// compute on them. It shares no mathematics with package worker.
package reference

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/belay-engine/belay/internal/safetensors"
)

// Tensor is a row-major array.
type Tensor struct {
	Shape  []uint64
	Values []float64
}

func layerName(i int) string { return fmt.Sprintf("model.layers.%d.", i) }

func expertName(block string, i int) string { return fmt.Sprintf("%sexperts.%d.", block, i) }

// unpack gives each matrix of a checkpoint an entry of its own, named as in Qwen's models.
func (c Config) unpack(stored map[string]Tensor) map[string][]float64 {
	weights := map[string][]float64{}
	rename := strings.NewReplacer("block_sparse_moe.", "mlp.", "router.layer.", "gate.", "router.", "gate.", "gate.e_score", "e_score",
		"shared_experts.", "shared_expert.", "w1.", "gate_proj.", "w3.", "up_proj.", "w2.", "down_proj.", "bert.", "")
	gateUp := func(mlp string, v []float64) {
		weights[mlp+"gate_proj.weight"], weights[mlp+"up_proj.weight"] = v[:len(v)/2], v[len(v)/2:]
	}
	for name, t := range stored {
		name, v := rename.Replace(name), t.Values
		if at, ok := strings.CutSuffix(name, "qkv_proj.weight"); ok {
			q, kv := c.Heads*c.HeadSize*c.HiddenSize, c.KVHeads*c.HeadSize*c.HiddenSize
			weights[at+"q_proj.weight"], weights[at+"k_proj.weight"], weights[at+"v_proj.weight"] = v[:q], v[q:q+kv], v[q+kv:]
		} else if at, ok := strings.CutSuffix(name, "gate_up_proj.weight"); ok {
			gateUp(at, v)
		} else if at, ok := strings.CutSuffix(name, "input_linear.weight"); ok {
			for i, expert := range split(v, c.NumExperts()) {
				gateUp(expertName(at, i), expert)
			}
		} else if at, ok := strings.CutSuffix(name, "output_linear.weight"); ok {
			for i, expert := range split(v, c.NumExperts()) {
				weights[expertName(at, i)+"down_proj.weight"] = expert
			}
		} else if at, matrix, ok := strings.Cut(name, "experts."); ok && c.Limit > 0 {
			c.unstack(weights, at, matrix, v)
		} else {
			weights[name] = v
		}
	}
	return weights
}

// unstack parts one of gpt-oss's tensors among the experts. It has a row for each
// input, and the outputs of gate and up in turns.
func (c Config) unstack(weights map[string][]float64, block, matrix string, stacked []float64) {
	matrix, isBias := strings.CutSuffix(matrix, "_bias")
	layers, outputs, suffix := []string{"down_proj"}, c.HiddenSize, ".weight"
	if matrix == "gate_up_proj" {
		layers, outputs = []string{"gate_proj", "up_proj"}, 2*c.MLPSize
	}
	if isBias {
		suffix = ".bias"
	}
	for i, expert := range split(stacked, c.NumExperts()) {
		for output := range outputs {
			name := expertName(block, i) + layers[output%len(layers)] + suffix
			for row := range slices.Chunk(expert, outputs) {
				weights[name] = append(weights[name], row[output])
			}
		}
	}
}

// split cuts values into n equal runs.
func split(values []float64, n int) [][]float64 {
	return slices.Collect(slices.Chunk(values, len(values)/n))
}

// Save writes config.json and the weights, in bfloat16, into dir.
func (m *Model) Save(dir string) error { return m.save(dir, "model.safetensors", m.encode()) }

func (m *Model) encode() map[string]safetensors.Tensor {
	tensors := map[string]safetensors.Tensor{}
	for name, t := range m.stored {
		tensors[name] = encode(safetensors.BF16, t.Values, t.Shape...)
	}
	return tensors
}

// encode stores values that the type holds exactly.
func encode(dtype safetensors.DType, values []float64, shape ...uint64) safetensors.Tensor {
	var data []byte
	for _, v := range values {
		switch dtype {
		case safetensors.BF16:
			data = binary.LittleEndian.AppendUint16(data, uint16(math.Float32bits(float32(v))>>16))
		case safetensors.I8:
			data = append(data, byte(int8(v)))
		case safetensors.I32:
			data = binary.LittleEndian.AppendUint32(data, uint32(int32(v)))
		default:
			data = binary.LittleEndian.AppendUint32(data, math.Float32bits(float32(v)))
		}
	}
	return safetensors.Tensor{DType: dtype, Shape: shape, Data: data}
}

func (m *Model) save(dir, file string, tensors map[string]safetensors.Tensor) error {
	return errors.Join(writeJSON(dir, "config.json", m.Config), os.WriteFile(filepath.Join(dir, file), safetensors.Encode(tensors), 0o644))
}

func writeJSON(dir, file string, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, file), data, 0o644)
}
