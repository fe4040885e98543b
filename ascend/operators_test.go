//go:build linux && cgo

package ascend

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/internal/testing/simtest"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// bench is a trial that fails its test if it has an error, or one of more than
// two roundings to the device's type.
type bench struct {
	*testing.T
	*trial
}

func inEachDType(t *testing.T, test func(b bench)) {
	for _, dtype := range lastIfShort(plugin.Float16, plugin.BFloat16) {
		t.Run(string(dtype), func(t *testing.T) { test(newBench(t, dtype)) })
	}
}

func newBench(t *testing.T, dtype plugin.DType) bench {
	b := bench{t, &trial{dev: openSim(t, dtype), rng: rand.New(rand.NewPCG(1, 2))}}
	t.Cleanup(func() {
		assert.NoError(t, b.err)
		assert.LessOrEqual(t, b.worst, map[plugin.DType]float64{plugin.BFloat16: 0x1p-7, plugin.Float16: 0x1p-10}[dtype])
	})
	return b
}

func (b bench) linear(spec device.LinearSpec) device.Linear {
	l, err := b.dev.NewLinear(spec)
	require.NoError(b, err)
	return l
}

func TestOperatorsMatchPlainGo(t *testing.T) {
	for _, c := range checks() {
		if strings.Contains(c.name, "Attention") {
			continue // It has tests of its own.
		}
		t.Run(c.name, func(t *testing.T) { inEachDType(t, func(b bench) { c.try(b.trial) }) })
	}
}

// The stand-in takes 85 heads of size 64 in a row, 42 of 128 and 28 of 192.
func TestRoPETakesAnyNumberOfHeads(t *testing.T) {
	for _, c := range []struct{ heads, kvHeads, size, calls int }{
		{85, 5, 64, 1}, {86, 2, 64, 1}, {87, 29, 64, 1}, {89, 89, 64, 1}, {256, 4, 64, 1},
		{42, 1, 128, 1}, {43, 1, 128, 2}, {43, 43, 128, 1}, {64, 8, 128, 1}, {64, 1, 128, 2}, {128, 2, 128, 2}, {256, 256, 128, 1},
		{28, 1, 192, 1}, {29, 1, 192, 2}, {45, 3, 192, 1}, {255, 5, 192, 2},
	} {
		for name, enqueue := range map[string]enqueuer{"eager": enqueueEagerly, "graph": enqueueAsGraph} {
			t.Run(fmt.Sprintf("%d and %d heads of %d, %s", c.heads, c.kvHeads, c.size, name), func(t *testing.T) {
				checkRoPE(newBench(t, plugin.BFloat16).trial, c.heads, c.kvHeads, c.size, enqueue)
				assert.EqualValues(t, c.calls, simtest.Counter("aclnnRopeWithSinCosCache"))
			})
		}
	}
}

func TestLinearJoinsOrSplitsItsParts(t *testing.T) {
	inEachDType(t, func(b bench) {
		const rows, cols = 5, 48
		x, w1, w2, bias := b.random(rows*cols), b.random(7*cols), b.random(16*cols), b.random(16)
		parts := []device.LinearPart{{Weight: array(cols, w1)}, {Weight: array(cols, w2), Bias: array(16, bias)}}

		joined, split := b.empty(rows, 23), []device.Tensor{b.empty(rows, 7), b.empty(rows, 16)}
		b.dev.Linear([]device.Tensor{joined}, b.upload(cols, x), b.linear(device.LinearSpec{Parts: parts}))
		b.dev.Linear(split, b.upload(cols, x), b.linear(device.LinearSpec{Parts: parts, Split: true}))

		none := make([]float32, 7)
		b.compare(project(x, slices.Concat(w1, w2), slices.Concat(none, bias), cols), b.read(joined))
		b.compare(project(x, w1, none, cols), b.read(split[0]))
		b.compare(project(x, w2, bias, cols), b.read(split[1]))
	})
}

func TestSwiGLUOnUnalignedSlices(t *testing.T) {
	inEachDType(t, func(b bench) {
		const cols = 21
		x := b.random(4 * 2 * cols)
		out := b.empty(5, cols).Slice(2, 5)
		b.dev.SwiGLU(out, b.upload(2*cols, x).Slice(1, 4))
		b.compare(swiGLU(x[2*cols:], cols), b.read(out))
	})
}

func TestUploadInPiecesKeepsEveryRow(t *testing.T) {
	b := newBench(t, plugin.BFloat16)
	const cols = uploadElements / 2
	a := device.Array{DType: plugin.BFloat16, Rows: 3, Cols: cols, Data: make([]byte, 3*cols*2)}
	for row := range 3 {
		device.Encode(a.Slice(row, row+1).Data, a.DType, []float32{float32(row + 1)})
	}
	uploaded, err := b.dev.Upload(a)
	require.NoError(t, err)
	for row := range 3 {
		assert.Equal(t, []float32{float32(row + 1)}, b.read(uploaded.Reshape(1).Slice(row*cols, row*cols+1)))
	}
}

func TestFirstErrorSurfacesAtTheNextWait(t *testing.T) {
	b := newBench(t, plugin.BFloat16)
	x, out := b.upload(8, b.random(16)), b.empty(2, 4)
	b.dev.SwiGLU(b.empty(2, 3), x)
	b.dev.RMSNorm(out, x, x, 1)
	_, err := b.dev.Read(out)
	require.Error(t, err)
	assert.Regexp(t, `^aclnnSwiGluGetWorkspaceSize failed with code \d+ \(.+\); .*report it`, err.Error())

	b.dev.SwiGLU(out, x)
	assert.NoError(t, b.dev.Sync())
}

func TestEnqueuingAllocatesNothingInGo(t *testing.T) {
	l := newLayer(newBench(t, plugin.BFloat16).trial, 1, 1, 64, 2, decodeFused)
	in := l.describe(attention.DecodeOnly, 0, request{3, 1, []int32{1}})
	x, q, k, out := l.upload(64, l.random(64)), l.empty(1, 64), l.empty(1, 64), []device.Tensor{l.empty(1, 64)}
	table := l.upload(64, l.random(4*64))
	w := device.Linear(linear{{weight: l.upload(64, l.random(64*64))}})
	wants := []device.Want{{Kind: device.WantLikeliest, Temperature: 1}}
	assert.Zero(t, testing.AllocsPerRun(3, func() {
		staged := l.adapter.Stage(in)
		l.dev.RMSNorm(q, x, x, 1)
		l.dev.Linear(out, q, w)
		l.dev.RoPE(q, k, out[0], x, staged.Positions, table)
		l.backend.Forward(out[0], q, k, x, l.cache, l.backend.Plan(&in.Attention))
		if _, err := l.dev.Select(out[0], wants); err != nil {
			t.Fatal(err)
		}
	}))
}
