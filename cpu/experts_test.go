package cpu

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/portable"
)

func softmaxRouting(experts, topK int) device.Routing {
	return device.Routing{Experts: experts, TopK: topK, Scoring: device.Softmax, Groups: 1, TopGroups: 1, Normalize: true, Scale: 1}
}

// randomExperts returns a whole layer. An expert's weights depend on its index
// alone, and are scaled so that results are near 1.
func randomExperts(routing device.Routing, hidden, size, maxTokens int) device.ExpertsSpec {
	spec := device.ExpertsSpec{
		ExpertsShape: device.ExpertsShape{Routing: routing, Count: routing.Experts, HiddenSize: hidden, Size: size},
		Name:         "mlp", MaxTokens: maxTokens, Router: randomPart(7, routing.Experts, hidden, false).Weight,
	}
	if routing.Scoring == device.Sigmoid {
		spec.CorrectionBias = randomPart(8, 1, routing.Experts, false).Weight
	}
	part := func(seed, outputs, inputs int) device.LinearPart {
		values := random(uint64(seed), outputs*inputs)
		fastest().Scale(values, values, float32(3/math.Sqrt(float64(inputs))))
		return device.LinearPart{Weight: device.NewArray(plugin.Float32, inputs, values)}
	}
	spec.Expert = func(i int) (device.Expert, error) {
		return device.Expert{Gate: part(100+i, size, hidden), Up: part(200+i, size, hidden), Down: part(300+i, hidden, size)}, nil
	}
	return spec
}

// biasedAndClipped gives a layer gpt-oss's form, with a limit that many values reach.
func biasedAndClipped(plain device.ExpertsSpec) device.ExpertsSpec {
	spec := plain
	spec.Biased, spec.Clipping = true, device.Clipping{Alpha: 1.702, Limit: 0.75}
	spec.RouterBias = randomPart(9, 1, spec.Routing.Experts, false).Weight
	spec.Expert = func(i int) (device.Expert, error) {
		e, err := plain.Expert(i)
		for j, p := range []*device.LinearPart{&e.Gate, &e.Up, &e.Down} {
			p.Bias = randomPart(uint64(400+3*i+j), 1, p.Weight.Rows, false).Weight
		}
		return e, err
	}
	return spec
}

// shareOf returns count of a whole layer's experts, starting at first.
func shareOf(whole device.ExpertsSpec, first, count int) device.ExpertsSpec {
	share := whole
	share.First, share.Count = first, count
	share.Expert = func(i int) (device.Expert, error) { return whole.Expert(first + i) }
	return share
}

func newExperts(t require.TestingT, d *dev, spec device.ExpertsSpec) *experts {
	e, err := d.NewExperts(spec)
	require.NoError(t, err)
	return e.(*experts)
}

func runExperts(d *dev, e *experts, x device.Tensor) device.Tensor {
	out := blank(x.Rows, x.Cols)
	d.Experts(out, x, e)
	return out
}

// choose routes one token by float64 logits.
func choose(spec device.ExpertsSpec, token []float32) []portable.Choice {
	choices := make([]portable.Choice, spec.Routing.TopK)
	logits := product(token, device.LinearPart{Weight: spec.Router, Bias: spec.RouterBias}, plugin.Float32)
	portable.NewRouter(spec.Routing, spec.CorrectionBias.Float32s()).Route(choices, logits)
	return choices
}

// mixture computes a layer token by token in float64. The experts' weights are
// rounded as d rounds those of a linear layer.
func mixture(t *testing.T, d *dev, spec device.ExpertsSpec, x kernel.Matrix) []float32 {
	held := make([]device.Expert, spec.Count)
	for i := range held {
		var err error
		held[i], err = spec.Expert(i)
		require.NoError(t, err)
		for _, p := range []*device.LinearPart{&held[i].Gate, &held[i].Up, &held[i].Down} {
			rounded := embedAll(d, newLinear(t, d, false, *p), p.Weight.Rows, p.Weight.Cols)
			p.Weight = device.NewArray(plugin.Float32, rounded.Cols, elements(rounded))
		}
	}
	sums := make([]float32, x.Rows*x.Cols)
	for row := range x.Rows {
		for _, c := range choose(spec, x.Row(row)) {
			i := int(c.Expert) - spec.First
			if i < 0 || i >= spec.Count {
				continue
			}
			gated := product(x.Row(row), held[i].Up, plugin.Float32)
			for j, gate := range product(x.Row(row), held[i].Gate, plugin.Float32) {
				logit := gate
				if c := spec.Clipping; c.Limit > 0 {
					gate, gated[j] = min(gate, c.Limit), min(max(gated[j], -c.Limit), c.Limit)+1
					logit = c.Alpha * gate
				}
				gated[j] *= gate / float32(1+math.Exp(-float64(logit)))
			}
			for j, v := range product(gated, held[i].Down, plugin.Float32) {
				sums[row*x.Cols+j] += c.Weight * v
			}
		}
	}
	return sums
}

