//go:build linux && cgo

package ascend

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker"
)

func TestConfigureReportsEachChangeOnce(t *testing.T) {
	const repeatabilityOff = `{"enable_batch_invariant":false,"rl_config":{"enabled":false,"enable_batch_invariant":true}}`
	for _, c := range []struct {
		name   string
		cfg    plugin.Config
		want   plugin.Change // Its Reason is a part of the real one.
		silent bool
	}{
		{name: "defaults", silent: true},
		{name: "block size 128", cfg: plugin.Config{BlockSize: 128}, silent: true},
		{name: "known option", cfg: plugin.Config{AdditionalConfig: `{"decode_attention": "paged"}`, EnforceEager: true}, silent: true},
		{
			name: "another block size", cfg: plugin.Config{BlockSize: 16},
			want: plugin.Change{Setting: "block-size", Old: "16", New: "128", Reason: "attention operators"},
		},
		{
			name: "unknown options", cfg: plugin.Config{AdditionalConfig: `{"z":1,"decode_attention":"paged","a":{}}`, EnforceEager: true},
			want: plugin.Change{
				Setting: "additional-config", Old: `{"z":1,"decode_attention":"paged","a":{}}`,
				New: `{"decode_attention":"paged"}`, Reason: `"a", "z"`,
			},
		},
		{
			name: "repeatability turned off", cfg: plugin.Config{AdditionalConfig: repeatabilityOff},
			want: plugin.Change{Setting: "additional-config", Old: repeatabilityOff, New: `{"decode_attention":"fused"}`, Reason: `"rl_config"`},
		},
		{name: "graph sizes", cfg: plugin.Config{CompilationConfig: `{"mode":3,"cudagraph_capture_sizes":[1,4]}`}, silent: true},
		{
			name: "unknown graph settings", cfg: plugin.Config{CompilationConfig: `{"backend":"x","level":0}`},
			want: plugin.Change{Setting: "compilation-config", Old: `{"backend":"x","level":0}`, New: `{"cudagraph_mode":"NONE"}`, Reason: `"backend"`},
		},
		{
			name: "piecewise graphs", cfg: plugin.Config{CompilationConfig: `{"cudagraph_mode":"PIECEWISE","cudagraph_capture_sizes":[]}`},
			want: plugin.Change{
				Setting: "compilation-config", Old: `{"cudagraph_mode":"PIECEWISE","cudagraph_capture_sizes":[]}`,
				New: `{"cudagraph_mode":"FULL_DECODE_ONLY","cudagraph_capture_sizes":[]}`, Reason: "whole decode steps",
			},
		},
		{
			name: "paged decode", cfg: plugin.Config{AdditionalConfig: `{"decode_attention":"paged"}`},
			want: plugin.Change{Setting: "enforce-eager", Old: "false", New: "true", Reason: "fused attention"},
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			p, model := newPlatform("", nil), worker.ModelShape{Heads: 9, KVHeads: 3, HeadSize: 64}
			changes, err := p.Configure(&c.cfg, model)
			require.NoError(t, err)
			assert.Equal(t, 128, c.cfg.BlockSize)
			if c.silent {
				assert.Empty(t, changes)
				return
			}
			require.Len(t, changes, 1)
			assert.Contains(t, changes[0].Reason, c.want.Reason)
			c.want.Reason = changes[0].Reason
			assert.Equal(t, c.want, changes[0])

			changes, err = p.Configure(&c.cfg, model)
			require.NoError(t, err)
			assert.Empty(t, changes)
		})
	}
}

