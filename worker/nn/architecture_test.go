package nn

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/worker/internal/program"
	"github.com/belay-engine/belay/worker/nn/rope"
)

func TestAFaultyDescriptionIsAnError(t *testing.T) {
	turns, err := rope.New(&rope.Config{MaxPositions: 16, Theta: 100, PartialRotaryFactor: 1}, 4)
	require.NoError(t, err)
	attn := Attention{Heads: 2, KVHeads: 1, HeadSize: 4, RoPE: turns}
	shared := LatentAttention{RoPE: turns, LatentSpec: attention.LatentSpec{Heads: 1, Rank: 2, RoPESize: 4, KeySize: 2, ValueSize: 2, TopK: 3}}
	for want, layer := range map[string]func(s Scope, x *Value) *Value{
		"":                               func(s Scope, x *Value) *Value { return s.Attention("a", x, attn) },
		"a layer of attention with RoPE": func(_ Scope, x *Value) *Value { return x },
		"l.a needs Heads that are":       func(s Scope, x *Value) *Value { return s.Attention("a", x, Attention{}) },
		"a RoPE that fits": func(s Scope, x *Value) *Value {
			return s.Attention("a", x, Attention{Heads: 1, KVHeads: 1, HeadSize: 4})
		},
		"l.a needs positive sizes, and": func(s Scope, x *Value) *Value { return s.LatentAttention("a", x, LatentAttention{}) },
		"no earlier layer has one":      func(s Scope, x *Value) *Value { return s.LatentAttention("a", x, shared) },
		"a ConvWidth of 2 or more":      func(s Scope, x *Value) *Value { return s.DeltaRule("a", x, DeltaRule{}) },
		"a known Scoring":               func(s Scope, x *Value) *Value { return s.Experts("a", x, Experts{}) },
		"l.a needs a positive Size":     func(s Scope, x *Value) *Value { return s.MLP("a", x, MLP{}) },
		"terms of one width":            func(s Scope, x *Value) *Value { return x.Add(s.Linear("a", x, 7)) },
		"one column, or as many":        func(s Scope, x *Value) *Value { return x.SigmoidGate(s.Linear("a", x, 7)) },
		"as wide as the embedding":      func(s Scope, x *Value) *Value { return s.Linear("a", x, 7) },
		"no other embedding":            func(s Scope, _ *Value) *Value { return s.Embed("a", 9, 8) },
	} {
		_, err := Build(Architecture{Describe: func(m *Model, _ []byte) error {
			m.Head("head", layer(m.In("l"), m.Embed("embed", 9, 8)), true)
			return nil
		}}, nil, program.Layout{})
		if want == "" {
			assert.NoError(t, err)
		} else {
			assert.ErrorContains(t, err, want)
		}
	}
	_, err = Build(Architecture{Class: "Empty", Describe: func(*Model, []byte) error { return nil }}, nil, program.Layout{})
	assert.ErrorContains(t, err, "Empty needs an embedding, a head")
}
