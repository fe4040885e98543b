package portable

import (
	"math"
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

// Choice is an expert that a token goes to, and the weight of its result.
type Choice struct {
	Expert int32
	Weight float32
}

// Router is the definition of a [device.Routing]. It allocates nothing once it is
// made, and is not safe for concurrent use.
type Router struct {
	rule device.Routing
	bias []float32
	// biased holds the scores that experts are chosen by, and groupScores those of groups.
	scores, biased, groupScores []float32
	groups                      []Choice
}

// NewRouter returns a router. bias is a [device.ExpertsSpec.CorrectionBias], or empty.
func NewRouter(rule device.Routing, bias []float32) *Router {
	return &Router{
		rule: rule, bias: bias,
		scores: make([]float32, rule.Experts), biased: make([]float32, rule.Experts),
		groupScores: make([]float32, rule.Groups), groups: make([]Choice, rule.TopGroups),
	}
}

// Route fills choices, which has TopK entries, from one token's logits, the best
// first. The experts are valid and distinct whatever the logits, even NaN.
func (r *Router) Route(choices []Choice, logits []float32) {
	r.score(logits)
	copy(r.biased, r.scores)
	for i, b := range r.bias {
		r.biased[i] += b
	}
	if r.rule.TopGroups < r.rule.Groups {
		r.maskGroups()
	}
	best(choices, r.biased)

	var sum float32
	for i := range choices {
		choices[i].Weight = r.scores[choices[i].Expert]
		sum += choices[i].Weight
	}
	for i := range choices {
		if r.rule.Normalize {
			choices[i].Weight /= sum + 1e-20 // Every sigmoid may have rounded to zero.
		}
		choices[i].Weight *= r.rule.Scale
	}
}

func (r *Router) score(logits []float32) {
	if r.rule.Scoring == device.Sigmoid {
		for i, logit := range logits {
			r.scores[i] = sigmoid(logit)
		}
		return
	}
	highest, sum := slices.Max(logits), float32(0)
	for i, logit := range logits {
		r.scores[i] = float32(math.Exp(float64(logit - highest)))
		sum += r.scores[i]
	}
	for i := range r.scores {
		r.scores[i] /= sum
	}
}

// maskGroups rules out the experts of all but the best groups.
func (r *Router) maskGroups() {
	size := r.rule.Experts / r.rule.Groups
	for g := range r.groupScores {
		var two [2]Choice
		best(two[:], r.biased[g*size:][:size])
		if r.groupScores[g] = two[0].Weight; r.rule.Scoring == device.Sigmoid {
			r.groupScores[g] += two[1].Weight
		}
	}
	best(r.groups, r.groupScores)
	for i := range r.biased {
		if !slices.ContainsFunc(r.groups, func(g Choice) bool { return int(g.Expert) == i/size }) {
			r.biased[i] = float32(math.Inf(-1))
		}
	}
}

// best fills top with the highest scores and their indices, by an insertion sort
// that keeps the earlier of two equals first.
func best(top []Choice, scores []float32) {
	for i, score := range scores {
		at := min(i, len(top))
		for ; at > 0 && score > top[at-1].Weight; at-- {
			if at < len(top) {
				top[at] = top[at-1]
			}
		}
		if at < len(top) {
			top[at] = Choice{int32(i), score}
		}
	}
}