// eachForm runs a test on a device of every set, with weights of every type and quantization.
func eachForm(t *testing.T, run func(t *testing.T, d *dev)) {
	for _, set := range kernel.Available() {
		for _, dtype := range floatTypes() {
			t.Run(fmt.Sprint(set.Name(), "/", dtype), func(t *testing.T) { run(t, open(t, set, dtype, 2)) })
		}
	}
	eachQuantized(t, run)
}

func TestExpertsMatchFloat64(t *testing.T) {
	grouped := device.Routing{Experts: 20, TopK: 3, Scoring: device.Sigmoid, Groups: 4, TopGroups: 2, Normalize: true, Scale: 2.5}
	unnormalized := softmaxRouting(5, 2)
	unnormalized.Normalize = false
	softmaxGroups := softmaxRouting(12, 3)
	softmaxGroups.Groups, softmaxGroups.TopGroups = 4, 2
	specs := []device.ExpertsSpec{
		randomExperts(softmaxRouting(2, 2), 16, 32, 55),
		randomExperts(unnormalized, 70, 67, 9),
		randomExperts(grouped, 20, 5, 13),
		shareOf(randomExperts(softmaxRouting(8, 2), 33, 18, 20), 3, 2),
		biasedAndClipped(randomExperts(softmaxRouting(5, 2), 70, 35, 9)),
		randomExperts(softmaxGroups, 20, 5, 13),
	}
	eachForm(t, func(t *testing.T, d *dev) {
		tolerance := 1e-5
		if d.quantization != noScheme {
			tolerance = 1e-3 // Activations are rounded too.
		}
		// All are loaded before any runs, as they share the scratch memory.
		var layers []*experts
		for _, spec := range specs {
			layers = append(layers, newExperts(t, d, spec))
		}
		for i, spec := range specs {
			x := tensor(spec.HiddenSize, random(5, spec.MaxTokens*spec.HiddenSize)...)
			requireNear(t, mixture(t, d, spec, matrix(x)), elements(runExperts(d, layers[i], x)), tolerance)
			runExperts(d, layers[i], x.Slice(0, 0))
		}
	})
}

func TestExpertsRowsHaveTheBitsOfASoloRun(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		set := rapid.SampledFrom(kernel.Available()).Draw(t, "set")
		dtype := rapid.SampledFrom(floatTypes()).Draw(t, "dtype")
		quantization := rapid.SampledFrom(weightForms()).Draw(t, "quantization")
		rows, count := rapid.IntRange(1, 110).Draw(t, "rows"), rapid.IntRange(1, 6).Draw(t, "experts")
		widths := rapid.SampledFrom([]int{1, 16, 33, 70, 130})
		if set.Name() == "generic" { // It is slow under the race detector.
			widths = rapid.SampledFrom([]int{1, 17})
		}
		hidden, size := widths.Draw(t, "hidden"), widths.Draw(t, "size")
		spec := randomExperts(softmaxRouting(count, rapid.IntRange(1, count).Draw(t, "topK")), hidden, size, rows)
		if rapid.Bool().Draw(t, "clipped") {
			spec = biasedAndClipped(spec)
		}
		first := rapid.IntRange(0, count-1).Draw(t, "first")
		spec = shareOf(spec, first, count-first)
		x := tensor(hidden, random(rapid.Uint64().Draw(t, "seed"), rows*hidden)...)

		d := openAs(t, set, dtype, rapid.IntRange(1, 4).Draw(t, "threads"), quantization)
		e := newExperts(t, d, spec)
		e.passRows = ceilDiv(e.passRows, rapid.IntRange(1, 5).Draw(t, "passes"))
		together, alone := runExperts(d, e, x), blank(rows, hidden)
		solo := openAs(t, set, dtype, 1, quantization)
		e = newExperts(t, solo, spec)
		for i := range rows {
			solo.Experts(alone.Slice(i, i+1), x.Slice(i, i+1), e)
		}
		requireSameBits(t, elements(alone), elements(together))
	})
}

func TestOnlyChosenExpertsAreRead(t *testing.T) {
	spec, x := randomExperts(softmaxRouting(12, 2), 64, 48, 3), tensor(64, random(5, 3*64)...)
	d := open(t, fastest(), plugin.BFloat16, 2)
	e := newExperts(t, d, spec)
	want := runExperts(d, e, x)
	chosen := slices.Concat(choose(spec, matrix(x).Row(0)), choose(spec, matrix(x).Row(1)), choose(spec, matrix(x).Row(2)))
	for i := range e.Count {
		if !slices.ContainsFunc(chosen, func(c portable.Choice) bool { return int(c.Expert) == i }) {
			e.gateUp[i], e.down[i] = linear{}, linear{}
		}
	}
	requireSameBits(t, elements(want), elements(runExperts(d, e, x)))
}

