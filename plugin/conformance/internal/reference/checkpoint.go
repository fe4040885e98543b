// Package reference makes the suite's checkpoints and says what a plugin must
// compute on them. It shares no mathematics with package worker.
package reference

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"

	"github.com/belay-engine/belay/internal/safetensors"
)

// Config is a checkpoint's config.json.
type Config struct {
	Architectures [1]string `json:"architectures"`
	ModelType     string    `json:"model_type"`
	VocabSize     int       `json:"vocab_size"`
	HiddenSize    int       `json:"hidden_size"`
	MLPSize       int       `json:"intermediate_size"`
	Layers        int       `json:"num_hidden_layers"`
	Heads         int       `json:"num_attention_heads"`
	KVHeads       int       `json:"num_key_value_heads"`
	HeadSize      int       `json:"head_dim"`
	MaxPositions  int       `json:"max_position_embeddings"`
	NormEps       float64   `json:"rms_norm_eps"`
	RoPETheta     float64   `json:"rope_theta"`
	Tied          bool      `json:"tie_word_embeddings"`
	SlidingWindow *int      `json:"sliding_window"`
	DType         string    `json:"torch_dtype"`
}

// Configs returns a small model of each architecture that the package knows.
func Configs() []Config {
	config := func(class, modelType string, heads, headSize int) Config {
		return Config{
			Architectures: [1]string{class}, ModelType: modelType,
			// The vocabulary ends within a word of a mask.
			VocabSize: 300, HiddenSize: 64, MLPSize: 96, Layers: 2,
			Heads: heads, KVHeads: 2, HeadSize: headSize,
			MaxPositions: 1 << 15, NormEps: 1e-5, RoPETheta: 10000, DType: "bfloat16",
		}
	}
	return []Config{
		config("LlamaForCausalLM", "llama", 4, 64),
		config("MistralForCausalLM", "mistral", 4, 128),
		config("Qwen2ForCausalLM", "qwen2", 6, 64),
		config("Qwen3ForCausalLM", "qwen3", 4, 128),
	}
}

// Tensor is a row-major array.
type Tensor struct {
	Shape  []uint64
	Values []float64
}

// Generate returns a model with random weights, the same at every call. Each is
// exact in bfloat16.
//
// Scores and logits have a standard deviation of about 2. Less would let a wrong
// key hide within the tolerance; more would amplify a correct device's rounding.
func Generate(c Config) *Model {
	const scoreGain, logitGain = math.Sqrt2, 2
	rng := rand.New(rand.NewPCG(1, 2))
	weights := map[string]Tensor{}
	add := func(name string, mean, deviation float64, shape ...int) {
		t, size := Tensor{}, 1
		for _, n := range shape {
			t.Shape, size = append(t.Shape, uint64(n)), size*n
		}
		for range size {
			bits := math.Float32bits(float32(mean + deviation*rng.NormFloat64()))
			t.Values = append(t.Values, float64(math.Float32frombits(bits&^0xffff)))
		}
		weights[name] = t
	}
	linear := func(name string, gain float64, out, in int) {
		add(name+".weight", 0, gain/math.Sqrt(float64(in)), out, in)
	}
	norm := func(name string, gain float64, size int) { add(name+".weight", gain, 0.1, size) }

	q, kv := c.Heads*c.HeadSize, c.KVHeads*c.HeadSize
	add("model.embed_tokens.weight", 0, 1, c.VocabSize, c.HiddenSize)
	for i := range c.Layers {
		layer := layerName(i)
		norm(layer+"input_layernorm", 1, c.HiddenSize)
		linear(layer+"self_attn.q_proj", scoreGain, q, c.HiddenSize)
		linear(layer+"self_attn.k_proj", scoreGain, kv, c.HiddenSize)
		linear(layer+"self_attn.v_proj", 1, kv, c.HiddenSize)
		linear(layer+"self_attn.o_proj", 1, c.HiddenSize, q)
		switch c.ModelType {
		case "qwen2":
			add(layer+"self_attn.q_proj.bias", 0, 0.3, q)
			add(layer+"self_attn.k_proj.bias", 0, 0.3, kv)
			add(layer+"self_attn.v_proj.bias", 0, 0.3, kv)
		case "qwen3":
			norm(layer+"self_attn.q_norm", scoreGain, c.HeadSize)
			norm(layer+"self_attn.k_norm", scoreGain, c.HeadSize)
		}
		norm(layer+"post_attention_layernorm", 1, c.HiddenSize)
		linear(layer+"mlp.gate_proj", 1, c.MLPSize, c.HiddenSize)
		linear(layer+"mlp.up_proj", 1, c.MLPSize, c.HiddenSize)
		linear(layer+"mlp.down_proj", 1, c.HiddenSize, c.MLPSize)
	}
	norm("model.norm", 1, c.HiddenSize)
	linear("lm_head", logitGain, c.VocabSize, c.HiddenSize)
	return New(c, weights)
}

func layerName(i int) string { return fmt.Sprintf("model.layers.%d.", i) }

// Save writes config.json and the weights, in bfloat16, into dir.
func (m *Model) Save(dir string) error {
	tensors := map[string]safetensors.Tensor{}
	for name, t := range m.weights {
		var data []byte
		for _, v := range t.Values {
			data = binary.LittleEndian.AppendUint16(data, uint16(math.Float32bits(float32(v))>>16))
		}
		tensors[name] = safetensors.Tensor{DType: safetensors.BF16, Shape: t.Shape, Data: data}
	}
	config, err := json.Marshal(m.Config)
	if err != nil {
		return err
	}
	return errors.Join(
		os.WriteFile(filepath.Join(dir, "config.json"), config, 0o644),
		os.WriteFile(filepath.Join(dir, "model.safetensors"), safetensors.Encode(tensors), 0o644))
}
