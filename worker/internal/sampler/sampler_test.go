package sampler

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/belay-engine/belay/plugin"
)

var (
	inf = float32(math.Inf(1))
	nan = float32(math.NaN())
)

// pick samples once, from a copy of the logits.
func pick(logits []float32, s plugin.Sampling, prompt, output []int32, mask []uint32) (int32, error) {
	c := NewControls(&s, len(prompt), len(logits))
	return New(len(logits)).Pick(slices.Clone(logits), c, slices.Concat(prompt, output), mask)
}

// histogramOf counts the picks at n successive positions.
func histogramOf(t *testing.T, logits []float32, s plugin.Sampling, n int) []int {
	sampler, c := New(len(logits)), NewControls(&s, 1, len(logits))
	counts, tokens := make([]int, len(logits)), make([]int32, n+1)
	for i := range n {
		token, err := sampler.Pick(logits, c, tokens[:i+1], nil)
		require.NoError(t, err)
		counts[token]++
	}
	return counts
}

func TestGreedyControlsByHand(t *testing.T) {
	logits := []float32{1, 3, 2.5, 3, -1}
	for name, c := range map[string]struct {
		logits         []float32
		s              plugin.Sampling
		prompt, output []int32
		mask           []uint32
		want           int32
	}{
		"a tie goes to the lowest id":      {want: 1},
		"the two zeros tie":                {logits: []float32{-1, float32(math.Copysign(0, -1)), 0}, want: 1},
		"mask":                             {mask: []uint32{0b10101}, want: 2},
		"mask bits past the end are idle":  {mask: []uint32{^uint32(0b01110)}, want: 0},
		"allowed tokens":                   {s: plugin.Sampling{AllowedTokens: []int32{4, 0}}, want: 0},
		"mask and allowed tokens both":     {s: plugin.Sampling{AllowedTokens: []int32{4, 0}}, mask: []uint32{0b11110}, want: 4},
		"a bias makes a tie":               {s: plugin.Sampling{LogitBias: map[int32]float32{0: 2}}, want: 0},
		"a bias does not lift a bar":       {s: plugin.Sampling{LogitBias: map[int32]float32{0: 100}}, mask: []uint32{0b11110}, want: 1},
		"a bias of -Inf bars":              {s: plugin.Sampling{LogitBias: map[int32]float32{1: -inf}}, want: 3},
		"min tokens bars stops":            {s: plugin.Sampling{MinTokens: 2, StopTokens: []int32{1, 3}}, prompt: []int32{0, 0}, output: []int32{0}, want: 2},
		"min tokens reached":               {s: plugin.Sampling{MinTokens: 2, StopTokens: []int32{1, 3}}, output: []int32{0, 0}, want: 1},
		"repetition counts the prompt":     {s: plugin.Sampling{RepetitionPenalty: 1.5}, prompt: []int32{1}, output: []int32{3}, want: 2},
		"repetition applies once":          {s: plugin.Sampling{RepetitionPenalty: 1.1}, output: []int32{1, 1, 1, 3, 3}, want: 1},
		"repetition multiplies a negative": {logits: []float32{-1, -1.5}, s: plugin.Sampling{RepetitionPenalty: 2}, prompt: []int32{0}, want: 1},
		"presence ignores the prompt":      {s: plugin.Sampling{PresencePenalty: 2}, prompt: []int32{1}, want: 1},
		"presence applies once":            {s: plugin.Sampling{PresencePenalty: 0.3}, output: []int32{1, 1, 3, 3}, want: 1},
		"frequency applies each time":      {s: plugin.Sampling{FrequencyPenalty: 0.3}, output: []int32{1, 1, 3, 3}, want: 2},
		// (1+4)/2 < 3, whereas 1/2+4 > 3.
		"bias comes before the penalties": {s: plugin.Sampling{LogitBias: map[int32]float32{0: 4}, RepetitionPenalty: 2}, prompt: []int32{0}, want: 1},
		"overflow saturates":              {s: plugin.Sampling{RepetitionPenalty: 1e-44, Temperature: 1}, prompt: []int32{2}, want: 2},
	} {
		t.Run(name, func(t *testing.T) {
			if c.logits == nil {
				c.logits = logits
			}
			got, err := pick(c.logits, c.s, c.prompt, c.output, c.mask)
			require.NoError(t, err)
			assert.Equal(t, c.want, got)
		})
	}
}