// The second expert wins by 2⁻²⁰, which any narrower router would round to a tie.
func TestRouterIsNeverRounded(t *testing.T) {
	spec := shareOf(randomExperts(softmaxRouting(2, 1), 1, 4, 1), 1, 1)
	spec.Router = device.NewArray(plugin.Float32, 1, []float32{1, 1 + 0x1p-20})
	eachForm(t, func(t *testing.T, d *dev) {
		assert.NotZero(t, elements(runExperts(d, newExperts(t, d, spec), tensor(1, 1)))[0])
	})
}

func TestATokenThatIsNotFiniteSpoilsOnlyItsOwnRow(t *testing.T) {
	const hidden = 20
	sigmoid := device.Routing{Experts: 8, TopK: 3, Scoring: device.Sigmoid, Groups: 4, TopGroups: 2, Scale: 1}
	eachForm(t, func(t *testing.T, d *dev) {
		for _, routing := range []device.Routing{softmaxRouting(4, 2), sigmoid} {
			e, x := newExperts(t, d, randomExperts(routing, hidden, 9, 4)), tensor(hidden, random(5, 4*hidden)...)
			want := runExperts(d, e, x)
			elements(x)[0], elements(x)[hidden] = float32(math.NaN()), float32(math.Inf(1))
			got := runExperts(d, e, x)
			assert.True(t, math.IsNaN(float64(elements(got)[0])))
			requireSameBits(t, elements(want.Slice(2, 4)), elements(got.Slice(2, 4)))
		}
	})
}

// Unbounded, the results of 16,384 tokens would take 150 MB.
func TestExpertsScratchIsCountedSharedAndBounded(t *testing.T) {
	d, spec := open(t, fastest(), plugin.BFloat16, 2), randomExperts(softmaxRouting(8, 8), 32, 128, 16384)
	scratchAfterALayer := func() int64 {
		newExperts(t, d, spec)
		memory, err := d.Memory()
		require.NoError(t, err)
		return memory.Used - d.weights.Used()
	}
	scratch := scratchAfterALayer()
	assert.InDelta(t, 18<<20, scratch, 2<<20)
	assert.Equal(t, scratch, scratchAfterALayer())
}

func TestExpertsThatCannotLoadSayWhy(t *testing.T) {
	d, spec := open(t, fastest(), plugin.BFloat16, 1), randomExperts(softmaxRouting(4, 2), 256, 256, 1)
	d.available = 1 << 20
	_, err := d.NewExperts(spec)
	require.ErrorContains(t, err, "mlp: the weights need at least 2 MiB as bfloat16")

	unreadable := errors.New("unreadable")
	spec.Expert = func(int) (device.Expert, error) { return device.Expert{}, unreadable }
	_, err = open(t, fastest(), plugin.BFloat16, 1).NewExperts(spec)
	assert.ErrorIs(t, err, unreadable)
}

// A task is a whole matrix here. Of the experts 1 and 3 that are chosen, each of
// two workers takes one.
func TestPrefetchingFollowsTheChosenExperts(t *testing.T) {
	const hidden = 16
	sets := kernel.Available()
	d, spec := open(t, sets[len(sets)-1], plugin.Float32, 2), randomExperts(softmaxRouting(4, 2), hidden, 16, 1)
	router := make([]float32, 4*hidden)
	router[1*hidden], router[3*hidden] = 1, 1
	spec.Router = device.NewArray(plugin.Float32, hidden, router)
	e, x := newExperts(t, d, spec), tensor(hidden, slices.Repeat([]float32{1}, hidden)...)
	before := newLinear(t, d, false, randomPart(1, 16, hidden, false)).(*linear)
	after := newLinear(t, d, false, randomPart(2, 16, hidden, false)).(*linear)
	for range 2 {
		d.Linear([]device.Tensor{blank(1, 16)}, x, before)
		runExperts(d, e, x)
		d.Linear([]device.Tensor{blank(1, 16)}, x, after)
	}
	assert.Same(t, &e.router, before.next)
	assert.Nil(t, e.router.next)

	j := &d.moe.matmul
	start := func(p part) *byte { return &p.weight.Data[0] }
	assert.Same(t, start(after.parts[0]), &j.next(0, 0)[0])
	j.running = &j.gateUp
	for task, want := range []part{e.gateUp[1].parts[1], e.down[1].parts[0], e.gateUp[3].parts[1], e.down[3].parts[0]} {
		assert.Same(t, start(want), &j.next(task/2, task)[0], "task %d", task)
	}
}
