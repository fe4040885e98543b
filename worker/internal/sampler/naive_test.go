package sampler

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/belay-engine/belay/plugin"
)

// The functions here follow the text of plugin.Sampling, by sorting in float64.

func naiveAdjust(logits []float32, s plugin.Sampling, prompt, output []int32, mask []uint32) []float32 {
	adjusted := make([]float32, len(logits))
	for i, logit := range logits {
		token := int32(i)
		x := float64(logit + s.LogitBias[token])
		times := 0
		for _, t := range output {
			if t == token {
				times++
			}
		}
		if r := float64(s.RepetitionPenalty); r != 0 && (times > 0 || slices.Contains(prompt, token)) {
			if x > 0 {
				x /= r
			} else {
				x *= r
			}
		}
		if times > 0 {
			x -= float64(s.FrequencyPenalty)*float64(times) + float64(s.PresencePenalty)
		}
		if mask != nil && mask[i/32]>>(i%32)&1 == 0 ||
			len(s.AllowedTokens) > 0 && !slices.Contains(s.AllowedTokens, token) ||
			len(output) < s.MinTokens && slices.Contains(s.StopTokens, token) {
			x = math.Inf(-1)
		}
		adjusted[i] = float32(x)
	}
	return adjusted
}

func naiveOrder(logits []float32) []int32 {
	order := make([]int32, len(logits))
	for i := range order {
		order[i] = int32(i)
	}
	slices.SortStableFunc(order, func(a, b int32) int { return cmp.Compare(logits[b], logits[a]) })
	return order
}

// naiveDistribution returns the probability of each token that is kept, in order.
// The slack moves the thresholds of min-p and top-p by that share.
func naiveDistribution(logits []float32, order []int32, s plugin.Sampling, slack float64) []float64 {
	var weights []float64
	for _, token := range order {
		w := math.Exp((float64(logits[token]) - float64(logits[order[0]])) / float64(s.Temperature))
		if w == 0 || w < min(float64(s.MinP)*(1+slack), 1) || len(weights) == s.TopK && s.TopK > 0 {
			break
		}
		weights = append(weights, w)
	}
	normalise(weights)
	if s.TopP > 0 && s.TopP < 1 {
		n, sum := 0, 0.0
		for ; n < len(weights) && sum < float64(s.TopP)*(1+slack); n++ {
			sum += weights[n]
		}
		weights = weights[:n]
		normalise(weights)
	}
	return weights
}

func normalise(weights []float64) {
	total := 0.0
	for _, w := range weights {
		total += w
	}
	for i := range weights {
		weights[i] /= total
	}
}

func normalLogits(seed uint64, n int, deviation float64) []float32 {
	rng := rand.New(rand.NewPCG(seed, 1))
	logits := make([]float32, n)
	for i := range logits {
		logits[i] = float32(rng.NormFloat64() * deviation)
	}
	return logits
}

// realisticLogits resembles a language model's row: a wide normal bulk, and a
// head of a few hundred tokens whose probabilities follow a power law.
func realisticLogits(seed uint64, n int) []float32 {
	logits := normalLogits(seed, n, 2.5)
	rng := rand.New(rand.NewPCG(seed, 2))
	for place := range 300 {
		logits[rng.IntN(n)] = float32(17 - 1.3*math.Log(float64(place+1)))
	}
	return logits
}
