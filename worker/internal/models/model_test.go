package models

import (
	"maps"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/worker/internal/program"
)

type (
	object  = map[string]any
	tensors = map[string]fixture.Tensor
)

const (
	embeddingWeight = "model.embed_tokens.weight"
	headWeight      = "lm_head.weight"
)

func TestFixturesMatchTransformers(t *testing.T) {
	for _, m := range fixture.Models(t) {
		t.Run(m.Name, func(t *testing.T) {
			t.Parallel()
			s, p := open(t, m), m.Prompts[2]
			assert.Equal(t, plugin.DType(m.DType), s.DType)

			got, hidden := s.logprobs(p.Tokens)
			worst, _ := deviation(p.Logprobs, got)
			t.Logf("worst deviation %.1e", worst)
			assert.Less(t, worst, 1e-3)

			for i, want := range p.Greedy {
				last := indexTensor([]int32{int32(hidden.Rows - 1)})
				logits := values(s.model.Logits(s.model.Gather(hidden, last)))
				lead := logits[want] - slices.Max(slices.Concat(logits[:want], logits[want+1:]))
				require.InDelta(t, p.Margins[i], lead, 1e-3, "greedy token %d", i)
				hidden = s.forward(len(p.Tokens)+i, []int32{want})
			}
		})
	}
}

func TestKeptRowsEqualThoseOfAWholeRun(t *testing.T) {
	s, tokens := open(t, fixture.Load(t, "qwen2")), []int32{5, 9, 2, 7, 3}
	whole := s.forward(0, tokens)
	want := slices.Concat(rowOf(whole, 1), rowOf(whole, 4), rowOf(whole, 0))
	assert.Equal(t, want, values(s.forward(0, tokens, 1, 4, 0)))
}

func TestFaultsFailTheLoosestTolerance(t *testing.T) {
	for _, name := range []string{"llama", "mistral", "qwen2", "qwen3"} {
		for _, fault := range fixture.Mutations() {
			t.Run(name+"/"+fault.Name, func(t *testing.T) {
				t.Parallel()
				m := fixture.Load(t, name)
				if !fault.Apply(t, m) {
					require.NotEqual(t, "qwen2", name)
					return
				}
				worst, mean := open(t, m).deviation(m.Prompts[1])
				t.Logf("worst %.2f, mean %.3f", worst, mean)
				assert.Greater(t, worst, 0.25)
				assert.Greater(t, mean, 0.04)
			})
		}
	}
}

func TestTiedEmbeddingsLoadInEveryForm(t *testing.T) {
	// The sizes of the tensors of "qwen2", added by hand.
	const tiedParameters = 320*64 + 64 + 2*(640*64+640+64*384+3*96*64+2*64)
	for name, edit := range map[string]func(tensors){
		"no head":    func(tensors) {},
		"equal copy": func(w tensors) { w[headWeight] = w[embeddingWeight] },
		"head only": func(w tensors) {
			w[headWeight] = w[embeddingWeight]
			delete(w, embeddingWeight)
		},
	} {
		t.Run(name, func(t *testing.T) {
			m := fixture.Load(t, "qwen2")
			m.EditTensors(t, edit)
			s := requireMatch(t, m)
			assert.EqualValues(t, tiedParameters, s.Parameters)
			assert.Len(t, s.dev.linears, 1+4*len(s.Mixers), "the head is the embedding's handle")
		})
	}
}

func TestStoredHeadThatDiffersBeatsTying(t *testing.T) {
	m := fixture.Load(t, "llama")
	m.SetConfig(t, object{"tie_word_embeddings": true})
	requireMatch(t, m)
}

func TestRoPESpellingsAgree(t *testing.T) {
	m := fixture.Load(t, "llama-linear")
	want, err := inspect(m.Dir)
	require.NoError(t, err)
	for name, settings := range map[string]object{
		"type":            {"rope_theta": 250000, "rope_scaling": object{"type": "linear", "factor": 2}},
		"rope_type":       {"rope_theta": 250000, "rope_scaling": object{"rope_type": "linear", "factor": 2}},
		"rope_parameters": {"rope_parameters": object{"rope_theta": 250000, "rope_type": "linear", "factor": 2}},
	} {
		m.EditConfig(t, func(config object) {
			for _, key := range []string{"rope_theta", "rope_scaling", "rope_parameters"} {
				delete(config, key)
			}
			maps.Copy(config, settings)
		})
		got, err := inspect(m.Dir)
		require.NoError(t, err, name)
		assert.Equal(t, want.Summary, got.Summary, name)
		requireMatch(t, m)
	}
}

