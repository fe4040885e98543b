//go:build e2e

package grammar

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host/internal/hub"
	"github.com/belay-engine/belay/host/internal/tokenizer"
	"github.com/belay-engine/belay/internal/testing/schematest"
)

const (
	orderSchema = `{"type":"object","required":["customer","placed","items","note"],"properties":{
		"customer":{"type":"string"},"placed":{"type":"string","format":"date"},
		"items":{"type":"array","items":{"type":"object","required":["name","count","price"],"properties":{
			"name":{"type":"string","maxLength":40},"count":{"type":"integer","minimum":1},"price":{"type":"number"}}}},
		"note":{"type":"string","maxLength":2000}}}`
	order = `{
  "customer": "Zoë Müller",
  "placed": "2024-02-29",
  "items": [{"name": "Dynamic rope, 60 m", "count": 2, "price": 189.95}, {"name": "Chalk", "count": 12, "price": 3.5}],
  "note": "Please leave the parcel with the neighbour at number 12 if nobody answers, and ring \"twice\" first."
}`
)

func realTokens(t testing.TB) (*tokenizer.Tokenizer, [][]byte) {
	dir, err := hub.Resolve(t.Context(), "HuggingFaceTB/SmolLM2-135M-Instruct", hub.Options{})
	require.NoError(t, err)
	tok, err := tokenizer.Load(dir)
	require.NoError(t, err)
	tokens := make([][]byte, tok.VocabSize())
	for id := range int32(len(tokens)) {
		if !tok.IsSpecial(id) {
			tokens[id] = tok.TokenBytes(id)
		}
	}
	return tok, tokens
}

func TestRealMasksEqualBruteForce(t *testing.T) {
	_, tokens := realTokens(t)
	c := NewCompiler(tokens, 64<<20)
	for _, schema := range schematest.Schemas(8) {
		walk(t, compile(t, c, Spec{JSONSchema: schema}), rand.New(rand.NewPCG(6, 6)), 15, true)
	}
}

// BenchmarkRealMask reports the mean and the worst cost of Mask and Next over one document.
func BenchmarkRealMask(b *testing.B) {
	tok, tokens := realTokens(b)
	ids := tok.Encode(order, false)
	for name, cacheBytes := range map[string]int64{"uncached": 0, "warm": 64 << 20} {
		b.Run(name, func(b *testing.B) {
			g := compileSchema(b, NewCompiler(tokens, cacheBytes), orderSchema)
			mask := make([]uint32, (len(tokens)+31)/32)
			totals := make([]time.Duration, len(ids))
			run := func() {
				s := g.Start()
				for i, id := range ids {
					start := time.Now()
					some := fill(b, s, mask)
					next, ok := s.Next(id)
					totals[i] += time.Since(start)
					require.True(b, some && ok)
					s = next
				}
			}
			run()
			clear(totals)
			for b.Loop() {
				run()
			}
			var sum, worst time.Duration
			for _, total := range totals {
				sum, worst = sum+total, max(worst, total)
			}
			b.ReportMetric(sum.Seconds()*1e6/float64(b.N*len(ids)), "µs/token")
			b.ReportMetric(worst.Seconds()*1e6/float64(b.N), "µs/worst-token")
		})
	}
}
