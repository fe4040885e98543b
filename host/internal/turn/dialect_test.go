package turn

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// syntaxOf reads calls as one dialect does, and reasoning as another does.
func syntaxOf(calls, reasoning dialect, t thinking) *syntax {
	return &syntax{calls: calls, reasoning: reasoning, thinking: t, tools: offered(), types: map[string]map[string]types{}}
}

// parse cuts text into pieces of about the sizes that next gives, between characters
// as the engine does. It checks the events against the rules of [Kind], and joins them.
func parse(t testing.TB, syntax *syntax, text string, next func() int) []Block {
	s, whole, valid := newScanner(syntax), text, utf8.ValidString(text)
	var answer Answer
	for last, inCall := false, false; !last; {
		n := next()
		for n < len(text) && !utf8.RuneStart(text[n]) {
			n++
		}
		last, n = n > len(text), min(n, len(text))
		for _, e := range s.feed(text[:n], last) {
			adds := e.Kind != CallStart && e.Kind != CallEnd
			if inCall != (e.Kind == CallArguments || e.Kind == CallEnd) || adds != (e.Text != "") || valid && !utf8.ValidString(e.Text) {
				t.Fatalf("%q gives the event %+v", whole, e)
			}
			inCall = e.Kind == CallStart || e.Kind == CallArguments
			answer.Add(e)
		}
		if text = text[n:]; last && inCall {
			t.Fatalf("%q leaves a call open", whole)
		}
	}
	return answer.Blocks
}

// checkAnySplit checks what holds for every text, in every dialect.
func checkAnySplit(t *testing.T, syntax *syntax, text string, rng *rand.Rand) {
	blocks := parse(t, syntax, text, func() int { return len(text) + 1 })
	require.Equal(t, blocks, parse(t, syntax, text, func() int { return 1 }), "%q", text)
	require.Equal(t, blocks, parse(t, syntax, text, func() int { return rng.IntN(12) }), "%q", text)
	content := ""
	for _, b := range blocks {
		content += b.Text
		if b.Kind == CallStart {
			require.True(t, b.Call.Name != "" && (b.Broken || strings.HasPrefix(b.Call.Arguments, "{") && json.Valid([]byte(b.Call.Arguments))), "%q", text)
		}
	}
	// Empty reasoning, and the tags round a message, leave no block.
	reasons := syntax.thinking == thinks || slices.ContainsFunc([]string{"<think>", "[THINK]", "my thought process:", harmonyMessage, harmonyEnd, harmonyCall, harmonyReturn},
		func(tag string) bool { return strings.Contains(text, tag) })
	if !reasons && !slices.ContainsFunc(blocks, func(b Block) bool { return b.Kind != Text }) {
		require.Equal(t, text, content, "text was lost")
	}
}

// eachDialect runs a test for each dialect, with its row of [families].
func eachDialect(t *testing.T, test func(*testing.T, dialect, family)) {
	t.Parallel()
	for _, d := range dialects() {
		t.Run(key(d), func(t *testing.T) {
			f := familyOf(d)
			require.NotEmpty(t, f.examples, "the dialect needs a row in families")
			test(t, d, f)
		})
	}
}

func TestExamplesParseAlikeHoweverTheyAreCut(t *testing.T) {
	eachDialect(t, func(t *testing.T, d dialect, f family) {
		for _, e := range f.examples {
			for size := 1; size <= len(e.text)+1; size++ {
				require.Equal(t, e.want, parse(t, syntaxOf(d, d, e.thinking), e.text, func() int { return size }), "%s, in pieces of %d", e.name, size)
			}
		}
	})
}

func TestTemplatesAreRecognisedByTheirOwnDialect(t *testing.T) {
	eachDialect(t, func(t *testing.T, d dialect, f family) {
		require.Equal(t, d.signature == "", f.template == "", "a signature and a template go together")
		m, err := Config{}.model(f.template)
		require.NoError(t, err)
		if d.signature != "" && d.readCalls != nil {
			assert.Equal(t, d.names, m.calls.names)
		}
		if d.signature != "" && d.readReasoning != nil {
			assert.Equal(t, d.names, m.reasoning.names)
		}
	})
}

// The texts are spliced from the examples of a dialect, and of one that it is paired with.
func TestAnySplitGivesTheSameEvents(t *testing.T) {
	eachDialect(t, func(t *testing.T, d dialect, f family) {
		rng, all, rows := rand.New(rand.NewPCG(15, 1)), dialects(), map[string]family{}
		for _, other := range all {
			rows[key(other)] = familyOf(other)
		}
		for range 400 {
			other := all[rng.IntN(len(all))]
			examples := slices.Concat(f.examples, rows[key(other)].examples)
			text := ""
			for range 1 + rng.IntN(4) {
				part := []rune(examples[rng.IntN(len(examples))].text)
				from, to := rng.IntN(2)*rng.IntN(len(part)), len(part)
				text += string(part[from : to-rng.IntN(2)*rng.IntN(to-from)])
			}
			checkAnySplit(t, syntaxOf(d, other, thinking(rng.IntN(3))), text, rng)
			checkAnySplit(t, syntaxOf(other, d, thinking(rng.IntN(3))), text, rng)
		}
	})
}

func FuzzDialects(f *testing.F) {
	all := dialects()
	for i, d := range all {
		for _, e := range familyOf(d).examples {
			f.Add(e.text, uint8(i), uint8(i), uint8(e.thinking), uint64(0))
		}
	}
	f.Fuzz(func(t *testing.T, text string, calls, reasoning, begins uint8, seed uint64) {
		s := syntaxOf(all[int(calls)%len(all)], all[int(reasoning)%len(all)], thinking(begins%3))
		s.enforced, s.objectAnswers = map[string]bool{"paint": seed&1 != 0}, seed&2 != 0
		checkAnySplit(t, s, text, rand.New(rand.NewPCG(seed, 0)))
	})
}

// A dialect is linear if its speed is the same at both sizes. Each example is repeated
// whole, and has its first half repeated, which leaves things open.
func BenchmarkDialects(b *testing.B) {
	for _, d := range dialects() {
		for _, size := range []int{16 << 10, 256 << 10} {
			b.Run(fmt.Sprintf("%s/%dK", key(d), size>>10), func(b *testing.B) {
				examples := familyOf(d).examples
				b.SetBytes(int64(2 * size * len(examples)))
				for b.Loop() {
					for _, e := range examples {
						for _, part := range []string{e.text, e.text[:(len(e.text)+1)/2]} {
							parse(b, syntaxOf(d, d, e.thinking), strings.Repeat(part, size/len(part)), func() int { return 4 })
						}
					}
				}
			})
		}
	}
}
