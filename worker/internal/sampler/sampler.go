// Package sampler picks tokens from logits and scores them.
//
// A pick is a pure function of the logits, the settings and the request's
// tokens: there is no generator to rewind, sums are in integers, and ties go to
// the lowest id. Its time is linear in the vocabulary, which is never sorted.
package sampler

import (
	"errors"
	"fmt"
	"math"
	"math/bits"

	"github.com/belay-engine/belay/plugin"
)

var errNoToken = errors.New("no token is left to pick: each one is barred or has a logit of -Inf")

// Sampler holds the scratch memory for one vocabulary. It is for one goroutine.
type Sampler struct {
	dist      distribution
	adjusted  []float32
	keys      []uint64
	shortlist shortlist
}

// New returns a sampler for rows of vocabSize logits.
func New(vocabSize int) *Sampler {
	return &Sampler{dist: newDistribution(vocabSize), adjusted: make([]float32, vocabSize)}
}

// MaskWords returns the length of a bit set over the vocabulary.
func MaskWords(vocabSize int) int { return (vocabSize + 31) / 32 }

// Pick returns the token that follows tokens, which are a request's prompt and
// its output so far. The mask, unless nil, has a bit set for each allowed token.
// An error concerns this request alone. Pick may overwrite logits, unless the
// request asks for logprobs.
func (s *Sampler) Pick(logits []float32, c *Controls, tokens []int32, mask []uint32) (int32, error) {
	best, err := argmax(logits)
	if err != nil {
		return 0, err
	}
	if mask != nil || c.adjusts(len(tokens)) {
		if c.logprobs {
			copy(s.adjusted, logits)
			logits = s.adjusted
		}
		if best, err = c.adjust(logits, best, tokens, mask); err != nil {
			return 0, err
		}
	}
	if c.greedy() {
		return best, nil
	}
	return s.draw(logits, logits[best], c, random(c.seed, c.sampleIndex, len(tokens)+c.shift)), nil
}

// draw inverts the distribution function, with tokens in order of falling logit,
// at u/2⁶⁴. Each filter keeps a prefix of that order, so it only lowers the total.
func (s *Sampler) draw(logits []float32, highest float32, c *Controls, u uint64) int32 {
	total := s.dist.weigh(logits, highest, c.temperature, c.minP)
	if c.topK > 0 {
		_, total = s.dist.reach(tally{weight: total, count: c.topK})
	}
	if c.topP > 0 && c.topP < 1 {
		_, total = s.dist.reach(tally{weight: share(c.topP, total), count: math.MaxInt})
	}
	below, _ := bits.Mul64(u, total)
	token, _ := s.dist.reach(tally{weight: below + 1, count: math.MaxInt})
	return token
}

// share returns the weight that top-p has to reach.
func share(topP float32, total uint64) uint64 {
	return min(uint64(math.Ceil(float64(topP)*float64(total))), total)
}

// Score returns the logprob and rank of token, and the top likeliest tokens,
// which it stores in the spare capacity of buf if they fit. Logprobs are within
// 2e-5 of exact, before rounding to float32.
func (s *Sampler) Score(logits []float32, token int32, top int, buf []plugin.TokenLogprob) (plugin.Logprobs, error) {
	best, err := argmax(logits)
	if err != nil {
		return plugin.Logprobs{}, err
	}
	highest := logits[best]
	logTotal := math.Log(float64(s.dist.weigh(logits, highest, 1, 0)) / fullWeight)
	score := func(t int32) plugin.TokenLogprob {
		return plugin.TokenLogprob{Token: t, Logprob: float32(float64(logits[t]) - float64(highest) - logTotal)}
	}
	result := plugin.Logprobs{TokenLogprob: score(token), Rank: 1}
	if token != best {
		result.Rank = rank(logits, token)
	}
	if top > 0 {
		result.Top = buf[len(buf):]
		s.keys = likeliest(s.keys[:0], logits, top)
		for _, key := range s.keys {
			result.Top = append(result.Top, score(tokenOf(key)))
		}
	}
	return result, nil
}

// argmax returns the first highest logit's token, if the row can be sampled.
func argmax(logits []float32) (int32, error) {
	best, highest := -1, float32(math.Inf(-1))
	for i := 0; ; i++ {
		if i += skipAtMost(logits[i:], highest); i == len(logits) {
			break
		}
		best, highest = i, logits[i]
		if !(highest <= math.MaxFloat32) {
			return 0, fmt.Errorf("the model gave token %d a logit of %v; if it overflows in this type, try a wider --dtype", i, highest)
		}
	}
	if best < 0 {
		return 0, errNoToken
	}
	return int32(best), nil
}

// skipAtMost counts the leading values that are at most limit, which NaN is not.
func skipAtMost(values []float32, limit float32) int {
	i := 0
	for ; i < len(values)-7; i += 8 {
		v := values[i : i+8 : i+8]
		if v[0] <= limit && v[1] <= limit && v[2] <= limit && v[3] <= limit &&
			v[4] <= limit && v[5] <= limit && v[6] <= limit && v[7] <= limit {
			continue
		}
		break
	}
	for i < len(values) && values[i] <= limit {
		i++
	}
	return i
}

// random returns 64 uniform bits. Each argument picks an output of a SplitMix64
// generator, and that output seeds the next.
func random(seed uint64, sampleIndex, position int) uint64 {
	return splitMix(splitMix(splitMix(seed, 0), sampleIndex), position)
}

// splitMix returns output n, from 0, of SplitMix64 with the given seed.
func splitMix(seed uint64, n int) uint64 {
	z := seed + uint64(n+1)*0x9e3779b97f4a7c15
	z = (z ^ z>>30) * 0xbf58476d1ce4e5b9
	z = (z ^ z>>27) * 0x94d049bb133111eb
	return z ^ z>>31
}
