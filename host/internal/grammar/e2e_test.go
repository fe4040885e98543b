//go:build e2e

package grammar

import (
	"math/rand/v2"
	"strings"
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
	jsonGrammar = `root ::= "{" gap (pair ("," gap pair)*)? gap "}"
		pair ::= string ":" gap value
		value ::= root | "[" (value ("," gap value)*)? "]" | string | "-"? [0-9]+ ("." [0-9]+)? | "true" | "false" | "null"
		string ::= "\"" ([^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
		gap ::= [ \n]{0,8}`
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
	for _, spec := range []Spec{{EBNF: jsonGrammar}, {JSONSchema: []byte(`{"type":"array","uniqueItems":true,"minItems":3,"items":{"enum":["a","ab",1,12]}}`)}} {
		walk(t, compile(t, c, spec), rand.New(rand.NewPCG(6, 6)), 15, true)
	}
	for _, schema := range schematest.Schemas(8) {
		walk(t, compile(t, c, Spec{JSONSchema: schema}), rand.New(rand.NewPCG(6, 6)), 15, true)
	}
}

// BenchmarkRealMask reports the mean and the worst cost of Mask and Next over one document.
func BenchmarkRealMask(b *testing.B) {
	tok, tokens := realTokens(b)
	ids := tok.Encode(order, false)
	for name, test := range map[string]struct {
		spec       Spec
		cacheBytes int64
	}{
		"uncached":         {Spec{JSONSchema: []byte(orderSchema)}, 0},
		"warm":             {Spec{JSONSchema: []byte(orderSchema)}, 64 << 20},
		"set/warm":         {Spec{JSONSchema: []byte(strings.Replace(orderSchema, `"type":"array"`, `"type":"array","uniqueItems":true`, 1))}, 64 << 20},
		"grammar/uncached": {Spec{EBNF: jsonGrammar}, 0},
		"grammar/warm":     {Spec{EBNF: jsonGrammar}, 64 << 20},
	} {
		b.Run(name, func(b *testing.B) {
			g := compile(b, NewCompiler(tokens, test.cacheBytes), test.spec)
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
			meter, s := Meter{Left: 1 << 40}, g.Start()
			for _, id := range ids {
				_, _ = s.Mask(mask, &meter) // The runs above have checked it.
				s, _ = s.Next(id)
			}
			b.ReportMetric(float64(1<<40-meter.Left)/float64(len(ids)), "units/token")
			var sum, worst time.Duration
			for _, total := range totals {
				sum, worst = sum+total, max(worst, total)
			}
			b.ReportMetric(sum.Seconds()*1e6/float64(b.N*len(ids)), "µs/token")
			b.ReportMetric(worst.Seconds()*1e6/float64(b.N), "µs/worst-token")
		})
	}
}
