package grammar

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/schematest"
)

func TestEqualSpecsShareAGrammar(t *testing.T) {
	c := NewCompiler(testTokens(), 1<<20)
	g := compile(t, c, Spec{Choices: []string{"a", "b"}})
	assert.Same(t, g, compile(t, c, Spec{Choices: []string{"a", "b"}}))
	assert.NotSame(t, g, compile(t, c, Spec{Choices: []string{"ab"}}))
	assert.NotSame(t, compile(t, c, Spec{Regex: "true"}), compileSchema(t, c, "true"))
}

func TestCountersAndDepthAddNoMasks(t *testing.T) {
	for _, test := range [][3]string{
		{`{"type":"string","minLength":500,"maxLength":100000}`, `"`, `a`},
		{`{"type":"string","pattern":"^a+$","maxLength":100000}`, `"`, `a`},
		{`{"maxItems":100000}`, `[`, `1,`},
		{`{}`, ``, `{"a":[`},
	} {
		c := NewCompiler(testTokens(), 1<<20)
		s, _ := compileSchema(t, c, test[0]).Start().NextBytes([]byte(test[1]))
		mask := make([]uint32, c.trie().words)
		entries := func(repeats int) int {
			for _, b := range []byte(strings.Repeat(test[2], repeats)) {
				var ok bool
				s, ok = s.NextBytes([]byte{b})
				require.True(t, ok && fill(t, s, mask))
			}
			return len(c.cache.entries)
		}
		warm := entries(5)
		assert.Equal(t, warm, entries(100), test[0])
	}
}

func TestMasksAreExactAsCountersNearTheirBounds(t *testing.T) {
	c := NewCompiler(testTokens(), 1<<20)
	rng := rand.New(rand.NewPCG(4, 4))
	for _, schema := range []string{
		`{"type":"string","minLength":20,"maxLength":25}`,
		`{"type":"string","pattern":"^(ab)+(c{9})?$","minLength":15,"maxLength":40}`,
		`{"type":"array","items":{"const":1},"minItems":15,"maxItems":20}`,
	} {
		for range 3 {
			_, finished := walk(t, compileSchema(t, c, schema), rng, 300, true)
			assert.True(t, finished, schema)
		}
	}
}

func TestSmallCacheStaysWithinItsLimitAcrossGoroutines(t *testing.T) {
	const limit = 16 << 10
	c := NewCompiler(testTokens(), limit)
	for seed := range uint64(3) {
		t.Run("", func(t *testing.T) {
			t.Parallel()
			for _, schema := range schematest.Schemas(5) {
				walk(t, compile(t, c, Spec{JSONSchema: schema}), rand.New(rand.NewPCG(seed, 5)), 50, true)
				c.cache.mu.Lock()
				assert.LessOrEqual(t, c.cache.used, int64(limit))
				c.cache.mu.Unlock()
			}
		})
	}
}
