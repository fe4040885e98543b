package main

import (
	"encoding/json"
	"errors"
	"math"
	"os"
	"strings"
	"testing"

	"github.com/belay-engine/belay/plugin"
)

// olmo2Dir holds a tiny random checkpoint, and transformers' logprobs for some tokens.
const olmo2Dir = "testdata/olmo2"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// start makes the calls that a host makes before its first step, for one request in one block.
func start(t *testing.T, length int) plugin.Worker {
	p := newPlatform()
	setup, err := p.Configure(plugin.Config{
		ModelDir: olmo2Dir, BlockSize: length, MaxModelLen: length, MaxNumSeqs: 1, MaxNumBatchedTokens: length, ChunkedPrefill: true,
	})
	must(t, err)
	w, err := p.NewWorker(setup.Config)
	must(t, err)
	t.Cleanup(func() { must(t, w.Close()) })
	_, err = w.LoadModel()
	must(t, err)
	_, err = w.AvailableMemory()
	must(t, err)
	_, err = w.InitCache(plugin.CacheConfig{NumBlocks: 1, BlockSizes: []int{length}, MaxModelLen: length, MaxNumSeqs: 1, MaxNumBatchedTokens: length})
	must(t, errors.Join(err, w.WarmUp()))
	return w
}

func TestOLMo2AgreesWithTransformers(t *testing.T) {
	var want struct {
		Tokens   []int32
		Logprobs []float64
	}
	data, err := os.ReadFile(olmo2Dir + "/expected.json")
	must(t, errors.Join(err, json.Unmarshal(data, &want)))
	w := start(t, len(want.Tokens)+1)

	var got []plugin.Logprobs
	run := func(step plugin.Step) {
		must(t, w.Execute(&step))
		out, err := w.Sample(nil)
		must(t, err)
		got = append(got, out.Requests[0].PromptLogprobs...)
	}
	// Half of the tokens run as a prefill, and the rest one by one.
	half := len(want.Tokens) / 2
	run(plugin.Step{New: []plugin.NewRequest{{
		Work: plugin.Work{NumScheduled: half}, Prompt: want.Tokens, Sampling: plugin.Sampling{PromptLogprobs: true}, Blocks: [][]int32{{0}},
	}}})
	for computed := half; computed < len(want.Tokens); computed++ {
		run(plugin.Step{Cached: []plugin.CachedRequest{{Work: plugin.Work{NumComputed: computed, NumScheduled: 1}}}})
	}

	if len(got) != len(want.Logprobs) {
		t.Fatalf("there are %d logprobs, not %d", len(got), len(want.Logprobs))
	}
	for i, logprob := range want.Logprobs {
		if !(math.Abs(float64(got[i].Logprob)-logprob) < 1e-4) {
			t.Errorf("position %d has the logprob %v, but %v in transformers", i+1, got[i].Logprob, logprob)
		}
	}
}

func TestOLMo2RefusesABadConfig(t *testing.T) {
	for overrides, want := range map[string]string{
		`{"hidden_act": "gelu"}`:      `hidden_act "gelu" is not supported`,
		`{"hidden_size": "wide"}`:     "hidden_size must be a whole number",
		`{"num_attention_heads": 0}`:  "needs Heads",
		`{"num_hidden_layers": 1e12}`: "needs from 1 to 4096 layers",
		`{"head_dim": 1e12}`:          "the head size is 1000000000000",
		`{"intermediate_size": 7}`:    "mlp.gate_proj",
	} {
		_, err := newPlatform().Configure(plugin.Config{ModelDir: olmo2Dir, HFOverrides: overrides})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("with %s the error is %v, and should say %q", overrides, err, want)
		}
	}
}
