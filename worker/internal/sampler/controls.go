package sampler

import (
	"fmt"
	"math"
	"math/bits"
	"slices"

	"github.com/belay-engine/belay/plugin"
)

// Check reports the first setting that has no meaning for the vocabulary.
func Check(s *plugin.Sampling, vocabSize int) error {
	const most = math.MaxFloat32
	for _, f := range [...]struct {
		name, want       string
		value, low, high float32
	}{
		{"temperature", "finite and at least 0", s.Temperature, 0, most},
		{"top_p", "from 0 to 1", s.TopP, 0, 1},
		{"min_p", "from 0 to 1", s.MinP, 0, 1},
		{"repetition_penalty", "finite and at least 0", s.RepetitionPenalty, 0, most},
		{"frequency_penalty", "finite", s.FrequencyPenalty, -most, most},
		{"presence_penalty", "finite", s.PresencePenalty, -most, most},
	} {
		if !(f.value >= f.low && f.value <= f.high) {
			return fmt.Errorf("%s is %v, but must be %s", f.name, f.value, f.want)
		}
	}
	for _, f := range [...]struct {
		name  string
		value int
	}{
		{"top_k", s.TopK}, {"min_tokens", s.MinTokens}, {"the sample index", s.SampleIndex},
		{"top_logprobs", s.TopLogprobs}, {"prompt_logprobs", s.TopPromptLogprobs},
	} {
		if f.value < 0 {
			return fmt.Errorf("%s is %d, but must be at least 0", f.name, f.value)
		}
	}
	for token, bias := range s.LogitBias {
		if err := CheckTokens("logit_bias", []int32{token}, vocabSize); err != nil {
			return err
		}
		if !(bias <= most) {
			return fmt.Errorf("logit_bias is %v for token %d, but must be finite or -Inf", bias, token)
		}
	}
	if err := CheckTokens("allowed_token_ids", s.AllowedTokens, vocabSize); err != nil {
		return err
	}
	return CheckTokens("stop_token_ids", s.StopTokens, vocabSize)
}

// CheckTokens reports the first id in the named list that is not in the vocabulary.
func CheckTokens(name string, tokens []int32, vocabSize int) error {
	for _, token := range tokens {
		if token < 0 || int(token) >= vocabSize {
			return fmt.Errorf("token %d in %s is outside the vocabulary of %d", token, name, vocabSize)
		}
	}
	return nil
}

// Controls holds one request's settings in the form that [Sampler.Pick] uses.
type Controls struct {
	shift                   int
	temperature, topP, minP float32
	topK                    int
	seed                    uint64
	sampleIndex             int
	logprobs                bool

	allowed []uint32
	biases  []bias
	// stopTokens are barred while the output is shorter than minTokens.
	stopTokens           []int32
	numPrompt, minTokens int
	penalties            *penalties
}

type bias struct {
	token int32
	value float32
}

// NewControls copies settings that passed [Check], for a prompt of numPrompt tokens.
func NewControls(s *plugin.Sampling, numPrompt, vocabSize int) *Controls {
	c := &Controls{
		temperature: s.Temperature, topP: s.TopP, minP: s.MinP, topK: s.TopK,
		seed: s.Seed, sampleIndex: s.SampleIndex, logprobs: s.Logprobs,
		stopTokens: slices.Clone(s.StopTokens), numPrompt: numPrompt, minTokens: s.MinTokens,
		penalties: newPenalties(s),
	}
	if len(s.AllowedTokens) > 0 {
		c.allowed = make([]uint32, MaskWords(vocabSize))
		for _, token := range s.AllowedTokens {
			c.allowed[token/32] |= 1 << (token % 32)
		}
	}
	for token, value := range s.LogitBias {
		c.biases = append(c.biases, bias{token, value})
	}
	return c
}

// Shift gives each position the random number of that many later, for a drafter whose
// tokens start later than its target's.
func (c *Controls) Shift(positions int) { c.shift = positions }

// Rewind must be called when the request drops tokens that a pick has seen.
func (c *Controls) Rewind() {
	if c.penalties != nil {
		c.penalties.reset()
	}
}

func (c *Controls) greedy() bool { return c.temperature == 0 || c.topK == 1 }

func (c *Controls) barsStops(position int) bool { return position-c.numPrompt < c.minTokens }

func (c *Controls) adjusts(position int) bool {
	return c.allowed != nil || c.biases != nil || c.penalties != nil || c.barsStops(position)
}

// adjust applies the controls that come before the temperature to logits, whose
// argmax is best, and returns the new argmax.
func (c *Controls) adjust(logits []float32, best int32, tokens []int32, mask []uint32) (int32, error) {
	r := row{logits: logits, best: best, highest: logits[best]}
	r.keep(mask)
	r.keep(c.allowed)
	for _, b := range c.biases {
		r.set(b.token, float64(logits[b.token])+float64(b.value))
	}
	if c.barsStops(len(tokens)) {
		for _, token := range c.stopTokens {
			r.set(token, math.Inf(-1))
		}
	}
	if c.penalties != nil {
		c.penalties.count(tokens, c.numPrompt)
		c.penalties.apply(&r)
	}
	if logits[r.best] != r.highest {
		return argmax(logits)
	}
	return r.best, nil
}

// row edits logits and follows their argmax, so that the vocabulary is scanned
// again only if the best token has been lowered from highest.
type row struct {
	logits  []float32
	best    int32
	highest float32
}

// set saturates a finite value, so that no setting makes a logit infinite.
func (r *row) set(token int32, value float64) {
	if !math.IsInf(value, -1) {
		value = max(-math.MaxFloat32, min(value, math.MaxFloat32))
	}
	logit := float32(value)
	r.logits[token] = logit
	if logit > r.highest || logit == r.highest && token < r.best {
		r.best, r.highest = token, logit
	}
}

// keep bars the tokens whose bit in mask is clear.
func (r *row) keep(mask []uint32) {
	barred := float32(math.Inf(-1))
	for w, word := range mask {
		logits := r.logits[w*32 : min(w*32+32, len(r.logits))]
		for rest := ^word << (32 - len(logits)) >> (32 - len(logits)); rest != 0; rest &= rest - 1 {
			logits[bits.TrailingZeros32(rest)] = barred
		}
	}
}
