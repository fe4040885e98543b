package bench

import (
	"maps"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/safetensors"
	"github.com/belay-engine/belay/plugin"
)

func TestDecodeBeginsWhenEveryStreamHasAToken(t *testing.T) {
	at := func(second int64) time.Time { return time.Unix(second, 0) }
	piece := func(index, tokens int, first, last int64) host.Output {
		return host.Output{
			Index: index, PromptTokens: make([]int32, 100), Tokens: make([]int32, tokens),
			Timing: host.Timing{Arrived: at(0), FirstToken: at(first), LastToken: at(last)},
		}
	}
	pieces := []host.Output{
		piece(0, 1, 2, 2),
		piece(1, 1, 4, 4), piece(0, 1, 2, 4),
		piece(0, 1, 2, 5), piece(1, 1, 4, 5),
		piece(1, 3, 4, 6),
	}
	rates, err := ratesOf(pieces)
	require.NoError(t, err)
	assert.Equal(t, Rates{Prefill: 200.0 / 4, Decode: 5.0 / 2}, rates)

	_, err = ratesOf(pieces[:3])
	assert.ErrorContains(t, err, "no decode rate")
}

func TestAWorkloadMustFitTheEngineAtOnce(t *testing.T) {
	info := host.Info{
		Config: plugin.Config{MaxModelLen: 32, MaxNumSeqs: 4, MaxNumBatchedTokens: 32},
		Groups: []plugin.CacheGroup{{Kind: plugin.FullAttention, BlockSize: 16}, {Kind: plugin.RecurrentState, BlockSize: 16}}, GroupBlocks: []int{6, 4},
	}
	assert.NoError(t, Workload{Streams: 3, InputLen: 21, OutputLen: 10}.Check(info))
	for want, w := range map[string]Workload{
		"a context of 33 tokens": {Streams: 1, InputLen: 22, OutputLen: 10},
		"--max-num-seqs is 4":    {Streams: 5, InputLen: 1, OutputLen: 1},
		"the state pool has 4":   {Streams: 4, InputLen: 1, OutputLen: 1},
		"need 8 KV blocks":       {Streams: 4, InputLen: 15, OutputLen: 1},
	} {
		assert.ErrorContains(t, w.Check(info), want)
	}
}

func TestSharesCompareEachRoundWithItsOwnLimits(t *testing.T) {
	result := newResult(Workload{Streams: 2},
		[]Rates{{Prefill: 100, Decode: 20}, {Prefill: 300, Decode: 80}},
		[]Limits{{FLOPS: 1000, BytesPerSecond: 200}, {FLOPS: 3000, BytesPerSecond: 500}},
		Cost{StepBytes: 10, TokenFLOPs: 4})
	assert.Equal(t, Summary{Median: 200, Min: 100, Max: 300}, result.Prefill)
	assert.Equal(t, Summary{Median: 40, Min: 40, Max: 40}, result.OfPeak)
	assert.Equal(t, Summary{Median: 65, Min: 50, Max: 80}, result.OfBandwidth)
}

func TestBandwidthOfExpertsIsKnownOnlyForOneStream(t *testing.T) {
	cost := Cost{StepBytes: 10, TokenFLOPs: 4, Experts: true}
	run := func(streams int) Result {
		return newResult(Workload{Streams: streams}, []Rates{{Prefill: 100, Decode: 10}}, []Limits{{FLOPS: 1000, BytesPerSecond: 200}}, cost)
	}
	text := Report{Bandwidth: Summary{Median: 1}, Cost: cost, Results: []Result{run(1), run(2)}}.String()
	assert.Regexp(t, `\n1 .* 40\.0 \S+ +50\.0 \S+\n2 .* 40\.0 \S+ +unknown\n`, text)
}

// shapes lists a checkpoint's tensors.
type shapes = map[string][]uint64

// writeCheckpoint returns a folder with that config.json, an embedding of 40
// weights and the given tensors.
func writeCheckpoint(t *testing.T, config string, more shapes) string {
	dir, all, tensors := t.TempDir(), shapes{"model.embed_tokens.weight": {10, 4}}, map[string]safetensors.Tensor{}
	maps.Copy(all, more)
	for name, shape := range all {
		tensors[name] = safetensors.Tensor{DType: safetensors.BF16, Shape: shape, Data: make([]byte, 2*elements(shape))}
	}
	require.NoError(t, os.WriteFile(filepath.Join(dir, "model.safetensors"), safetensors.Encode(tensors), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(config), 0o600))
	return dir
}

