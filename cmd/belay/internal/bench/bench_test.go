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
	cfg := plugin.Config{MaxModelLen: 32, MaxNumSeqs: 4, BlockSize: 16, NumBlocks: 6}
	assert.NoError(t, Workload{Streams: 3, InputLen: 21, OutputLen: 10}.Check(cfg))
	for want, w := range map[string]Workload{
		"a context of 33 tokens": {Streams: 1, InputLen: 22, OutputLen: 10},
		"--max-num-seqs is 4":    {Streams: 5, InputLen: 1, OutputLen: 1},
		"need 8 KV blocks":       {Streams: 4, InputLen: 15, OutputLen: 1},
	} {
		assert.ErrorContains(t, w.Check(cfg), want)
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

func TestCostCountsTheOutputHeadOnce(t *testing.T) {
	matrix := func(rows, cols uint64) safetensors.Tensor {
		return safetensors.Tensor{DType: safetensors.BF16, Shape: []uint64{rows, cols}, Data: make([]byte, 2*rows*cols)}
	}
	type tensors = map[string]safetensors.Tensor
	for name, c := range map[string]struct {
		more         tensors
		quantization string
		bits         int
		want         Cost
	}{
		"tied":       {nil, "", 0, Cost{StepBytes: 104, TokenFLOPs: 24}},
		"untied":     {tensors{"lm_head.weight": matrix(10, 4)}, "", 0, Cost{StepBytes: 104, TokenFLOPs: 24}},
		"an MLP":     {tensors{"model.layers.0.mlp.w": matrix(5, 4)}, "", 0, Cost{StepBytes: 144, TokenFLOPs: 24}},
		"int16":      {nil, "int16", 16, Cost{StepBytes: 104, TokenFLOPs: 24}},
		"int8":       {nil, "int8", 8, Cost{StepBytes: 52, TokenFLOPs: 24}},
		"int4":       {nil, "int4", 4, Cost{StepBytes: 26, TokenFLOPs: 24}},
		"undeclared": {nil, "int4", 0, Cost{TokenFLOPs: 24}},
	} {
		dir, all := t.TempDir(), tensors{"model.embed_tokens.weight": matrix(10, 4), "model.layers.0.w": matrix(4, 3)}
		maps.Copy(all, c.more)
		require.NoError(t, os.WriteFile(filepath.Join(dir, "model.safetensors"), safetensors.Encode(all), 0o600))
		cost, err := CostOf(plugin.Config{ModelDir: dir, DType: plugin.BFloat16, Quantization: c.quantization}, plugin.Model{WeightBits: c.bits})
		require.NoError(t, err, name)
		assert.Equal(t, c.want, cost, name)
	}
}

func TestAReportSaysThatADeviceIsSimulated(t *testing.T) {
	assert.Contains(t, Report{Simulated: true}.String(), "not the hardware's")
	assert.NotContains(t, Report{}.String(), "simulated")
}