func TestUnusableLogitsAreAnError(t *testing.T) {
	for _, s := range []plugin.Sampling{{}, {Temperature: 1, TopP: 0.5}} {
		for at := range 19 {
			for _, bad := range []float32{nan, inf} {
				logits := normalLogits(1, 19, 1)
				logits[at] = bad
				_, err := pick(logits, s, nil, nil, []uint32{^(1 << at)})
				assert.ErrorContains(t, err, "a logit of", "%v at %d, though masked", bad, at)
				_, err = New(19).Score(logits, 0, 0, nil)
				assert.ErrorContains(t, err, "a logit of")
			}
		}
		_, err := pick([]float32{-inf, -inf}, s, nil, nil, nil)
		assert.ErrorIs(t, err, errNoToken)
		_, err = pick([]float32{1, -inf}, s, nil, nil, []uint32{0b10})
		assert.ErrorIs(t, err, errNoToken)
	}
}

func TestFiltersKeepTheRightTokens(t *testing.T) {
	var logits []float32
	for _, p := range []float64{0.1, 0.4, 0, 0.2, 0.2, 0.06, 0.04} {
		logits = append(logits, float32(math.Log(p)))
	}
	for name, c := range map[string]struct {
		s    plugin.Sampling
		want []int
	}{
		"none":                        {plugin.Sampling{Temperature: 1}, []int{0, 1, 3, 4, 5, 6}},
		"top-k splits a tie by id":    {plugin.Sampling{Temperature: 1, TopK: 2}, []int{1, 3}},
		"huge top-k":                  {plugin.Sampling{Temperature: 1, TopK: math.MaxInt}, []int{0, 1, 3, 4, 5, 6}},
		"top-p includes the crossing": {plugin.Sampling{Temperature: 1, TopP: 0.61}, []int{1, 3, 4}},
		"tiny top-p":                  {plugin.Sampling{Temperature: 1, TopP: 1e-45}, []int{1}},
		"top-p is of top-k's tokens":  {plugin.Sampling{Temperature: 1, TopK: 3, TopP: 0.7}, []int{1, 3}},
		"min-p":                       {plugin.Sampling{Temperature: 1, MinP: 0.2}, []int{0, 1, 3, 4}},
		"min-p includes its bound":    {plugin.Sampling{Temperature: 1, MinP: 0.5}, []int{1, 3, 4}},
		"min-p of 1":                  {plugin.Sampling{Temperature: 1, MinP: 1}, []int{1}},
		"min-p follows temperature":   {plugin.Sampling{Temperature: 0.5, MinP: 0.2}, []int{1, 3, 4}},
		"tiny temperature":            {plugin.Sampling{Temperature: 1e-45}, []int{1}},
		"huge temperature":            {plugin.Sampling{Temperature: math.MaxFloat32}, []int{0, 1, 3, 4, 5, 6}},
		"huge temperature with top-k": {plugin.Sampling{Temperature: math.MaxFloat32, TopK: 4}, []int{0, 1, 3, 4}},
	} {
		t.Run(name, func(t *testing.T) {
			var got []int
			for token, n := range histogramOf(t, logits, c.s, 200) {
				if n > 0 {
					got = append(got, token)
				}
			}
			assert.Equal(t, c.want, got)
		})
	}
}

func TestTheEndsOfTheRandomRangeStayWithinTheFilters(t *testing.T) {
	logits := []float32{-inf, 1, 3, -200, 2, -inf}
	for topK, last := range map[int]int32{0: 1, 2: 4, 6: 1} {
		s, c := New(6), NewControls(&plugin.Sampling{Temperature: 1, TopK: topK}, 0, 6)
		assert.Equal(t, int32(2), s.draw(logits, 3, c, 0))
		assert.Equal(t, last, s.draw(logits, 3, c, math.MaxUint64))
	}
}

// drawable reports whether inverting the naive distribution at u gives token, to
// within the precision of the fixed-point weights.
func drawable(logits []float32, s plugin.Sampling, u float64, token int32) bool {
	const precision = 4e-5
	order := naiveOrder(logits)
	place := slices.Index(order, token)
	for _, slack := range []float64{0, -precision, precision} {
		p, below := naiveDistribution(logits, order, s, slack), 0.0
		if place >= len(p) {
			continue
		}
		for _, w := range p[:place] {
			below += w
		}
		if below-precision <= u && u <= below+p[place]+precision {
			return true
		}
	}
	return false
}

func drawLogits(t *rapid.T) []float32 {
	logits := normalLogits(rapid.Uint64().Draw(t, "logits"), rapid.SampledFrom([]int{1, 2, 31, 32, 33, 100, 700}).Draw(t, "vocab"),
		rapid.SampledFrom([]float64{0, 1e-4, 1, 4, 50}).Draw(t, "deviation"))
	if rapid.Bool().Draw(t, "ties") {
		for i, v := range logits {
			logits[i] = float32(math.Round(float64(v)))
		}
	}
	for _, i := range rapid.SliceOfN(rapid.IntRange(0, len(logits)-1), 0, min(3, len(logits)-1)).Draw(t, "impossible") {
		logits[i] = -inf
	}
	return logits
}

func TestPickMatchesNaiveModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		logits := drawLogits(t)
		oneOf := func(name string, values ...float32) float32 { return rapid.SampledFrom(values).Draw(t, name) }
		token := rapid.Int32Range(0, int32(len(logits)-1))
		s := plugin.Sampling{
			Temperature:       oneOf("temperature", 0.7, 1, 0, 1e-30, 0.01, 5, 1e6),
			TopK:              rapid.SampledFrom([]int{0, 0, 1, 2, 20, 500, 1 << 40}).Draw(t, "top-k"),
			TopP:              oneOf("top-p", 0, 0.01, 0.5, 0.9, 0.999, 1),
			MinP:              oneOf("min-p", 0, 0, 0.001, 0.3),
			RepetitionPenalty: oneOf("repetition", 0, 1, 0.5, 1.3),
			FrequencyPenalty:  oneOf("frequency", 0, -0.5, 1),
			PresencePenalty:   oneOf("presence", 0, -2, 0.25),
			LogitBias:         rapid.MapOfN(token, rapid.Float32Range(-8, 8), 0, 3).Draw(t, "bias"),
			MinTokens:         rapid.IntRange(0, 4).Draw(t, "min tokens"),
			StopTokens:        rapid.SliceOfN(token, 0, 3).Draw(t, "stops"),
			Seed:              rapid.Uint64().Draw(t, "seed"),
			Logprobs:          rapid.Bool().Draw(t, "logprobs"),
		}
		var mask []uint32
		switch rapid.IntRange(0, 3).Draw(t, "restriction") {
		case 2:
			s.AllowedTokens = rapid.SliceOfN(token, 1, 20).Draw(t, "allowed")
		case 3:
			mask = rapid.SliceOfN(rapid.Uint32(), MaskWords(len(logits)), MaskWords(len(logits))).Draw(t, "mask")
		}
		require.NoError(t, Check(&s, len(logits)))
		prompt := rapid.SliceOfN(token, 1, 5).Draw(t, "prompt")
		sampler, c := New(len(logits)), NewControls(&s, len(prompt), len(logits))
		var output []int32
		for i := range 8 {
			if i == 5 {
				output = output[:2]
				c.Rewind()
			}
			adjusted, row := naiveAdjust(logits, s, prompt, output, mask), slices.Clone(logits)
			got, err := sampler.Pick(row, c, slices.Concat(prompt, output), mask)
			if slices.Max(adjusted) == -inf {
				require.ErrorIs(t, err, errNoToken)
				return
			}
			require.NoError(t, err)
			if s.Temperature == 0 {
				require.Equal(t, naiveOrder(adjusted)[0], got)
			} else {
				u := float64(random(s.Seed, 0, len(prompt)+len(output))) / (1 << 64)
				require.True(t, drawable(adjusted, s, u, got), "token %d at %v", got, u)
			}
			require.True(t, !s.Logprobs || slices.Equal(logits, row), "logprobs need the logits unchanged")
			output = append(output, got)
		}
	})
}

func TestFullVocabularyMatchesNaiveModel(t *testing.T) {
	const vocab = 49152
	sampler := New(vocab)
	for name, logits := range map[string][]float32{"realistic": realisticLogits(1, vocab), "flat": make([]float32, vocab)} {
		order := naiveOrder(logits)
		for _, s := range []plugin.Sampling{{Temperature: 0.7, TopP: 0.9}, {Temperature: 3, TopK: 30000, TopP: 0.71234}} {
			p, c := naiveDistribution(logits, order, s, 0), NewControls(&s, 0, vocab)
			below := 0.0
			for place := range p {
				if place%(len(p)/5+1) == 0 {
					got := sampler.draw(logits, logits[order[0]], c, uint64((below+p[place]/2)*(1<<64)))
					assert.Equal(t, order[place], got, "%s, temperature %v, place %d", name, s.Temperature, place)
				}
				below += p[place]
			}
		}
	}
}

func TestPicksFollowTheDistribution(t *testing.T) {
	const draws = 6000
	logits := normalLogits(3, 40, 1)
	order := naiveOrder(logits)
	for _, s := range []plugin.Sampling{
		{Temperature: 1.5, Seed: 0},
		{Temperature: 0.7, TopP: 0.9, Seed: 1},
		{Temperature: 2, TopK: 12, MinP: 0.3, Seed: 1, SampleIndex: 1},
	} {
		p, counts := naiveDistribution(logits, order, s, 0), histogramOf(t, logits, s, draws)
		chiSquare, kept := 0.0, 0
		for place, share := range p {
			n := counts[order[place]]
			chiSquare += math.Pow(float64(n)-draws*share, 2) / (draws * share)
			kept += n
		}
		// The Wilson–Hilferty approximation of the 99.9th percentile.
		df := float64(len(p) - 1)
		assert.Less(t, chiSquare, df*math.Pow(1-2/(9*df)+3.09*math.Sqrt(2/(9*df)), 3), "%+v", s)
		assert.Equal(t, draws, kept)
	}
}

