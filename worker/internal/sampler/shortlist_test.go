package sampler

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// selectLikeliest plays a device that breaks ties the wrong way: highest id first.
func selectLikeliest(logits []float32, n int, temperature float32) (s device.Selection) {
	sum := 0.0
	for token, logit := range logits {
		s.Tokens, sum = append(s.Tokens, int32(token)), sum+math.Exp(float64(logit)/float64(temperature))
	}
	slices.SortFunc(s.Tokens, func(a, b int32) int { return cmp.Or(cmp.Compare(logits[b], logits[a]), cmp.Compare(b, a)) })
	s.Tokens, s.LogSum = s.Tokens[:n], float32(math.Log(sum))
	for _, token := range s.Tokens {
		s.Logits = append(s.Logits, logits[token])
	}
	return s
}

func TestAShortlistGivesTheWholeRowsTokenOrNone(t *testing.T) {
	const vocab, draws = 200, 300
	rng, sampler := rand.New(rand.NewPCG(1, 2)), New(vocab)
	logits, tokens := make([]float32, vocab), make([]int32, draws)
	for i := range logits {
		logits[i] = float32(math.Round(rng.NormFloat64()*8)) / 4 // Many ties.
	}
	logits[7] = -inf
	for name, c := range map[string]struct {
		plugin.Sampling
		listed int
		// least and most bound the share of the draws that the list decides.
		least, most float64
	}{
		"top-k within the list": {plugin.Sampling{Temperature: 1, TopK: 10, TopP: 0.9}, 32, 1, 1},
		"top-k past the list":   {plugin.Sampling{Temperature: 1, TopK: 34}, 32, 0.3, 0.99},
		"top-p within the list": {plugin.Sampling{Temperature: 0.7, TopP: 0.8}, 32, 1, 1},
		"top-p past the list":   {plugin.Sampling{Temperature: 1.5, TopP: 0.95}, 32, 0.3, 0.9},
		"min-p within the list": {plugin.Sampling{Temperature: 1, MinP: 0.2}, 32, 1, 1},
		"min-p past the list":   {plugin.Sampling{Temperature: 1, MinP: 0.001}, 32, 0, 0.9},
		"no filter":             {plugin.Sampling{Temperature: 1}, 32, 0.6, 0.99},
		"cold":                  {plugin.Sampling{Temperature: 0.01}, 32, 1, 1},
		"a list of one":         {plugin.Sampling{Temperature: 1}, 1, 0, 0},
		"a list of every token": {plugin.Sampling{Temperature: 3, TopK: 1000}, vocab, 1, 1},
	} {
		t.Run(name, func(t *testing.T) {
			controls, selected := NewControls(&c.Sampling, 1, vocab), selectLikeliest(logits, c.listed, c.Temperature)
			decided := 0.0
			for position := range draws {
				if got, ok := sampler.PickFrom(selected, controls, position); ok {
					want, err := sampler.Pick(logits, controls, tokens[:position], nil)
					require.NoError(t, err)
					require.Equal(t, want, got, "position %d", position)
					decided++
				}
			}
			assert.GreaterOrEqual(t, decided/draws, c.least)
			assert.LessOrEqual(t, decided/draws, c.most)
		})
	}
}

func TestADoubtfulSelectionDecidesNothing(t *testing.T) {
	for name, s := range map[string]device.Selection{
		"NaN":            {Tokens: []int32{1, 2}, Logits: []float32{0, -99}, LogSum: nan},
		"+Inf":           {Tokens: []int32{1, 2}, Logits: []float32{0, -99}, LogSum: inf},
		"only -Inf":      {Tokens: []int32{1, 2}, Logits: []float32{-inf, -inf}, LogSum: -inf},
		"negative token": {Tokens: []int32{-1, 2}, Logits: []float32{0, -99}},
		"large token":    {Tokens: []int32{5, 2}, Logits: []float32{0, -99}},
		"empty":          {},
	} {
		for _, temperature := range []float32{0, 1} {
			_, ok := New(5).PickFrom(s, NewControls(&plugin.Sampling{Temperature: temperature}, 1, 5), 1)
			assert.False(t, ok, "%s at temperature %v", name, temperature)
		}
	}
}

func TestOnlyEditsAndLogprobsWantTheWholeRow(t *testing.T) {
	for _, c := range []struct {
		plugin.Sampling
		masked bool
		want   device.WantKind
	}{
		{want: device.WantBest},
		{Sampling: plugin.Sampling{Temperature: 1, TopK: 1}, want: device.WantBest},
		{Sampling: plugin.Sampling{MinTokens: 2}, want: device.WantBest},
		{Sampling: plugin.Sampling{Temperature: 1, TopP: 0.9}, want: device.WantLikeliest},
		{masked: true, want: device.WantRow},
		{Sampling: plugin.Sampling{MinTokens: 3}, want: device.WantRow},
		{Sampling: plugin.Sampling{Logprobs: true}, want: device.WantRow},
		{Sampling: plugin.Sampling{PresencePenalty: 1}, want: device.WantRow},
		{Sampling: plugin.Sampling{AllowedTokens: []int32{1}}, want: device.WantRow},
		{Sampling: plugin.Sampling{LogitBias: map[int32]float32{1: 1}}, want: device.WantRow},
	} {
		assert.Equal(t, c.want, NewControls(&c.Sampling, 4, 5).Want(6, c.masked).Kind, "%+v", c)
	}
}
