//go:build linux && cgo

package ascend

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/simtest"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/portable"
)

// mixture is a device and a layer of random experts for it.
type mixture struct {
	*testing.T
	dev     *dev
	rng     *rand.Rand
	spec    device.ExpertsSpec
	experts []device.Expert
}

// forms gives the bits of the gate and up matrices, and of the down matrices. Zero is floating point.
type forms [2]int

var topTwo = device.Routing{Experts: 8, TopK: 2, Scoring: device.Softmax, Groups: 1, TopGroups: 1, Normalize: true, Scale: 1}

func newMixture(t *testing.T, dtype plugin.DType, routing device.Routing, hidden, size int, bits forms) *mixture {
	m := &mixture{T: t, dev: openSim(t, dtype), rng: rand.New(rand.NewPCG(3, 4))}
	m.spec = device.ExpertsSpec{
		ExpertsShape: device.ExpertsShape{Routing: routing, Count: routing.Experts, HiddenSize: hidden, Size: size},
		Name:         "mlp", MaxTokens: 64, Router: m.part(routing.Experts, hidden, 0).Weight,
	}
	if routing.Scoring == device.Sigmoid {
		m.spec.CorrectionBias = m.part(1, routing.Experts, 0).Weight
	}
	for range routing.Experts {
		m.experts = append(m.experts, device.Expert{
			Gate: m.part(size, hidden, bits[0]), Up: m.part(size, hidden, bits[0]), Down: m.part(hidden, size, bits[1]),
		})
	}
	return m
}

func (m *mixture) normal(n int, deviation float64) []float32 {
	values := make([]float32, n)
	for i := range values {
		values[i] = float32(deviation * m.rng.NormFloat64())
	}
	return values
}

// part returns a matrix that keeps the size of its input.
func (m *mixture) part(rows, cols, bits int) device.LinearPart {
	deviation := 1 / math.Sqrt(float64(cols))
	if bits == 0 {
		return device.LinearPart{Name: "float", Weight: device.NewArray(plugin.Float32, cols, m.normal(rows*cols, deviation))}
	}
	w := &device.Int8Weight{Rows: rows, Cols: cols, Data: make([]byte, rows*cols), Scales: make([]float32, rows), Bits: bits % 8}
	for i := range w.Data {
		w.Data[i] = byte(m.rng.IntN(1<<bits) - 1<<(bits-1))
	}
	for i := range w.Scales {
		w.Scales[i] = float32((2 + 2*m.rng.Float64()) * deviation / float64(int(1)<<bits))
	}
	return device.LinearPart{Name: "quantized", Int8: w}
}

// share returns the spec of count experts from first.
func (m *mixture) share(first, count int) device.ExpertsSpec {
	spec := m.spec
	spec.First, spec.Count = first, count
	spec.Expert = func(i int) (device.Expert, error) { return m.experts[first+i], nil }
	return spec
}

func (m *mixture) whole() device.ExpertsSpec { return m.share(0, m.spec.Count) }

// prepare returns a function that enqueues the experts for tokens, and their result's tensor.
func (m *mixture) prepare(moe device.MoE, spec device.ExpertsSpec, tokens []float32) (func(), device.Tensor) {
	e, err := moe.NewExperts(spec)
	require.NoError(m, err)
	x, err := m.dev.Upload(device.NewArray(plugin.Float32, spec.HiddenSize, tokens))
	require.NoError(m, err)
	out, err := m.dev.NewTensor(x.Rows, x.Cols)
	require.NoError(m, err)
	return func() { moe.Experts(out, x, e) }, out
}

func (m *mixture) read(t device.Tensor) []float32 {
	values, err := m.dev.Read(t)
	require.NoError(m, err)
	return slices.Clone(values)
}

func (m *mixture) run(moe device.MoE, spec device.ExpertsSpec, tokens []float32) []float32 {
	enqueue, out := m.prepare(moe, spec, tokens)
	enqueue()
	return m.read(out)
}

