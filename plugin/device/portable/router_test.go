package portable_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/portable"
)

// odds returns the logits whose softmax is in proportion to the values. The
// sigmoid of each is v/(1+v).
func odds(values ...float64) (logits []float32) {
	for _, v := range values {
		logits = append(logits, float32(math.Log(v)))
	}
	return logits
}

func rule(scoring device.Scoring, experts, topK int, normalize bool, scale float32) device.Routing {
	return device.Routing{Experts: experts, TopK: topK, Scoring: scoring, Groups: 1, TopGroups: 1, Normalize: normalize, Scale: scale}
}

func inGroups(r device.Routing, groups, topGroups int) device.Routing {
	r.Groups, r.TopGroups = groups, topGroups
	return r
}

func TestRoutingMatchesHandCalculations(t *testing.T) {
	const softmax, sigmoid = device.Softmax, device.Sigmoid
	// The sigmoids are 0.9, 0.1, 0.1 | 0.75, 0.6, 0.1 | 0.5, 0.5, 0.5. The best two of
	// each group add up to 1, 1.35 and 1, and all three to 1.1, 1.45 and 1.5.
	grouped := odds(9, 1.0/9, 1.0/9, 3, 1.5, 1.0/9, 1, 1, 1)
	for _, c := range []struct {
		name         string
		rule         device.Routing
		logits, bias []float32
		experts      []int32
		weights      []float32
	}{
		{"softmax is over all experts", rule(softmax, 4, 2, false, 1), odds(1, 3, 2, 4), nil, []int32{3, 1}, []float32{0.4, 0.3}},
		{"normalised", rule(softmax, 4, 2, true, 1), odds(1, 3, 2, 5), nil, []int32{3, 1}, []float32{0.625, 0.375}},
		{"scaled after it is normalised", rule(softmax, 4, 2, true, 4), odds(1, 3, 2, 5), nil, []int32{3, 1}, []float32{2.5, 1.5}},
		{"every expert, the best first", rule(softmax, 4, 4, false, 1), odds(1, 3, 2, 4), nil, []int32{3, 1, 2, 0}, []float32{0.4, 0.3, 0.2, 0.1}},
		{"large logits", rule(softmax, 3, 2, false, 1), []float32{-1000, 1000, 1000}, nil, []int32{1, 2}, []float32{0.5, 0.5}},
		{"ties", rule(softmax, 5, 3, false, 1), odds(1, 2, 2, 3, 2), nil, []int32{3, 1, 2}, []float32{0.3, 0.2, 0.2}},
		{"sigmoid", rule(sigmoid, 3, 2, false, 2), odds(1, 0.25, 3), nil, []int32{2, 0}, []float32{1.5, 1}},
		{"sigmoid, normalised", rule(sigmoid, 3, 2, true, 1), odds(1, 0.25, 3), nil, []int32{2, 0}, []float32{0.6, 0.4}},
		{"sigmoids that are all zero", rule(sigmoid, 3, 2, true, 1), []float32{-200, -200, -200}, nil, []int32{0, 1}, []float32{0, 0}},
		{"the bias chooses but does not weigh", rule(sigmoid, 3, 2, false, 1), odds(1, 0.25, 3), []float32{0, 0.6, 0}, []int32{1, 2}, []float32{0.2, 0.75}},
		{"a group scores its best two", inGroups(rule(sigmoid, 9, 3, false, 1), 3, 1), grouped, nil, []int32{3, 4, 5}, []float32{0.75, 0.6, 0.1}},
		{"a softmax group scores its best one", inGroups(rule(softmax, 6, 2, false, 1), 3, 1), odds(5, 5, 1, 6, 2, 1), nil, []int32{3, 2}, []float32{0.3, 0.05}},
		{"the bias counts for the group", inGroups(rule(sigmoid, 9, 2, false, 1), 3, 1), grouped,
			[]float32{0, 0, 0.4, 0, 0, 0, 0, 0, 0}, []int32{0, 2}, []float32{0.9, 0.1}},
		{"a masked expert loses to a negative score", inGroups(rule(sigmoid, 9, 2, false, 1), 3, 1), grouped,
			[]float32{-2, -2, -2, -2, -2, -2, -2, -2, -2}, []int32{3, 4}, []float32{0.75, 0.6}},
		{"ties between groups", inGroups(rule(sigmoid, 6, 3, true, 3), 3, 2), odds(1, 1, 1, 1, 3, 3), nil, []int32{4, 5, 0}, []float32{1.125, 1.125, 0.75}},
	} {
		t.Run(c.name, func(t *testing.T) {
			router, choices := portable.NewRouter(c.rule, c.bias), make([]portable.Choice, c.rule.TopK)
			// Nothing may remain of the run before.
			assert.Zero(t, testing.AllocsPerRun(2, func() { router.Route(choices, c.logits) }))
			for i, choice := range choices {
				assert.Equal(t, c.experts[i], choice.Expert)
				assert.InDelta(t, c.weights[i], choice.Weight, 1e-6)
			}
		})
	}
}

func TestExpertsAreValidAndDistinctWhateverTheLogits(t *testing.T) {
	const experts = 6
	for _, r := range []device.Routing{rule(device.Softmax, experts, 3, true, 1), inGroups(rule(device.Sigmoid, experts, 3, true, 1), 3, 2)} {
		router, choices := portable.NewRouter(r, nil), make([]portable.Choice, r.TopK)
		for _, bad := range []float64{math.NaN(), math.Inf(1), math.Inf(-1)} {
			for places := range 1 << experts {
				logits := odds(1, 5, 2, 6, 3, 4)
				for i := range logits {
					if places>>i&1 == 1 {
						logits[i] = float32(bad)
					}
				}
				router.Route(choices, logits)
				seen := map[int32]bool{}
				for _, c := range choices {
					require.True(t, c.Expert >= 0 && c.Expert < experts && !seen[c.Expert], "%v gives %v", logits, choices)
					seen[c.Expert] = true
				}
			}
		}
	}
}
