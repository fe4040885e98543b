package devicetest_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/plain"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/devicetest"
	"github.com/belay-engine/belay/plugin/device/portable"
)

func target(dev device.Device, dtype plugin.DType) devicetest.Target {
	return devicetest.Target{Device: dev, DType: dtype, Indices: func(ids []int32) (device.Tensor, error) { return plain.Indices(ids), nil }}
}

func names(target devicetest.Target) (all []string) {
	for r := range devicetest.Check(target) {
		all = append(all, r.Name)
	}
	return all
}

func TestPortableMatchesTheDefinitions(t *testing.T) {
	t.Parallel()
	devicetest.Run(t, target(plain.Device{}, plugin.Float32))
}

func TestOnlyWhatADeviceHasIsChecked(t *testing.T) {
	t.Parallel()
	required := names(target(struct{ device.Device }{plain.Device{}}, plugin.Float32))
	assert.Contains(t, required, "SwiGLU")
	assert.NotRegexp(t, "Write|Combine|GeGLU|GELU|LowRank|Experts|W8A8|Select", required)

	writer := names(target(struct{ portable.Device }{plain.Device{}}, plugin.Float32))
	assert.Subset(t, writer, append(required, "Write", "Combine, in portable", "GeGLU, in portable",
		"GELU, in portable", "AddLowRank, in portable", "Experts, softmax, in portable"))
	assert.NotRegexp(t, "W8A8|bits", writer)

	choosy := names(target(newFaulty("none"), plugin.Float32))
	assert.Contains(t, choosy, "Linear, 2 bits in 16s with offsets")
	assert.NotRegexp(t, "3 bits", choosy)
}

// choosy refuses all experts.
type choosy struct{ *faulty }

func (choosy) NewExperts(device.ExpertsSpec) (device.Experts, error) { return nil, plugin.Refuse("no") }

func TestOnlyRareExpertsMayBeRefused(t *testing.T) {
	t.Parallel()
	var r recorder
	devicetest.Run(&r, target(choosy{newFaulty("none")}, plugin.Float32))
	assert.Contains(t, r, "Experts, softmax: no")
	assert.NotRegexp(t, "biased|clipped|softmax in groups", r)
}

// Each fault must show at the loosest bounds, in the check that is named for it.
func TestEachFaultIsCaught(t *testing.T) {
	devicetest.Run(t, target(newFaulty("none"), plugin.BFloat16))
	for fault, check := range map[string]string{
		"offset ignored":                "Gather",
		"bias dropped":                  "Linear, split parts with a bias",
		"epsilon dropped":               "RMSNorm",
		"queries taken for keys":        "RoPE, head size 64",
		"NaN":                           "SwiGLU",
		"write runs past its rows":      "Write",
		"factors swapped":               "Combine",
		"first gate for all rows":       "SigmoidGate, one gate a row",
		"slice from column 0":           "SliceColumns",
		"SiLU for GELU":                 "GeGLU",
		"sigmoid for SiLU":              "SiLUGate",
		"mean kept":                     "LayerNorm",
		"write rounded to 64 bytes":     "Write, rows of a table",
		"always the tanh form":          "GELU",
		"never the tanh form":           "GELU, approximate",
		"causal mask":                   "AttendBidirectional, one sequence",
		"plain average":                 "AttendBidirectional, one sequence",
		"scale of the padded head":      "AttendBidirectional, one sequence",
		"sequences leak":                "AttendBidirectional, packed sequences",
		"first ends kept":               "AttendBidirectional, packed sequences",
		"first token's slot for all":    "AddLowRank",
		"no slot taken for slot 0":      "AddLowRank",
		"adapter's scale ignored":       "AddLowRank",
		"first part's scale for all":    "AddLowRank, joined parts",
		"absent part left as it was":    "AddLowRank, slots that change",
		"stale choice without adapters": "AddLowRank, slots that change",
		"other slots multiplied by 0":   "AddLowRank, beside an overflow",
		"softmax groups ignored":        "Experts, softmax in groups",
		"router's bias dropped":         "Experts, biased",
		"down's bias dropped":           "Experts, biased",
		"no limit":                      "Experts, clipped",
		"always normalized":             "Experts, softmax",
		"never normalized":              "Experts, normalized softmax",
		"correction bias dropped":       "Experts, sigmoid with a bias",
		"groups ignored":                "Experts, normalized sigmoid in groups",
		"scale ignored":                 "Experts, normalized sigmoid in groups",
		"last of equals":                "Experts, first of equals",
		"first expert ignored":          "Experts, in shares",
		"foreign tokens not zeroed":     "Experts, in shares",
		"zero point dropped":            "Linear, static W8A8",
		"gate's scales for up":          "Experts, W8A8",
		"4 bits without a sign":         "Experts, W4A8",
		"offsets dropped":               "Experts, 4 bits in 32s with offsets",
		"offset lost without a scale":   "Linear, 4 bits in 128s with offsets",
		"one scale for a row":           "Linear, 4 bits in 32s",
		"codes swapped in pairs":        "Embed, 4 bits",
		"last token of equals":          "Select, first of equals",
		"temperature ignored":           "Select, LogSum in float32",
	} {
		t.Run(fault, func(t *testing.T) {
			t.Parallel()
			r, err := devicetest.CheckOne(target(newFaulty(fault), plugin.BFloat16), check)
			require.NoError(t, err)
			assert.False(t, r.Passed(), "%+v", r)
		})
	}
}

// recorder keeps the failures of a test.
type recorder []string

func (*recorder) Helper() {}

func (r *recorder) Errorf(format string, args ...any) { *r = append(*r, fmt.Sprintf(format, args...)) }

// full has no memory for a result, so an operator would panic.
type full struct{ *faulty }

func (full) NewTensor(int, int) (device.Tensor, error) {
	return device.Tensor{}, errors.New("out of memory")
}

func TestRunSaysWhatFailed(t *testing.T) {
	t.Parallel()
	var r recorder
	devicetest.Run(&r, target(struct{ device.Device }{newFaulty("NaN")}, plugin.Float16))
	assert.Contains(t, r, "SwiGLU: off by +Inf, and the bound for float16 is 0.002")

	devicetest.Run(&r, target(full{newFaulty("none")}, plugin.Float16))
	assert.Subset(t, r, []string{"Embed: out of memory", "Experts, W4A8: out of memory"})

	devicetest.Run(&r, target(plain.Device{}, "auto"))
	assert.Contains(t, r, `Embed: the Target needs Indices and a floating-point DType; its DType is "auto"`)
}

func TestOperatorsGoThroughEnqueue(t *testing.T) {
	t.Parallel()
	idle := target(newFaulty("none"), plugin.BFloat16)
	idle.Enqueue = func(func()) {}
	for r := range devicetest.Check(idle) {
		if r.Passed() {
			assert.Regexp(t, "^(Write|Select|GELU|AttendBidirectional)", r.Name)
		}
	}
}

func TestAGraphMustFollowTheSlots(t *testing.T) {
	t.Parallel()
	for fault, passes := range map[string]bool{"none": true, "slots frozen in a graph": false} {
		dev := newFaulty(fault)
		graphs := target(dev, plugin.BFloat16)
		graphs.Capture = func(operators func()) func() { dev.captured = true; return operators }
		r, err := devicetest.CheckOne(graphs, "AddLowRank, slots that change")
		require.NoError(t, err)
		assert.Equal(t, passes, r.Passed(), fault)
	}
}