func (m *mixture) reference(spec device.ExpertsSpec, tokens []float32) []float32 {
	fallback := portable.New(m.dev)
	values := m.run(fallback, spec, tokens)
	require.NoError(m, fallback.Err())
	return values
}

// assertClose bounds each token's error by a share of the length of its row. That
// allows for scales in bfloat16, and for an activation that rounds to another int8.
func (m *mixture) assertClose(want, got []float32) {
	for from := 0; from < len(want); from += m.spec.HiddenSize {
		var length, distance float64
		for i := from; i < from+m.spec.HiddenSize; i++ {
			length, distance = math.Hypot(length, float64(want[i])), math.Hypot(distance, float64(want[i]-got[i]))
		}
		require.True(m, distance <= 0.03*length, "token %d is off by %g of %g", from/m.spec.HiddenSize, distance, length)
	}
}

func TestEveryRoutingMatchesPortable(t *testing.T) {
	for _, r := range []device.Routing{
		topTwo,
		{Experts: 5, TopK: 5, Scoring: device.Softmax, Groups: 1, TopGroups: 1, Scale: 1},
		{Experts: 7, TopK: 1, Scoring: device.Softmax, Groups: 1, TopGroups: 1, Scale: 2.5},
		{Experts: 12, TopK: 3, Scoring: device.Softmax, Groups: 4, TopGroups: 2, Scale: 16},
		{Experts: 6, TopK: 3, Scoring: device.Sigmoid, Groups: 1, TopGroups: 1, Normalize: true, Scale: 1},
		{Experts: 12, TopK: 3, Scoring: device.Sigmoid, Groups: 4, TopGroups: 2, Normalize: true, Scale: 2.5},
		{Experts: 12, TopK: 3, Scoring: device.Sigmoid, Groups: 4, TopGroups: 1, Scale: 1.5},
		{Experts: 8, TopK: 8, Scoring: device.Sigmoid, Groups: 4, TopGroups: 4, Scale: 1},
	} {
		t.Run(fmt.Sprint(r), func(t *testing.T) {
			m := newMixture(t, plugin.Float16, r, 40, 21, forms{})
			tokens := m.normal(17*40, 1)
			m.assertClose(m.reference(m.whole(), tokens), m.run(m.dev, m.whole(), tokens))
		})
	}
}

// Both logits would round to 1 in either 16-bit type, and the tie would go to expert 0.
func TestRouterLogitsAreFloat32(t *testing.T) {
	routing := topTwo
	routing.Experts, routing.TopK = 2, 1
	m := newMixture(t, plugin.BFloat16, routing, 2, 16, forms{})
	m.spec.Router = device.NewArray(plugin.Float32, 2, []float32{1, 0, 1, 0x1p-15})
	assert.Equal(t, []float32{0, 0}, m.run(m.dev, m.share(0, 1), []float32{1, 1}))
	assert.NotContains(t, m.run(m.dev, m.share(1, 1), []float32{1, 1}), float32(0))
}

func TestEveryFormOfExpertsMatchesPortable(t *testing.T) {
	for _, dtype := range []plugin.DType{plugin.Float16, plugin.BFloat16} {
		for _, c := range []struct {
			bits   forms
			size   int
			scheme string
		}{
			{bits: forms{}, size: 64}, {bits: forms{}, size: 24, scheme: schemeInt8},
			{bits: forms{8, 8}, size: 24}, {bits: forms{4, 4}, size: 64}, {bits: forms{4, 4}, size: 24}, {bits: forms{4, 4}, size: 21},
			{bits: forms{4, 8}, size: 36}, {bits: forms{0, 4}, size: 64}, {bits: forms{8, 0}, size: 24},
		} {
			t.Run(fmt.Sprint(dtype, c), func(t *testing.T) {
				m := newMixture(t, dtype, topTwo, 128, c.size, c.bits)
				m.dev.scheme = c.scheme
				tokens := m.normal(9*128, 1)
				for _, spec := range []device.ExpertsSpec{m.whole(), m.share(2, 3)} {
					m.assertClose(m.reference(spec, tokens), m.run(m.dev, spec, tokens))
				}
			})
		}
	}
}

