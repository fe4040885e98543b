//go:build linux && cgo

package ascend

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/internal/testing/simtest"
	"github.com/belay-engine/belay/plugin"
)

// qwen235BConfig has the settings of Qwen/Qwen3-235B-A22B.
const qwen235BConfig = `{
	"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "torch_dtype": "bfloat16",
	"num_hidden_layers": 94, "hidden_size": 4096, "intermediate_size": 12288, "hidden_act": "silu", "rms_norm_eps": 1e-06,
	"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "attention_bias": false, "attention_dropout": 0.0,
	"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536, "norm_topk_prob": true,
	"decoder_sparse_step": 1, "mlp_only_layers": [], "output_router_logits": false, "router_aux_loss_coef": 0.001,
	"max_position_embeddings": 40960, "rope_theta": 1000000.0, "rope_scaling": null,
	"use_sliding_window": false, "sliding_window": null, "max_window_layers": 94,
	"vocab_size": 151936, "bos_token_id": 151643, "eos_token_id": 151645, "tie_word_embeddings": false,
	"initializer_range": 0.02, "transformers_version": "4.51.0", "use_cache": true
}`

type namedShape struct {
	name  string
	shape []int64
}

func qwen235BTensors() (all []namedShape) {
	add := func(layer string, shape ...int64) { all = append(all, namedShape{layer + ".weight", shape}) }
	add("model.embed_tokens", 151936, 4096)
	for i := range 94 {
		layer := fmt.Sprintf("model.layers.%d.", i)
		add(layer+"input_layernorm", 4096)
		add(layer+"self_attn.q_proj", 64*128, 4096)
		add(layer+"self_attn.k_proj", 4*128, 4096)
		add(layer+"self_attn.v_proj", 4*128, 4096)
		add(layer+"self_attn.o_proj", 4096, 64*128)
		add(layer+"self_attn.q_norm", 128)
		add(layer+"self_attn.k_norm", 128)
		add(layer+"post_attention_layernorm", 4096)
		add(layer+"mlp.gate", 128, 4096)
		for e := range 128 {
			expert := fmt.Sprintf("%smlp.experts.%d.", layer, e)
			add(expert+"gate_proj", 1536, 4096)
			add(expert+"up_proj", 1536, 4096)
			add(expert+"down_proj", 4096, 1536)
		}
	}
	add("model.norm", 4096)
	add("lm_head", 151936, 4096)
	return all
}

// sparseQwen235B returns a folder with that model's config and tensors, and a fixture's
// tokenizer. The weights are holes in the files, which take no room on the disk.
func sparseQwen235B(t testing.TB) string {
	const shards = 118
	m, tensors := fixture.Load(t, "qwen3-moe"), qwen235BTensors()
	require.Len(t, tensors, 36945)
	require.NoError(t, os.Remove(m.Path("model.safetensors")))
	m.WriteFile(t, "config.json", []byte(qwen235BConfig))
	encode := func(v any) []byte {
		data, err := json.Marshal(v)
		require.NoError(t, err)
		return data
	}
	weightMap := map[string]string{}
	for i := range shards {
		file, header, end := fmt.Sprintf("model-%05d-of-%05d.safetensors", i+1, shards), map[string]any{}, int64(0)
		for _, tensor := range tensors[i*len(tensors)/shards : (i+1)*len(tensors)/shards] {
			size := int64(2)
			for _, n := range tensor.shape {
				size *= n
			}
			header[tensor.name] = map[string]any{"dtype": "BF16", "shape": tensor.shape, "data_offsets": []int64{end, end + size}}
			weightMap[tensor.name], end = file, end+size
		}
		text := encode(header)
		m.WriteFile(t, file, slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text))
		require.NoError(t, os.Truncate(m.Path(file), int64(8+len(text))+end))
	}
	m.WriteFile(t, "model.safetensors.index.json", encode(map[string]any{"weight_map": weightMap}))
	return m.Dir
}

