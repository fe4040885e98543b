package conformance

import (
	"fmt"
	"math"
	"slices"
)

// barrier names the control that bars a request's next token, if one does.
func (r *request) barrier(token int32) string {
	s := &r.sampling
	switch {
	case r.grammar != nil && !r.grammar(len(r.tokens), token):
		return "the grammar mask"
	case len(s.AllowedTokens) > 0 && !slices.Contains(s.AllowedTokens, token):
		return "AllowedTokens"
	case len(r.output()) < s.MinTokens && slices.Contains(s.StopTokens, token):
		return "MinTokens"
	}
	return ""
}

// adjusted returns the reference's logits for the next token, after the controls
// that come before the temperature.
func (v verdict) adjusted() []float64 {
	s, logits := &v.sampling, slices.Clone(v.ownModel.Predict(v.tokens).Logits)
	for token, bias := range s.LogitBias {
		logits[token] = float64(float32(logits[token]) + bias)
	}
	timesInOutput := map[int32]float64{}
	for _, token := range v.tokens[:v.numPrompt] {
		timesInOutput[token] = 0
	}
	for _, token := range v.output() {
		timesInOutput[token]++
	}
	for token, times := range timesInOutput {
		if s.RepetitionPenalty > 0 {
			logits[token] *= math.Pow(float64(s.RepetitionPenalty), -math.Copysign(1, logits[token]))
		}
		logits[token] -= float64(s.FrequencyPenalty)*times + float64(s.PresencePenalty)*min(times, 1)
	}
	for token := range logits {
		if v.barrier(int32(token)) != "" {
			logits[token] = math.Inf(-1)
		}
	}
	return logits
}

// deadEnd reports whether every token is barred.
func (v verdict) deadEnd() bool { return math.IsInf(slices.Max(v.adjusted()), -1) }

// objection says why a token cannot be the request's next, however the logits were
// rounded, or is empty if it can.
func (v verdict) objection(token int32) string {
	if control := v.barrier(token); control != "" {
		return control + " bars it"
	}
	s, logits := &v.sampling, v.adjusted()
	slack := v.tolerance() * max(1, float64(s.RepetitionPenalty))
	highest, temperature := slices.Max(logits), float64(s.Temperature)
	if temperature == 0 {
		if logits[token] >= highest-slack {
			return ""
		}
		return fmt.Sprintf("the pick is greedy, and after the request's controls its logit is %.3f and token %d's is %.3f",
			logits[token], slices.Index(logits, highest), highest)
	}

	// Each filter keeps the logits down to a floor.
	floor := highest + temperature*math.Log(float64(s.MinP)) - slack
	if logits[token] < floor {
		return fmt.Sprintf("MinP is %g and it is %.3g times as likely as the likeliest", s.MinP, math.Exp((logits[token]-highest)/temperature))
	}
	if s.TopK > 0 && s.TopK < len(logits) {
		floor = max(floor, slices.Sorted(slices.Values(logits))[len(logits)-s.TopK]-slack)
	}
	likelier, above, others := 0, 0.0, 0.0
	for _, logit := range logits {
		if logit-slack > logits[token] {
			likelier, above = likelier+1, above+math.Exp((logit-slack-highest)/temperature)
		} else if logit >= floor {
			others += math.Exp((logit - highest) / temperature)
		}
	}
	if logits[token] < floor {
		return fmt.Sprintf("TopK is %d and %d tokens are likelier", s.TopK, likelier)
	}
	if mass := above / (above + others); s.TopP > 0 && s.TopP < 1 && mass >= float64(s.TopP) {
		return fmt.Sprintf("TopP is %.3g and the %d likelier tokens already have %.3g", s.TopP, likelier, mass)
	}
	return ""
}
