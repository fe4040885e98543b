package portable_test

import (
	"errors"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/plain"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/portable"
)

// strict takes the liberties that the contract allows: each Read overwrites the
// last one's result. It reports err once.
type strict struct {
	plain.Device
	read []float32
	err  error
}

func (s *strict) Read(t device.Tensor) ([]float32, error) {
	if err := s.err; err != nil {
		s.err = nil
		return nil, err
	}
	clear(s.read)
	s.read = append(s.read[:0], plain.Values(t)...)
	return s.read, nil
}

// result runs an operator on an output that holds NaN.
func result(rows, cols int, operator func(out device.Tensor)) []float32 {
	out, _ := plain.Device{}.NewTensor(rows, cols)
	operator(out)
	return plain.Values(out)
}

func TestElementwiseMatchesHandCalculations(t *testing.T) {
	f, x := portable.New(&strict{}), plain.Tensor(2, 4, 8, -4, 20)
	assert.Equal(t, []float32{5, 10, 7, 7}, result(2, 2, func(out device.Tensor) { f.Combine(out, x, plain.Tensor(2, 1, 2, 3, -1), 0.5, 3) }))
	assert.Equal(t, []float32{2, 4, -2, 10}, result(2, 2, func(out device.Tensor) { f.Combine(out, x, device.Tensor{}, 0.5, 3) }))
	assert.InDeltaSlice(t, []float32{2, 6, -1, 0}, result(2, 2, func(out device.Tensor) {
		f.SigmoidGate(out, x, plain.Tensor(2, odds(1, 3, 1.0/3, 0)...))
	}), 1e-6)
	assert.InDeltaSlice(t, []float32{2, 4, -3, 15}, result(2, 2, func(out device.Tensor) { f.SigmoidGate(out, x, plain.Tensor(1, odds(1, 3)...)) }), 1e-6)
	assert.Equal(t, []float32{2, 3, 6, 7}, result(2, 2, func(out device.Tensor) { f.SliceColumns(out, plain.Tensor(4, 1, 2, 3, 4, 5, 6, 7, 8), 1) }))
	assert.Equal(t, []float32{4, 8, -4, 20}, plain.Values(x), "the input is unchanged")
}

func TestActivationsMatchHandCalculations(t *testing.T) {
	f, ln3 := portable.New(&strict{}), odds(3)[0]
	// In its tanh form, gelu(1) is 0.841192 and gelu(-2) is -0.0454023.
	assert.InDeltaSlice(t, []float32{1.682384, -0.454023, 0, 60}, result(2, 2, func(out device.Tensor) {
		f.GeGLU(out, plain.Tensor(4, 1, -2, 2, 10, 0, 20, 5, 3))
	}), 1e-6)
	assert.InDeltaSlice(t, []float32{3 * ln3, -2 * ln3}, result(1, 2, func(out device.Tensor) {
		f.SiLUGate(out, plain.Tensor(2, 4, 8), plain.Tensor(2, ln3, -ln3))
	}), 1e-6)
	// The variances are 9 and 0; with eps, 25 and 16.
	assert.InDeltaSlice(t, []float32{-2, 5, 1, -1}, result(2, 2, func(out device.Tensor) {
		f.LayerNorm(out, plain.Tensor(2, 1001, 1007, 3, 3), plain.Tensor(2, 5, 10), plain.Tensor(2, 1, -1), 16)
	}), 1e-6)
}

func matrix(cols int, values ...float32) device.Array {
	return device.NewArray(plugin.Float32, cols, values)
}

// threeExperts returns a share of a layer with tokens (a, b). Two experts are
// chosen, by scores in proportion to 1, 3ᵃ and 4ᵇ. Expert e returns
// silu(32(a+b))·(a+2b)/32 times (1, e), and silu(v) is v from 32 up.
func threeExperts(first, count, maxTokens int) device.ExpertsSpec {
	logs := odds(3, 4)
	return device.ExpertsSpec{
		ExpertsShape: device.ExpertsShape{Routing: rule(device.Softmax, 3, 2, true, 1), First: first, Count: count, HiddenSize: 2, Size: 1},
		MaxTokens:    maxTokens, Router: matrix(2, 0, 0, logs[0], 0, 0, logs[1]),
		Expert: func(i int) (device.Expert, error) {
			return device.Expert{
				Gate: device.LinearPart{Weight: matrix(2, 32, 32)}, Up: device.LinearPart{Weight: matrix(2, 1.0/32, 2.0/32)},
				Down: device.LinearPart{Weight: matrix(1, 1, float32(first+i))},
			}, nil
		},
	}
}

func runExperts(t *testing.T, f *portable.Fallback, spec device.ExpertsSpec, tokens ...float32) []float32 {
	e, err := f.NewExperts(spec)
	require.NoError(t, err)
	return result(len(tokens)/2, 2, func(out device.Tensor) { f.Experts(out, plain.Tensor(2, tokens...), e) })
}

