//go:build linux && cgo

package ascend

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// bench is an open device, with the means to check its results.
type bench struct {
	*testing.T
	dev *dev
	rng *rand.Rand
}

func inEachDType(t *testing.T, test func(b bench)) {
	for _, dtype := range []plugin.DType{plugin.BFloat16, plugin.Float16} {
		t.Run(string(dtype), func(t *testing.T) { test(newBench(t, dtype)) })
	}
}

func newBench(t *testing.T, dtype plugin.DType) bench {
	return bench{t, openSim(t, dtype), rand.New(rand.NewPCG(1, 2))}
}

// random returns values that the device's type holds exactly.
func (b bench) random(n int) []float32 {
	values := make([]float32, n)
	for i := range values {
		values[i] = float32(b.rng.NormFloat64())
	}
	return device.NewArray(b.dev.dtype, n, values).Float32s()
}

// array is in float32, so that uploading it takes a conversion.
func array(cols int, values []float32) device.Array {
	return device.NewArray(plugin.Float32, cols, values)
}

func (b bench) upload(cols int, values []float32) device.Tensor {
	t, err := b.dev.Upload(array(cols, values))
	require.NoError(b, err)
	return t
}

func (b bench) empty(rows, cols int) device.Tensor {
	t, err := b.dev.NewTensor(rows, cols)
	require.NoError(b, err)
	return t
}

func (b bench) linear(spec device.LinearSpec) device.Linear {
	l, err := b.dev.NewLinear(spec)
	require.NoError(b, err)
	return l
}

func (b bench) read(t device.Tensor) []float32 {
	values, err := b.dev.Read(t)
	require.NoError(b, err)
	return slices.Clone(values)
}

func indices[T int32 | int64](b bench, dtype plugin.DType, values ...T) device.Tensor {
	var in input[T]
	require.NoError(b, in.alloc(b.dev, dtype, len(values)))
	return in.send(copy(in.host, values))
}

// near allows two roundings to the device's type, of the result or of a term of size 1.
func (b bench) near(want, got []float32) {
	b.Helper()
	tolerance := map[plugin.DType]float64{plugin.BFloat16: 0x1p-7, plugin.Float16: 0x1p-10}[b.dev.dtype]
	require.Len(b, got, len(want))
	for i, w := range want {
		if bound := tolerance * max(1, math.Abs(float64(w))); !(math.Abs(float64(w-got[i])) <= bound) {
			b.Fatalf("element %d is %v, want %v within %v", i, got[i], w, bound)
		}
	}
}

func TestEmbedAndGatherCopyRows(t *testing.T) {
	inEachDType(t, func(b bench) {
		const cols = 45
		values := b.random(7 * cols)
		row := func(i int) []float32 { return values[i*cols : (i+1)*cols] }
		table := b.linear(device.LinearSpec{Parts: []device.LinearPart{{Weight: array(cols, values)}}, Embedding: true})
		embedded, gathered := b.empty(3, cols), b.empty(2, cols)
		b.dev.Embed(embedded, table, indices[int32](b, plugin.Int32, 6, 0, 3))
		b.dev.Gather(gathered, embedded, indices[int32](b, plugin.Int32, 2, 0))
		assert.Equal(b, slices.Concat(row(6), row(0), row(3)), b.read(embedded))
		assert.Equal(b, slices.Concat(row(3), row(6)), b.read(gathered))
	})
}

func project(x, weight, bias []float32, cols int) (out []float32) {
	for row := range slices.Chunk(x, cols) {
		for n := range bias {
			sum := bias[n]
			for k, v := range row {
				sum += v * weight[n*cols+k]
			}
			out = append(out, sum)
		}
	}
	return out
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
		b.near(project(x, slices.Concat(w1, w2), slices.Concat(none, bias), cols), b.read(joined))
		b.near(project(x, w1, none, cols), b.read(split[0]))
		b.near(project(x, w2, bias, cols), b.read(split[1]))
	})
}

