//go:build linux && cgo

package test

import (
	"bytes"
	"log/slog"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
)

// Only the mean is bounded, as a near tie picks another expert. The CPU rounds the inputs of
// 4-bit weights to int8, so its bound is that of --quantization int8.
func TestWeightOnlyCheckpointsRunUnderVLLMsNamesForThem(t *testing.T) {
	useStandIn(t)
	for name, flag := range map[string]string{"awq": "awq_marlin", "gptq": "moe_wna16", "compressed-tensors": "compressed-tensors"} {
		m := fixture.WeightOnly(t, name)
		for _, c := range []struct {
			cfg    host.Config
			within tolerance
		}{
			{host.Config{Device: "cpu", Quantization: flag}, bfloat16Tolerance},
			{host.Config{Device: "cpu", DType: "float32"}, float32Tolerance},
			{host.Config{Device: "ascend", Quantization: flag, TensorParallelSize: 2, ExpertParallel: true}, bfloat16Tolerance},
		} {
			c.cfg.Model, c.cfg.MaxNumSeqs, c.cfg.MaxModelLen = m.Dir, 4, 128
			engine := start(t, c.cfg)
			d := scorePrompts(t, engine, m.Prompts)
			t.Logf("%s on %s: worst %.2g, mean %.2g", name, c.cfg.Device, d.worst, d.mean())
			assert.LessOrEqual(t, d.mean(), c.within.mean)
			require.NoError(t, engine.Close())
		}
	}
}

func TestTheLogAndARefusalCountWeightsAsTheDeviceKeepsThem(t *testing.T) {
	m := fixture.WeightOnly(t, "awq")
	refusal := func(dtype string) (weights, log string) {
		var text bytes.Buffer
		cfg := host.Config{Model: m.Dir, Device: "cpu", DType: dtype, MemoryUtilization: 1e-8, Logger: slog.New(slog.NewTextHandler(&text, nil))}
		cfg.Plugins.Dirs = []string{pluginDir(t)}
		_, err := host.New(t.Context(), cfg)
		require.ErrorContains(t, err, "before any activations")
		return regexp.MustCompile(`weights [\d.]+ \w+`).FindString(err.Error()), text.String()
	}
	// The layers have 147,456 weights of 5 bits with their scales and offsets, and there are 65,856 others.
	weights, log := refusal("float32")
	assert.Equal(t, "weights 833.2 KiB", weights)
	assert.Contains(t, log, "quantized weights are widened as they load")
	weights, log = refusal("bfloat16")
	assert.Regexp(t, `weights (218\.6|186\.5) KiB`, weights, "the others take 16 or 12 bits")
	assert.Contains(t, log, `stay quantized`)
	assert.Contains(t, log, `90.0 KiB`)
}

func TestStoredIntegersGiveTheBitsOfASoloRun(t *testing.T) {
	for _, name := range []string{"awq", "compressed-tensors"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			matchSoloRun(t, fixture.WeightOnly(t, name), "")
		})
	}
}