func TestBiasedAndClippedExpertsMatchPortable(t *testing.T) {
	// The last is gpt-oss on 8 devices.
	for _, c := range []struct {
		dtype        plugin.DType
		hidden, size int
	}{{plugin.Float16, 40, 21}, {plugin.BFloat16, 2880, 360}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			routing := topTwo
			routing.Experts = 3
			m := newMixture(t, c.dtype, routing, c.hidden, c.size, forms{})
			m.spec.Biased, m.spec.Clipping = true, device.Clipping{Alpha: 1.702, Limit: 1}
			m.spec.RouterBias = array(routing.Experts, m.normal(routing.Experts, 1))
			for i := range m.experts {
				for _, p := range []*device.LinearPart{&m.experts[i].Gate, &m.experts[i].Up, &m.experts[i].Down} {
					p.Bias = array(p.Weight.Rows, m.normal(p.Weight.Rows, 0.5))
				}
			}
			tokens := m.normal(5*c.hidden, 1)
			for _, spec := range []device.ExpertsSpec{m.share(1, 1), m.whole()} {
				m.assertClose(m.reference(spec, tokens), m.run(m.dev, spec, tokens))
			}
		})
	}
}

// poison fills the scratch memory with NaN, in every floating-point type.
func (m *mixture) poison() {
	s := &m.dev.moe
	for _, room := range []*scratch{&s.rows, &s.gateUp, &s.gated, &s.scales} {
		require.NoError(m, m.dev.lib.Upload(room.buffer.Addr, bytes.Repeat([]byte{0xff}, room.buffer.Size)))
	}
}

func TestOtherRanksExpertsAddExactlyZero(t *testing.T) {
	const hidden = 64
	// A token's first element sends it to experts 0 and 1, and its second to 1 and 2.
	router := make([]float32, 8*hidden)
	router[0], router[hidden], router[hidden+1], router[2*hidden+1] = 1, 1, 1, 1
	for _, bits := range []forms{{}, {8, 8}, {4, 4}} {
		for _, c := range []struct {
			name         string
			first, count int
			// kinds holds each token's large element.
			kinds []int
			zero  []bool
		}{
			{"no token at all", 4, 4, []int{0, 1, 0}, []bool{true, true, true}},
			{"some tokens", 2, 2, []int{0, 1, 0}, []bool{true, false, true}},
			{"all choices but one", 0, 2, []int{0, 0, 1}, []bool{false, false, false}},
			{"all choices", 0, 2, []int{0, 0}, []bool{false, false}},
			{"one token", 0, 1, []int{1}, []bool{true}},
		} {
			t.Run(fmt.Sprint(c.name, bits), func(t *testing.T) {
				m := newMixture(t, plugin.BFloat16, topTwo, hidden, 64, bits)
				m.spec.Router = device.NewArray(plugin.Float32, hidden, router)
				spec, tokens := m.share(c.first, c.count), m.normal(len(c.kinds)*hidden, 1)
				for i, kind := range c.kinds {
					tokens[i*hidden+kind], tokens[i*hidden+1-kind] = 2, 0
				}
				enqueue, out := m.prepare(m.dev, spec, tokens)
				m.dev.stream.Measure(enqueue)
				m.poison()
				enqueue()
				got := m.read(out)
				m.assertClose(m.reference(spec, tokens), got)
				for i, zero := range c.zero {
					assert.Equal(t, zero, slices.Equal(make([]float32, hidden), got[i*hidden:][:hidden]), "token %d", i)
				}
			})
		}
	}
}

