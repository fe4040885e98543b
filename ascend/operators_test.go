//go:build linux && cgo

package ascend

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/internal/testing/simtest"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/devicetest"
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

func TestOperatorsMatchPlainGo(t *testing.T) {
	inEachDType(t, func(b bench) { devicetest.Run(b, b.dev.testTarget()) })
	for _, c := range checks() {
		t.Run(c.name, func(t *testing.T) { inEachDType(t, func(b bench) { c.try(b.trial) }) })
	}
}

func checkRoPE(t *trial, qHeads, kHeads, size int, enqueue enqueuer) {
	positions, half := []int32{4, 0, 9}, size/2
	table, q, k := t.random(10*size), t.random(3*qHeads*size), t.random(3*kHeads*size)
	rotate := func(x []float32, heads int) []float32 {
		out := make([]float32, len(x))
		for head := range len(x) / size {
			angles := table[int(positions[head/heads])*size:]
			for j := range half {
				at, cos, sin := head*size+j, angles[j], angles[half+j]
				out[at], out[at+half] = x[at]*cos-x[at+half]*sin, x[at+half]*cos+x[at]*sin
			}
		}
		return out
	}
	qOut, kOut := t.empty(3, qHeads*size), t.empty(3, kHeads*size)
	qIn, kIn, angles := t.upload(qHeads*size, q), t.upload(kHeads*size, k), t.upload(size, table)
	at, err := t.dev.testTarget().Positions(positions)
	t.note(err)
	enqueue(t.dev, func() { t.dev.RoPE(qOut, kOut, qIn, kIn, at, angles) })
	t.compare(rotate(q, qHeads), t.read(qOut))
	t.compare(rotate(k, kHeads), t.read(kOut))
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
	l := newLayer(newBench(t, plugin.BFloat16).trial, heads(1, 1, 64), 2, decodeFused)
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