// In each case a token meets 20 weights of the experts in the first of two layers.
func TestCostCountsOnlyTheChosenExperts(t *testing.T) {
	const first, last = "model.layers.0.", "model.layers.1."
	for name, c := range map[string]struct {
		config, overrides string
		tensors           shapes
		stepBytes, flops  int64
	}{
		"one by one": {
			`"num_experts": 2, "num_experts_per_tok": 1`, "",
			shapes{first + "mlp.experts.0.up_proj.weight": {5, 4}, first + "mlp.experts.1.up_proj.weight": {5, 4}}, 120, 40,
		},
		"stacked": {
			`"num_local_experts": 8, "num_experts_per_tok": 2`, "",
			shapes{first + "block_sparse_moe.input_linear.weight": {8, 5, 2}}, 120, 40,
		},
		"in MXFP4": {
			`"num_local_experts": 8, "num_experts_per_tok": 2`, "",
			shapes{first + "mlp.experts.down_proj_blocks": {8, 5, 1, 1}, first + "mlp.experts.down_proj_scales": {8, 5, 1}}, 120, 40,
		},
		"in FP8": {
			`"num_experts": 1, "num_experts_per_tok": 1`, "",
			shapes{first + "mlp.experts.0.up_proj.weight": {5, 4}, first + "mlp.experts.0.up_proj.weight_scale_inv": {2, 2}}, 120, 40,
		},
		"beside a vision tower, with a convolution of 8 weights": {
			`"text_config": {"num_experts": 8, "num_experts_per_tok": 2}`, "",
			shapes{
				"model.language_model.layers.0.mlp.experts.w": {8, 5, 2}, "language_model.model.layers.0.linear_attn.conv1d.weight": {2, 1, 4},
				"model.visual.layers.0.w": {9, 9}, "mtp.layers.0.w": {9, 9},
			}, 136, 56,
		},
		"overridden": {
			`"num_experts": 8, "num_experts_per_tok": 4`, `{"num_experts_per_tok": 2}`,
			shapes{first + "mlp.experts.down_proj": {8, 5, 2}}, 120, 40,
		},
		"the router and a shared expert count in full": {
			`"n_routed_experts": 8, "num_experts_per_tok": 2`, "",
			shapes{first + "mlp.experts.down_proj": {8, 5, 2}, first + "mlp.gate.weight": {8, 4}, first + "mlp.shared_experts.w": {2, 4}}, 200, 120,
		},
		"a prompt skips the last experts, and nothing runs a layer after them": {
			`"num_local_experts": 8, "num_experts_per_tok": 2`, "",
			shapes{first + "mlp.experts.w": {8, 5, 2}, last + "block_sparse_moe.experts.w": {8, 5, 2}, "model.layers.2.w": {9, 9}}, 160, 40,
		},
	} {
		dir := writeCheckpoint(t, `{"num_hidden_layers": 2, `+c.config+`}`, c.tensors)
		cost, err := CostOf(plugin.Config{ModelDir: dir, DType: plugin.BFloat16, HFOverrides: c.overrides}, plugin.Model{})
		require.NoError(t, err, name)
		assert.Equal(t, Cost{StepBytes: c.stepBytes, TokenFLOPs: c.flops, Experts: true}, cost, name)
	}
}

func TestCostCountsTheOutputHeadOnce(t *testing.T) {
	for name, c := range map[string]struct {
		more         shapes
		quantization string
		bits         int
		want         Cost
	}{
		"tied":       {nil, "", 0, Cost{StepBytes: 104, TokenFLOPs: 24}},
		"untied":     {shapes{"lm_head.weight": {10, 4}}, "", 0, Cost{StepBytes: 104, TokenFLOPs: 24}},
		"an MLP":     {shapes{"model.layers.0.mlp.w": {5, 4}}, "", 0, Cost{StepBytes: 144, TokenFLOPs: 24}},
		"int16":      {nil, "int16", 16, Cost{StepBytes: 104, TokenFLOPs: 24}},
		"int8":       {nil, "int8", 8, Cost{StepBytes: 52, TokenFLOPs: 24}},
		"int4":       {nil, "int4", 4, Cost{StepBytes: 26, TokenFLOPs: 24}},
		"undeclared": {nil, "int4", 0, Cost{TokenFLOPs: 24}},
	} {
		all := shapes{"model.layers.0.w": {4, 3}}
		maps.Copy(all, c.more)
		dir := writeCheckpoint(t, `{"num_hidden_layers": 1}`, all)
		cost, err := CostOf(plugin.Config{ModelDir: dir, DType: plugin.BFloat16, Quantization: c.quantization}, plugin.Model{WeightBits: c.bits})
		require.NoError(t, err, name)
		assert.Equal(t, c.want, cost, name)
	}
}

func TestAReportSaysThatADeviceIsSimulated(t *testing.T) {
	assert.Contains(t, Report{Simulated: true}.String(), "not the hardware's")
	assert.NotContains(t, Report{}.String(), "simulated")
}