func TestATokenOfNaNSpoilsNoOther(t *testing.T) {
	for _, bits := range []forms{{}, {8, 8}} {
		t.Run(fmt.Sprint(bits), func(t *testing.T) {
			const hidden = 64
			m := newMixture(t, plugin.BFloat16, topTwo, hidden, 32, bits)
			tokens := m.normal(12*hidden, 1)
			spoilt := slices.Clone(tokens)
			spoilt[0] = float32(math.NaN())
			for _, spec := range []device.ExpertsSpec{m.whole(), m.share(0, 4), m.share(4, 4)} {
				assert.Equal(t, m.run(m.dev, spec, tokens)[hidden:], m.run(m.dev, spec, spoilt)[hidden:])
			}
		})
	}
}

func TestExpertsNeedNoMemoryOrWaitOnceProfiled(t *testing.T) {
	const hidden = 64
	m := newMixture(t, plugin.BFloat16, topTwo, hidden, 64, forms{4, 8})
	largest, _ := m.prepare(m.dev, m.share(4, 4), m.normal(40*hidden, 1))
	smaller, _ := m.prepare(m.dev, m.share(4, 4), m.normal(3*hidden, 1))
	require.NoError(t, m.dev.Profile(func() error { largest(); return nil }))
	memory, err := m.dev.Memory()
	require.NoError(t, err)
	assert.Equal(t, simtest.Counter("memory:0"), memory.Used)

	syncs, mallocs := simtest.Counter("syncs"), simtest.Counter("mallocs")
	assert.Zero(t, testing.AllocsPerRun(1, func() { smaller(); largest() }))
	assert.Equal(t, syncs, simtest.Counter("syncs"))
	assert.Equal(t, mallocs, simtest.Counter("mallocs"))
}

func TestAGraphRoutesTheTokensOfEachReplay(t *testing.T) {
	const hidden = 64
	m := newMixture(t, plugin.Float16, topTwo, hidden, 64, forms{8, 4})
	spec := m.share(2, 4)
	e, err := m.dev.NewExperts(spec)
	require.NoError(t, err)
	both, err := m.dev.NewTensor(2*4, hidden)
	require.NoError(t, err)
	x, out := both.Slice(0, 4), both.Slice(4, 8)
	enqueue := func() { m.dev.Experts(out, x, e) }
	m.dev.stream.Measure(enqueue)
	graph := m.dev.stream.Capture(enqueue)
	for range 3 {
		tokens := m.normal(x.Len(), 1)
		m.dev.Write(x, tokens)
		m.dev.stream.Replay(graph)
		assert.Equal(t, m.read(out), m.run(m.dev, spec, tokens))
	}
}

func TestQuantizedExpertsTakeTheirBitsOnTheDevice(t *testing.T) {
	for _, bits := range []int{4, 8} {
		t.Run(fmt.Sprint(bits), func(t *testing.T) {
			const hidden, size = 256, 256
			m := newMixture(t, plugin.BFloat16, topTwo, hidden, size, forms{bits, bits})
			_, err := m.dev.NewExperts(m.share(0, 4))
			require.NoError(t, err)
			// The scales, the int4 bias and the router take the rest.
			assert.InEpsilon(t, 4*3*hidden*size*bits/8, simtest.Counter("memory:0"), 0.12)
		})
	}
	assert.Equal(t, 4, newPlatform("", nil).WeightBits(schemeModelSlim))
}

func TestExpertsThatCannotLoadSayWhy(t *testing.T) {
	m := newMixture(t, plugin.BFloat16, topTwo, 64, 64, forms{4, 4})
	m.experts[3].Down = m.part(64, 64, 0)
	_, err := m.dev.NewExperts(m.whole())
	require.EqualError(t, err, "mlp: float is not quantized as the layer's first expert is")

	spec, unreadable := m.whole(), errors.New("unreadable")
	spec.Expert = func(int) (device.Expert, error) { return device.Expert{}, unreadable }
	_, err = m.dev.NewExperts(spec)
	require.ErrorIs(t, err, unreadable)
}
