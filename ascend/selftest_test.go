//go:build linux && cgo

package ascend

import (
	"io"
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

func TestSelfTestNamesEachFailureAndGoesOn(t *testing.T) {
	useSim(t)
	t.Setenv("BELAY_SIM_NO_MATH", "1")
	t.Setenv("BELAY_SIM_FAULT", "malloc:1")
	t.Setenv("BELAY_SIM_NO_CAPTURE", "update")
	var report strings.Builder
	assert.ErrorContains(t, SelfTest(&report, ""), "of 38 checks failed")
	for _, line := range []string{
		`Embedding +float16 +- .*FAILED: allocating .*aclrtMalloc failed with code 207001`,
		`Matmul +bfloat16 +1.0e\+00 +7.8e-03 +FAILED\n`,
		`Graph replay.*FAILED: the driver cannot`,
	} {
		assert.Regexp(t, line, report.String())
	}
}

func TestSelfTestRefusesAnotherChip(t *testing.T) {
	useSim(t)
	t.Setenv("BELAY_SIM_SOC", "Ascend310P3")
	assert.ErrorContains(t, SelfTest(io.Discard, ""), "the chip Ascend310P3 is not supported")
}

func TestSelfTestFailsAResultOfNaN(t *testing.T) {
	line, passed := check{"NaN", 4, func(t *trial) { t.compare([]float32{1, 1}, []float32{float32(math.NaN()), 1}) }}.run(openSim(t, plugin.Float16))
	assert.False(t, passed, line)
}
