package reference

import (
	"encoding/binary"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/belay-engine/belay/internal/safetensors"
)

// SaveGGUF writes a Llama as llama.cpp's converter would in BF16, but without a tokenizer.
func (m *Model) SaveGGUF(path string) error {
	const version, float32Type, bfloat16Type uint32 = 3, 0, 30
	rename := strings.NewReplacer("model.embed_tokens", "token_embd", "model.norm", "output_norm", "lm_head", "output", "model.layers", "blk",
		"input_layernorm", "attn_norm", "post_attention_layernorm", "ffn_norm", "self_attn.o_proj", "attn_output",
		"self_attn.", "attn_", "mlp.", "ffn_", "_proj", "")
	keys := m.ggufKeys()
	header := appendGGUF([]byte("GGUF"), version, uint64(len(m.stored)), uint64(len(keys)))
	for _, key := range keys {
		header = appendGGUF(header, key...)
	}
	var data []byte
	for _, name := range slices.Sorted(maps.Keys(m.stored)) {
		t := m.stored[name]
		header = appendGGUF(header, rename.Replace(name), uint32(len(t.Shape)))
		for _, n := range slices.Backward(t.Shape) {
			header = appendGGUF(header, n)
		}
		kind, dtype := bfloat16Type, safetensors.BF16
		if len(t.Shape) == 1 {
			kind, dtype = float32Type, safetensors.F32
		}
		if strings.Contains(name, ".q_proj.") || strings.Contains(name, ".k_proj.") {
			t.Values = interleave(split(t.Values, int(t.Shape[0])), m.HeadSize)
		}
		header = appendGGUF(header, kind, uint64(len(data)))
		data = alignGGUF(append(data, encode(dtype, t.Values).Data...))
	}
	return os.WriteFile(path, append(alignGGUF(header), data...), 0o644)
}

// ggufKeys lists each key with its value's type and its value.
func (c Config) ggufKeys() [][]any {
	const whole, float, text uint32 = 4, 6, 8
	return [][]any{
		{"general.architecture", text, "llama"},
		{"llama.block_count", whole, uint32(c.Layers)},
		{"llama.context_length", whole, uint32(c.MaxPositions)},
		{"llama.embedding_length", whole, uint32(c.HiddenSize)},
		{"llama.feed_forward_length", whole, uint32(c.MLPSize)},
		{"llama.attention.head_count", whole, uint32(c.Heads)},
		{"llama.attention.head_count_kv", whole, uint32(c.KVHeads)},
		{"llama.attention.key_length", whole, uint32(c.HeadSize)},
		{"llama.attention.value_length", whole, uint32(c.HeadSize)},
		{"llama.attention.layer_norm_rms_epsilon", float, float32(c.NormEps)},
		{"llama.rope.freq_base", float, float32(c.RoPETheta)},
	}
}

// interleave puts the rows of each head's two halves in turns.
func interleave(rows [][]float64, headSize int) (values []float64) {
	for head := range slices.Chunk(rows, headSize) {
		for i := range headSize / 2 {
			values = append(append(values, head[i]...), head[i+headSize/2]...)
		}
	}
	return values
}

func appendGGUF(data []byte, values ...any) []byte {
	for _, value := range values {
		if text, ok := value.(string); ok {
			data = append(binary.LittleEndian.AppendUint64(data, uint64(len(text))), text...)
		} else {
			data, _ = binary.Append(data, binary.LittleEndian, value) // It is a number.
		}
	}
	return data
}

func alignGGUF(data []byte) []byte { return append(data, make([]byte, -len(data)&31)...) }