func rmsNorm(x, weight []float32, eps float64) (out []float32) {
	for row := range slices.Chunk(x, len(weight)) {
		squares := 0.0
		for _, v := range row {
			squares += float64(v * v)
		}
		for i, v := range row {
			out = append(out, v*weight[i]/float32(math.Sqrt(squares/float64(len(row))+eps)))
		}
	}
	return out
}

func TestNormsMatchPlainGo(t *testing.T) {
	inEachDType(t, func(b bench) {
		const rows, cols, eps = 6, 64, 0.5
		x, residual, weight := b.random(rows*cols), b.random(rows*cols), b.random(cols)
		out, sum := b.empty(rows, cols), b.empty(rows, cols)

		b.dev.RMSNorm(out, b.upload(cols, x), b.upload(cols, weight), eps)
		b.near(rmsNorm(x, weight, eps), b.read(out))

		b.dev.AddRMSNorm(out, sum, b.upload(cols, x), b.upload(cols, residual), b.upload(cols, weight), eps)
		for i := range x {
			x[i] += residual[i]
		}
		b.near(x, b.read(sum))
		b.near(rmsNorm(x, weight, eps), b.read(out))
	})
}

func TestRoPEPairsTheHalvesOfEachHead(t *testing.T) {
	inEachDType(t, func(b bench) {
		const size, half = 64, 32
		positions := []int64{4, 0, 9}
		table, q, k := b.random(10*size), b.random(3*4*size), b.random(3*2*size)
		rotate := func(x []float32, heads int) []float32 {
			out := make([]float32, len(x))
			for head := range len(x) / size {
				angles := table[positions[head/heads]*size:]
				for j := range half {
					at, cos, sin := head*size+j, angles[j], angles[half+j]
					out[at], out[at+half] = x[at]*cos-x[at+half]*sin, x[at+half]*cos+x[at]*sin
				}
			}
			return out
		}
		qOut, kOut := b.empty(3, 4*size), b.empty(3, 2*size)
		b.dev.RoPE(qOut, kOut, b.upload(4*size, q), b.upload(2*size, k),
			indices(b, plugin.Int64, positions...), b.upload(size, table))
		b.near(rotate(q, 4), b.read(qOut))
		b.near(rotate(k, 2), b.read(kOut))
	})
}

func TestSwiGLUOnUnalignedSlices(t *testing.T) {
	inEachDType(t, func(b bench) {
		const cols = 21
		x := b.random(4 * 2 * cols)
		var want []float32
		for row := range slices.Chunk(x[2*cols:], 2*cols) {
			for i, gate := range row[:cols] {
				want = append(want, gate/float32(1+math.Exp(float64(-gate)))*row[cols+i])
			}
		}
		out := b.empty(5, cols).Slice(2, 5)
		b.dev.SwiGLU(out, b.upload(2*cols, x).Slice(1, 4))
		b.near(want, b.read(out))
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
	l := newLayer(newBench(t, plugin.BFloat16), 1, 1, 64, 2, decodeFused)
	in := l.describe(attention.DecodeOnly, 0, request{3, 1, []int32{1}})
	x, q, k, out := l.upload(64, l.random(64)), l.empty(1, 64), l.empty(1, 64), []device.Tensor{l.empty(1, 64)}
	table := l.upload(64, l.random(4*64))
	w := l.linear(device.LinearSpec{Parts: []device.LinearPart{{Weight: array(64, l.random(64*64))}}})
	assert.Zero(t, testing.AllocsPerRun(3, func() {
		staged := l.adapter.Stage(in)
		l.dev.RMSNorm(q, x, x, 1)
		l.dev.Linear(out, q, w)
		l.dev.RoPE(q, k, out[0], x, staged.Positions, table)
		l.backend.Forward(out[0], q, k, x, l.cache, l.backend.Plan(&in.Attention))
		if _, err := l.dev.Read(out[0]); err != nil {
			t.Fatal(err)
		}
	}))
}