// Token (1, 0) goes to experts 0 and 1 with 1/4 and 3/4, (0, 1) to 0 and 2 with 1/5
// and 4/5, and (1, 1) to 1 and 2 with 3/7 and 4/7. Their factors are 1, 2 and 6.
func TestSharesOfTheExpertsAddUpToTheLayer(t *testing.T) {
	f := portable.New(&strict{})
	for _, c := range []struct {
		first, count int
		want         []float32
	}{
		{0, 3, []float32{1, 0.75, 2, 3.2, 6, 66.0 / 7}},
		{0, 2, []float32{1, 0.75, 0.4, 0, 18.0 / 7, 18.0 / 7}},
		{2, 1, []float32{0, 0, 1.6, 3.2, 24.0 / 7, 48.0 / 7}},
	} {
		assert.InDeltaSlice(t, c.want, runExperts(t, f, threeExperts(c.first, c.count, 3), 1, 0, 0, 1, 1, 1), 1e-5)
	}
}

// The router's bias alone gives the two experts the weights 1/4 and 3/4. For a token
// (a, b) both have the gate a+1 and up b-1, and expert e returns v·(1, e) + (0, 8e)
// for the activation v. Its sigmoid is 3ᵍ/(1+3ᵍ).
func TestBiasedAndClippedExpertsMatchHandCalculations(t *testing.T) {
	spec := device.ExpertsSpec{
		ExpertsShape: device.ExpertsShape{
			Routing: rule(device.Softmax, 2, 2, false, 1), Count: 2, HiddenSize: 2, Size: 1,
			Biased: true, Clipping: device.Clipping{Alpha: odds(3)[0], Limit: 2},
		},
		MaxTokens: 3, Router: matrix(2, 0, 0, 0, 0), RouterBias: matrix(2, odds(1, 3)...),
		Expert: func(i int) (device.Expert, error) {
			return device.Expert{
				Gate: device.LinearPart{Weight: matrix(2, 1, 0), Bias: matrix(1, 1)},
				Up:   device.LinearPart{Weight: matrix(2, 0, 1), Bias: matrix(1, -1)},
				Down: device.LinearPart{Weight: matrix(1, 1, float32(i)), Bias: matrix(2, 0, float32(8*i))},
			}, nil
		},
	}
	// Nothing is cut off, and v is 1·(3/4)·2. Both are cut off above, and v is 2·(9/10)·3.
	// Only up is cut off below, and v is -3·(1/28)·(-1).
	want := []float32{1.5, 6 + 0.75*1.5, 5.4, 6 + 0.75*5.4, 3.0 / 28, 6 + 0.75*3/28}
	assert.InDeltaSlice(t, want, runExperts(t, portable.New(&strict{}), spec, 0, 2, 9, 9, -4, -9), 1e-5)
}

func TestAnExpertTakesManyTokensInChunksWithTheSameBits(t *testing.T) {
	const tokens = 700
	f := portable.New(&strict{})
	var batch, alone []float32
	for i := range tokens {
		token := []float32{1 + float32(i)/tokens, float32(i % 2)}
		batch, alone = append(batch, token...), append(alone, runExperts(t, f, threeExperts(0, 3, 1), token...)...)
	}
	assert.Equal(t, alone, runExperts(t, f, threeExperts(0, 3, tokens), batch...))
}

func TestANaNSpoilsItsOwnTokenOnly(t *testing.T) {
	got := runExperts(t, portable.New(&strict{}), threeExperts(0, 3, 2), float32(math.NaN()), 0, 1, 0)
	assert.True(t, math.IsNaN(float64(got[0])))
	assert.InDeltaSlice(t, []float32{1, 0.75}, got[2:], 1e-6)
}

func TestADevicesErrorIsKeptUntilItIsAskedFor(t *testing.T) {
	fault := errors.New("device fault")
	f, tokens := portable.New(&strict{err: fault}), []float32{1, 0}
	runExperts(t, f, threeExperts(0, 3, 1), tokens...)
	f.Combine(plain.Tensor(2, slices.Clone(tokens)...), plain.Tensor(2, tokens...), device.Tensor{}, 1, 0)
	assert.Equal(t, fault, f.Err())
	assert.InDeltaSlice(t, []float32{1, 0.75}, runExperts(t, f, threeExperts(0, 3, 1), tokens...), 1e-6)
	assert.NoError(t, f.Err())
}

// full has no room for a tensor.
type full struct{ plain.Device }

func (full) NewTensor(int, int) (device.Tensor, error) {
	return device.Tensor{}, errors.New("out of memory")
}

func TestNewExpertsSaysWhyItFailed(t *testing.T) {
	spec := threeExperts(0, 3, 1)
	_, err := portable.New(full{}).NewExperts(spec)
	assert.EqualError(t, err, "out of memory")

	spec.Expert = func(int) (device.Expert, error) { return device.Expert{}, errors.New("unreadable") }
	_, err = portable.New(plain.Device{}).NewExperts(spec)
	assert.EqualError(t, err, "unreadable")

	spec.Expert = func(int) (device.Expert, error) {
		return device.Expert{Gate: device.LinearPart{Int8: &device.Int8Weight{}}}, nil
	}
	_, err = portable.New(struct{ portable.Device }{plain.Device{}}).NewExperts(spec)
	assert.ErrorContains(t, err, "not a device.W8A8")
}