// planLoad takes a start as far as the first weight, and returns why it ends there. Once the
// worker has its budget, a neighbour fills each card, so an accepted model fails to allocate.
func planLoad(t testing.TB, cfg plugin.Config) error {
	cfg.ChunkedPrefill = true
	cards := newPlatform("test", []string{simtest.Build(t)})
	p := register(cards)
	setup, err := p.Configure(cfg)
	require.NoError(t, err)
	w, err := p.NewWorker(setup.Config)
	require.NoError(t, err)
	defer closeCleanly(t, w.Close)

	var filled, neighbours sync.WaitGroup
	leave := make(chan struct{})
	defer neighbours.Wait()
	defer close(leave)
	for rank := range cfg.TensorParallelSize {
		filled.Add(1)
		neighbours.Go(func() {
			d, err := cards.OpenRank(setup.Config, rank)
			if err == nil {
				defer func() { assert.NoError(t, d.Close()) }()
				_, err = d.arena.alloc(int(d.freeAtOpen) - 64<<20)
			}
			assert.NoError(t, err)
			filled.Done()
			<-leave
		})
	}
	filled.Wait()
	require.False(t, t.Failed(), "without its neighbours, the worker would load 438 GiB")

	_, err = w.LoadModel()
	return err
}

// Of N devices, each holds these parameters of a layer, whether experts are whole or sliced:
//
//	experts  128 × 3 × 1536 × 4096 / N
//	q and o  2 × 64 × 128 × 4096 / N
//	k and v  2 × 128 × 4096, as one KV head is the least that a device can have
//	router   128 × 4096
//	norms    2 × 4096 + 2 × 128
//
// With 94 layers, 2 × 151936 × 4096 / N for the vocabulary, 4096 for the last norm and
// 2 bytes each, that is 117,621,939,200 bytes (109.54 GiB) for N = 4, and 58,959,617,024
// (54.91 GiB) for N = 8.
func TestQwen235BIsPlannedWithoutReadingItsWeights(t *testing.T) {
	dir := sparseQwen235B(t)
	const (
		onFour    = "budget 57.60 GiB (0.9 of 64.00 GiB), weights 109.54 GiB, so a shortfall of 51.94 GiB"
		onSmaller = "budget 28.80 GiB (0.9 of 32.00 GiB), weights 54.91 GiB, so a shortfall of 26.11 GiB"
	)
	for _, c := range lastIfShort([]struct {
		ranks, gib int
		whole      bool
		refusal    string
	}{
		{8, 64, false, ""}, {8, 64, true, ""}, {4, 64, false, onFour}, {4, 64, true, onFour},
		{8, 32, false, onSmaller}, {8, 32, true, onSmaller},
	}...) {
		t.Run(fmt.Sprintf("%d of %d GiB/expert parallelism %v", c.ranks, c.gib, c.whole), func(t *testing.T) {
			t.Setenv("BELAY_SIM_MEMORY", fmt.Sprint(c.gib<<30))
			err := planLoad(t, plugin.Config{ModelDir: dir, TensorParallelSize: c.ranks, ExpertParallel: c.whole})
			if c.refusal == "" {
				assert.ErrorContains(t, err, "loading model.embed_tokens: allocating")
				return
			}
			assert.ErrorIs(t, err, plugin.ErrRefused)
			assert.ErrorContains(t, err, c.refusal+" before any activations or KV cache; use a larger --tensor-parallel-size")
			assert.Less(t, simtest.Counter("h2d_bytes"), int64(1024), "only the first collectives' input is uploaded")
		})
	}
}

func BenchmarkPlanQwen235B(b *testing.B) {
	b.Setenv("BELAY_SIM_MEMORY", fmt.Sprint(64<<30))
	cfg := plugin.Config{ModelDir: sparseQwen235B(b), TensorParallelSize: 8, ExpertParallel: true}
	for b.Loop() {
		require.ErrorContains(b, planLoad(b, cfg), "loading model.embed_tokens")
	}
}
