//go:build linux && cgo

package ascend

import (
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/ascend/sim/simtest"
	"github.com/belay-engine/belay/plugin"
)

func TestSelfTestReportsTheSystemAndEachOperator(t *testing.T) {
	useSim(t)
	t.Setenv("BELAY_SIM_BATCH_ROUNDING", "1")
	var report strings.Builder
	require.NoError(t, SelfTest(&report, "1.2.3"), "%s", &report)
	assert.Regexp(t, `^Plugin  1.2.3, linux/.*\nChip    Ascend910B4 \(simulated\), 4096 MiB.*\nDriver  25.2.0\nCANN    8.5.0, in /`, report.String())
	for _, operator := range strings.Fields("Embedding IndexSelect Matmul Addmm RmsNorm AddRmsNorm SwiGlu RopeWithSinCosCache " +
		"ScatterNdUpdate FusedInferAttentionScoreV3 IncreFlashAttentionV4 Mul ArgMax Topk LogSumExp") {
		assert.Contains(t, report.String(), operator)
		assert.Positive(t, simtest.Counter("aclnn"+operator), operator)
	}
	assert.EqualValues(t, 6, simtest.Counter("replays"))
	assert.Zero(t, simtest.Counter("leaks"))
}

func TestSelfTestNamesWhatFailedAndGoesOn(t *testing.T) {
	for _, c := range []struct{ setting, value, line, err string }{
		{"NO_MATH", "1", `Matmul +bfloat16 +1.0e\+00 +7.8e-03 +FAILED\n`, "of 38 checks failed"},
		{"FAULT", "launch:3", `Matmul +float16 +- .*FAILED: aclnnMatmul failed with code 361001.*\nAddmm .* ok\n`, "2 of 38"},
		{"FAULT", "malloc:1", `Embedding +float16 +- .*FAILED: allocating .*\nIndexSelect .* ok\n`, "2 of 38"},
		{"NO_CAPTURE", "update", `Graph replay.*FAILED: the driver cannot`, "2 of 38"},
		{"SOC", "Ascend310P3", `^Plugin`, "the chip Ascend310P3 is not supported"},
	} {
		t.Run(c.setting+"="+c.value, func(t *testing.T) {
			useSim(t)
			t.Setenv("BELAY_SIM_"+c.setting, c.value)
			var report strings.Builder
			assert.ErrorContains(t, SelfTest(&report, ""), c.err)
			assert.Regexp(t, c.line, report.String())
		})
	}
}

func TestSelfTestFailsAResultOfNaN(t *testing.T) {
	line, passed := check{"NaN", 4, func(t *trial) { t.compare([]float32{1, 1}, []float32{float32(math.NaN()), 1}) }}.run(openSim(t, plugin.Float16))
	assert.False(t, passed, line)
}