func TestConfigureRefusesByName(t *testing.T) {
	fine := worker.ModelShape{Heads: 4, KVHeads: 2, HeadSize: 128}
	sinks := func(headSize int) worker.ModelShape {
		m := fine
		m.Attention = []attention.Spec{heads(4, 2, headSize), withSinks(heads(4, 2, headSize))}
		return m
	}
	for _, c := range []struct {
		cfg   plugin.Config
		model worker.ModelShape
		want  string
	}{
		{model: worker.ModelShape{Heads: 4, KVHeads: 2, HeadSize: 512}, want: "head size is 512"},
		{model: worker.ModelShape{Heads: 65, KVHeads: 1, HeadSize: 64}, want: "65 query heads per KV head"},
		{model: worker.ModelShape{Heads: 264, KVHeads: 8, HeadSize: 64}, want: "264 attention heads"},
		{plugin.Config{DType: plugin.BFloat16}, sinks(192), "sinks and a head size of 192"},
		{plugin.Config{DType: plugin.Float16}, sinks(64), "does not take in float16; use --dtype bfloat16"},
		{plugin.Config{DType: plugin.BFloat16, AdditionalConfig: `{"decode_attention":"paged"}`}, sinks(64), "paged attention lacks"},
		{plugin.Config{AdditionalConfig: `{"decode_attention":"paged"}`}, worker.ModelShape{Latent: []attention.LatentSpec{{}}}, "latent attention, which"},
		{plugin.Config{Quantization: schemeInt8}, worker.ModelShape{Experts: []device.ExpertsShape{{Biased: true}}}, "experts have biases"},
		{plugin.Config{MaxNumSeqs: 4097}, fine, "--max-num-seqs is 4097"},
		{plugin.Config{MaxNumBatchedTokens: 1<<20 + 1}, fine, "--max-num-batched-tokens is 1048577"},
		{plugin.Config{AdditionalConfig: `{"decode_attention":"flash"}`}, fine, `decode_attention is "flash"; use "fused" or "paged"`},
		{plugin.Config{AdditionalConfig: `{"decode_attention":["paged"]}`}, fine, `decode_attention is ["paged"]`},
		{plugin.Config{AdditionalConfig: `{"decode_attention":null}`}, fine, "decode_attention is null"},
		{plugin.Config{CompilationConfig: `{"cudagraph_capture_sizes":[4,0]}`}, fine, "is [4,0]; use a list of positive whole numbers"},
		{plugin.Config{CompilationConfig: `{"cudagraph_capture_sizes":4}`}, fine, "cudagraph_capture_sizes is 4"},
		{plugin.Config{CompilationConfig: `{"max_cudagraph_capture_size":1.5}`}, fine, "max_cudagraph_capture_size is 1.5"},
		{plugin.Config{CompilationConfig: `{"cudagraph_mode":"ALL"}`}, fine, `cudagraph_mode is "ALL"`},
		{plugin.Config{CompilationConfig: `{"mode":4}`}, fine, "mode is 4; use a number from 0 to 3"},
		{plugin.Config{CompilationConfig: `3`}, fine, "--compilation-config is not a JSON object"},
		{plugin.Config{AdditionalConfig: `{"rl_config":{"enabled":true,"enable_batch_invariant":true}}`}, fine, "rl_config.enable_batch_invariant asks for repeatable"},
		{plugin.Config{AdditionalConfig: `{"rl_config":{"enable_training_consistency":1}}`}, fine, "rl_config.enable_training_consistency asks"},
		{plugin.Config{AdditionalConfig: `{"enable_batch_invariant":{}}`}, fine, ": enable_batch_invariant asks"},
		{plugin.Config{AdditionalConfig: `[]`}, fine, "not a JSON object"},
		{plugin.Config{AdditionalConfig: `{`}, fine, "not a JSON object"},
	} {
		t.Run(c.want, func(t *testing.T) {
			_, err := newPlatform("", nil).Configure(&c.cfg, c.model)
			require.ErrorIs(t, err, plugin.ErrRefused)
			assert.ErrorContains(t, err, c.want)
		})
	}
}

func TestHeadsArePaddedToTheNextSizeThatAttentionTakes(t *testing.T) {
	for size, want := range map[int]int{2: 64, 32: 64, 64: 64, 72: 128, 80: 128, 96: 128, 128: 128, 160: 192, 192: 192, 200: 256, 256: 256, 260: 260} {
		assert.Equal(t, want, newPlatform("", nil).PaddedHeadSize(size), "size %d", size)
	}
}

func TestConfigureRefusesExpertsThatCANNCannotRun(t *testing.T) {
	shape := func(scoring device.Scoring, experts, topK, groups, topGroups int) device.ExpertsShape {
		return device.ExpertsShape{
			Routing: device.Routing{Experts: experts, TopK: topK, Scoring: scoring, Groups: groups, TopGroups: topGroups, Scale: 1},
			Count:   min(experts, 1024), HiddenSize: 65535, Size: 65535,
		}
	}
	fine := shape(device.Softmax, 10240, 512, 1, 1)
	with := func(edit func(*device.ExpertsShape)) device.ExpertsShape {
		s := fine
		edit(&s)
		return s
	}
	for _, c := range []struct {
		shape device.ExpertsShape
		want  string // It is empty for a shape at a limit.
	}{
		{shape: shape(device.Softmax, 2, 1, 1, 1)},
		{shape: shape(device.Sigmoid, 2048, 8, 64, 4)},
		{shape: shape(device.Sigmoid, 12, 2, 4, 2)},
		{shape: shape(device.Sigmoid, 8, 2, 4, 4)},
		{shape(device.Softmax, 10241, 2, 1, 1), "10241 experts in a layer"},
		{shape(device.Softmax, 1024, 513, 1, 1), "chooses 513 experts"},
		{shape(device.Sigmoid, 8, 2, 4, 2), "groups of 2 experts"},
		{shape: shape(device.Softmax, 160, 6, 8, 3)},
		{shape(device.Softmax, 8, 2, 4, 2), "groups of 2 experts"},
		{with(func(s *device.ExpertsShape) { s.Routing.Groups, s.Routing.Normalize = 2, true }), "groups and norm_topk_prob"},
		{shape(device.Sigmoid, 2049, 2, 1, 1), "has 2049 experts"},
		{shape(device.Sigmoid, 260, 2, 65, 2), "260 experts, or 2080 with each group padded"},
		{with(func(s *device.ExpertsShape) { s.Count++ }), "1025 experts of a layer"},
		{with(func(s *device.ExpertsShape) { s.HiddenSize++ }), "hidden size is 65536"},
		{with(func(s *device.ExpertsShape) { s.Size++ }), "intermediate size on a device is 65536"},
	} {
		model := worker.ModelShape{Heads: 4, KVHeads: 2, HeadSize: 128, Experts: []device.ExpertsShape{fine, c.shape}}
		_, err := newPlatform("", nil).Configure(&plugin.Config{}, model)
		if c.want == "" {
			assert.NoError(t, err)
		} else if assert.ErrorContains(t, err, c.want) {
			assert.ErrorIs(t, err, plugin.ErrRefused)
		}
	}
}

func TestAModelWithoutOrdinaryAttentionIsAccepted(t *testing.T) {
	cfg := plugin.Config{DType: plugin.BFloat16}
	_, err := new(platform).Configure(&cfg, worker.ModelShape{Layers: 2, HiddenSize: 64, VocabSize: 256})
	require.NoError(t, err)
	assert.Equal(t, blockSize, cfg.BlockSize)
}
