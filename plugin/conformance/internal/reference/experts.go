package reference

import (
	"cmp"
	"math"
	"slices"
)

// Decisive reports whether the last of the tokens goes to the same experts in every
// layer, even if a difference of two router logits is off by slack, and attends to the
// same tokens, even if one of an indexer's scores is off by half of that. If it does
// not, a correct device may give quite another result.
func (m *Model) Decisive(tokens []int32, slack float64) bool {
	m.Predict(tokens)
	for block, logits := range m.find(tokens).routerLogits {
		if _, sure := m.choose(block, logits, slack); !sure {
			return false
		}
	}
	return m.find(tokens).indexLead > slack/2
}

// mixture returns the result of the experts, routed and shared, for the token p.
func (m *Model) mixture(block string, p *prefix, x []float64) []float64 {
	logits := m.linear(block+"gate", x)
	p.routerLogits[block] = logits
	chosen, _ := m.choose(block, logits, 0)

	scores, total := LogSoftmax(logits), 0.0
	for _, i := range chosen {
		if scores[i] = math.Exp(scores[i]); m.bias(block) != nil {
			scores[i] = sigmoid(logits[i])
		}
		total += scores[i]
	}
	// The other families have no key for it, and always normalize.
	if !m.Normalize && slices.Contains([]string{"qwen2_moe", "qwen3_moe", "glm4_moe"}, m.ModelType) {
		total = 1
	}
	out := make([]float64, len(x))
	for _, i := range chosen {
		addScaled(out, cmp.Or(m.Scale, 1)*scores[i]/total, m.mlp(expertName(block, i), x))
	}
	switch {
	case m.SharedSize > 0:
		addScaled(out, sigmoid(m.linear(block+"shared_expert_gate", x)[0]), m.mlp(block+"shared_expert.", x))
	case m.SharedExperts > 0:
		addScaled(out, 1, m.mlp(block+"shared_expert.", x))
	}
	return out
}

// bias returns a router's correction bias. The routers with one score by sigmoid.
func (m *Model) bias(block string) []float64 { return m.weights[block+"e_score_correction_bias"] }

// candidate is an expert or a group, with the least and the most that its merit may be.
type candidate struct {
	index     int
	low, high float64
}

// choose returns a token's experts, and whether they are sure with each logit off
// by half the slack.
func (m *Model) choose(block string, logits []float64, slack float64) (chosen []int, sure bool) {
	var experts []candidate
	for i, logit := range logits {
		c := candidate{i, logit - slack/2, logit + slack/2}
		if bias := m.bias(block); bias != nil {
			c.low, c.high = sigmoid(c.low)+bias[i], sigmoid(c.high)+bias[i]
		}
		experts = append(experts, c)
	}
	sureOfGroups := true
	if m.Groups > 1 {
		experts, sureOfGroups = m.inBestGroups(experts)
	}
	experts, sure = best(experts, m.TopK)
	for _, c := range experts {
		chosen = append(chosen, c.index)
	}
	return chosen, sure && sureOfGroups
}

// inBestGroups keeps the groups whose best two experts have the most merit.
func (m *Model) inBestGroups(experts []candidate) (kept []candidate, sure bool) {
	members := slices.Collect(slices.Chunk(experts, len(experts)/m.Groups))
	groups := make([]candidate, m.Groups)
	for g, group := range members {
		slices.SortFunc(group, func(a, b candidate) int { return cmp.Compare(b.high, a.high) })
		two, _ := best(group, 2)
		groups[g] = candidate{g, two[0].low + two[1].low, group[0].high + group[1].high}
	}
	groups, sure = best(groups, m.TopGroups)
	for _, g := range groups {
		kept = append(kept, members[g.index]...)
	}
	return kept, sure
}

// best returns the k best candidates, and whether no other can overtake one of them.
func best(all []candidate, k int) (top []candidate, sure bool) {
	all = slices.SortedStableFunc(slices.Values(all), func(a, b candidate) int { return cmp.Compare(b.low, a.low) })
	return all[:k], !slices.ContainsFunc(all[k:], func(c candidate) bool { return c.high >= all[k-1].low })
}

func sigmoid(x float64) float64 { return 1 / (1 + math.Exp(-x)) }
