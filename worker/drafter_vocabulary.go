package worker

import (
	"cmp"
	"maps"
	"slices"

	"github.com/belay-engine/belay/plugin"
)

// vocabulary translates between a target's tokens and its drafter's. The drafter embeds the
// target's ids, though padding may give it fewer. It picks among the outputs of its own head.
type vocabulary struct {
	embedded, outputs int
	// tokens holds the target's token for each output of a reduced head, and outputOf the
	// reverse. Both are nil if an output is its token.
	tokens   []int32
	outputOf map[int32]int32
}

func newVocabulary(drafter *runner) *vocabulary {
	v := &vocabulary{embedded: drafter.shape.VocabSize, outputs: cmp.Or(drafter.shape.LogitsSize, drafter.shape.VocabSize), tokens: drafter.model.Vocabulary()}
	if v.tokens != nil {
		v.outputOf = make(map[int32]int32, len(v.tokens))
	}
	for output, token := range v.tokens {
		v.outputOf[token] = int32(output)
	}
	return v
}

func (v *vocabulary) toTarget(output int32) int32 {
	if v.tokens == nil {
		return output
	}
	return v.tokens[output]
}

func (v *vocabulary) toOutput(token int32) (int32, bool) {
	if v.tokens == nil {
		return token, int(token) < v.outputs
	}
	output, ok := v.outputOf[token]
	return output, ok
}

// embeddable returns the tokens, or a copy in which 0 stands for each that the drafter lacks.
func (v *vocabulary) embeddable(tokens []int32) []int32 {
	if !slices.ContainsFunc(tokens, func(token int32) bool { return int(token) >= v.embedded }) {
		return tokens
	}
	tokens = slices.Clone(tokens)
	for i, token := range tokens {
		if int(token) >= v.embedded {
			tokens[i] = 0
		}
	}
	return tokens
}

// sampling returns a request's controls for the drafter's head. It goes without penalties,
// which would have to count the request's tokens again after every rejected draft.
func (v *vocabulary) sampling(s plugin.Sampling) plugin.Sampling {
	outputs := func(tokens []int32) (list []int32) {
		for _, token := range tokens {
			if output, ok := v.toOutput(token); ok {
				list = append(list, output)
			}
		}
		return list
	}
	s.Logprobs, s.TopLogprobs, s.PromptLogprobs, s.TopPromptLogprobs = false, 0, false, 0
	s.AllowedTokens, s.StopTokens, s.TopK = outputs(s.AllowedTokens), outputs(s.StopTokens), min(s.TopK, v.outputs)
	biases := s.LogitBias
	s.LogitBias = maps.Clone(biases)
	clear(s.LogitBias)
	for token, bias := range biases {
		if output, ok := v.toOutput(token); ok {
			s.LogitBias[output] = bias
		}
	}
	s.RepetitionPenalty, s.FrequencyPenalty, s.PresencePenalty = 0, 0, 0
	return s
}