func TestStoredRoPEFrequenciesAreIgnored(t *testing.T) {
	m := fixture.Load(t, "llama")
	m.EditTensors(t, func(w tensors) { w["model.layers.0.self_attn.rotary_emb.inv_freq"] = w["model.norm.weight"] })
	requireMatch(t, m)
}

func TestAnFP8TensorIsRefusedOnlyIfItIsNeeded(t *testing.T) {
	m := fixture.Load(t, "llama")
	fp8 := fixture.Tensor{DType: "F8_E4M3", Shape: []uint64{64}, Data: make([]byte, 64)}
	m.EditTensors(t, func(w tensors) { w["model.layers.0.self_attn.rotary_emb.inv_freq"] = fp8 })
	requireMatch(t, m)

	m.EditTensors(t, func(w tensors) { w["model.norm.weight"] = fp8 })
	_, err := inspect(m.Dir)
	assert.ErrorContains(t, err, `model.safetensors: tensor "model.norm.weight" has type F8_E4M3`)
}

func TestMismatchedTensorsAreRefusedByName(t *testing.T) {
	const norm = "model.norm.weight"
	for _, c := range []struct {
		name    string
		config  object
		tensors func(tensors)
		want    string
	}{
		{"untied without a head", nil, func(w tensors) { delete(w, headWeight) }, `"lm_head.weight" is missing`},
		{"absent bias", object{"mlp_bias": true}, nil, `"model.layers.0.mlp.gate_proj.bias" is missing`},
		{"too few layers", object{"num_hidden_layers": 3}, nil, `"model.layers.2.input_layernorm.weight" is missing`},
		{"too many layers", object{"num_hidden_layers": 1}, nil, `"model.layers.1.input_layernorm.weight" has no place`},
		{"unused bias", nil, func(w tensors) { w["model.layers.1.self_attn.o_proj.bias"] = w[norm] }, `o_proj.bias" has no place`},
		{"vocabulary", object{"vocab_size": 500}, nil, "has shape [512 64], but config.json implies [500 64]"},
		{"head size", object{"head_dim": nil}, nil, `q_proj.weight" has shape [256 64], but config.json implies [64 64]`},
		{"integers", nil, func(w tensors) {
			w[norm] = fixture.Tensor{DType: "I16", Shape: w[norm].Shape, Data: w[norm].Data}
		}, `"model.norm.weight" has type I16`},
	} {
		t.Run(c.name, func(t *testing.T) {
			m := fixture.Load(t, "llama")
			m.SetConfig(t, c.config)
			if c.tensors != nil {
				m.EditTensors(t, c.tensors)
			}
			_, err := inspect(m.Dir)
			require.ErrorContains(t, err, m.Path("model.safetensors")+": ")
			assert.ErrorContains(t, err, c.want)
		})
	}
}

func TestConfigErrorNamesTheFile(t *testing.T) {
	m := fixture.Load(t, "llama")
	m.SetConfig(t, object{"hidden_act": "gelu"})
	_, err := inspect(m.Dir)
	assert.EqualError(t, err, m.Path("config.json")+`: hidden_act "gelu" is not supported, only silu`)
}

func TestLoadReportsEachFailedAllocation(t *testing.T) {
	s := open(t, fixture.Load(t, "qwen3-mixed"))
	for n := 1; n <= s.dev.made; n++ {
		dev := &naiveDevice{t: t, failAt: n}
		_, err := s.Load(dev, 0, s.backends(), testLimits)
		require.ErrorIs(t, err, errOutOfMemory)
		require.Equal(t, n, dev.made, "loading went on after a failure")
	}
}

func TestLoadRefusesWhatChangedSinceInspect(t *testing.T) {
	m := fixture.Load(t, "mistral-head12")
	s := open(t, m)
	_, err := s.Load(s.dev, 0, s.backends(), program.Limits{})
	require.ErrorContains(t, err, "cannot size a model for 0 tokens")
	require.NoError(t, os.Truncate(m.Path("model.safetensors"), 9000))
	_, err = s.Load(s.dev, 0, s.backends(), testLimits)
	require.ErrorContains(t, err, "truncated")
}

func TestStepWithoutCachesAllocatesNothing(t *testing.T) {
	spec, err := inspect(fixture.Load(t, "qwen3-mixed").Dir)
	require.NoError(t, err)
	dev := idleDevice{&naiveDevice{t: t}}
	m, err := spec.Load(dev, 0, idle(spec), testLimits)
	require.NoError(t, err)
	made, rows := dev.made, indexTensor([]int32{0, 1, 2})
	batch := idleBatch(spec, 3)
	assert.Zero(t, testing.AllocsPerRun(10, func() { m.Logits(m.Gather(m.Forward(batch), rows)) }))
	assert.Equal(t, made, dev.made)
}