func TestRandomNumbersAreIndependentInEachArgument(t *testing.T) {
	// The first outputs of the published SplitMix64 from seed 0.
	assert.Equal(t, []uint64{0xe220a8397b1dcdaf, 0x6e789e6aa1b965f4}, []uint64{splitMix(0, 0), splitMix(0, 1)})

	for name, at := range map[string]func(i int) uint64{
		"seed":         func(i int) uint64 { return random(uint64(i), 0, 5) },
		"sample index": func(i int) uint64 { return random(31, i, 5) },
		"position":     func(i int) uint64 { return random(31, 0, i) },
		"diagonal":     func(i int) uint64 { return random(uint64(i), 0, 20000-i) },
	} {
		var pairs [64]float64
		for i := range 6400 {
			pairs[at(2*i)>>61<<3|at(2*i+1)>>61]++
		}
		chiSquare := 0.0
		for _, n := range pairs {
			chiSquare += (n - 100) * (n - 100) / 100
		}
		assert.Less(t, chiSquare, 103.4, name) // The 99.9th percentile at 63 degrees of freedom.
	}
}

func TestScoreMatchesNaiveModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		logits := drawLogits(t)
		token := rapid.Int32Range(0, int32(len(logits)-1)).Draw(t, "token")
		top := rapid.SampledFrom([]int{0, 1, 5, 20, 1000}).Draw(t, "top")
		got, err := New(len(logits)).Score(logits, token, top, nil)
		require.NoError(t, err)

		order, total := naiveOrder(logits), 0.0
		for _, v := range logits {
			total += math.Exp(float64(v))
		}
		want := append([]int32{token}, order[:min(top, len(order))]...)
		require.Len(t, got.Top, len(want)-1)
		require.Equal(t, slices.Index(order, token)+1, got.Rank)
		for i, score := range append([]plugin.TokenLogprob{got.TokenLogprob}, got.Top...) {
			require.Equal(t, want[i], score.Token)
			if logprob := float64(logits[want[i]]) - math.Log(total); math.IsInf(logprob, -1) {
				require.Equal(t, -inf, score.Logprob)
			} else {
				require.InDelta(t, logprob, score.Logprob, 2e-5-logprob*0x1p-24)
			}
		}
	})
}

func TestCheckNamesTheBadSetting(t *testing.T) {
	for _, c := range []struct {
		s    plugin.Sampling
		want string
	}{
		{plugin.Sampling{Temperature: nan}, "temperature is NaN"},
		{plugin.Sampling{Temperature: inf}, "temperature is +Inf"},
		{plugin.Sampling{Temperature: -1}, "temperature is -1"},
		{plugin.Sampling{TopK: -2}, "top_k is -2"},
		{plugin.Sampling{TopP: 1.5}, "top_p is 1.5"},
		{plugin.Sampling{MinP: nan}, "min_p is NaN"},
		{plugin.Sampling{RepetitionPenalty: -1}, "repetition_penalty is -1"},
		{plugin.Sampling{FrequencyPenalty: -inf}, "frequency_penalty is -Inf"},
		{plugin.Sampling{PresencePenalty: nan}, "presence_penalty is NaN"},
		{plugin.Sampling{MinTokens: -1}, "min_tokens is -1"},
		{plugin.Sampling{SampleIndex: -1}, "sample index is -1"},
		{plugin.Sampling{TopLogprobs: -1}, "top_logprobs is -1"},
		{plugin.Sampling{TopPromptLogprobs: -1}, "prompt_logprobs is -1"},
		{plugin.Sampling{LogitBias: map[int32]float32{512: 1}}, "token 512 in logit_bias"},
		{plugin.Sampling{LogitBias: map[int32]float32{5: nan}}, "logit_bias is NaN for token 5"},
		{plugin.Sampling{LogitBias: map[int32]float32{5: inf}}, "logit_bias is +Inf for token 5"},
		{plugin.Sampling{AllowedTokens: []int32{3, -1}}, "token -1 in allowed_token_ids"},
		{plugin.Sampling{StopTokens: []int32{512}}, "token 512 in stop_token_ids"},
	} {
		assert.ErrorContains(t, Check(&c.s, 512), c.want)
	}
}
