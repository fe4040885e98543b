package matcher

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host/internal/grammar"
)

// vocabulary has every byte at its own id, and then every word of three small letters.
func vocabulary() (tokens [][]byte) {
	for b := range 256 {
		tokens = append(tokens, []byte{byte(b)})
	}
	for i := range 26 * 26 * 26 {
		tokens = append(tokens, []byte{'a' + byte(i/26/26), 'a' + byte(i/26%26), 'a' + byte(i%26)})
	}
	return tokens
}

func start(ctx context.Context, t *testing.T, spec grammar.Spec) Matcher {
	tokens := vocabulary()
	compiled, err := grammar.NewCompiler(tokens, 64<<20).Compile(spec)
	require.NoError(t, err)
	return Start(Config{Grammar: compiled, Masker: NewMasker(ctx), VocabSize: len(tokens)})
}

// inCostlyString returns the place within a string that may match any of 20 patterns.
func inCostlyString(ctx context.Context, t *testing.T) Matcher {
	var branches []string
	for c := 'a'; c < 'a'+20; c++ {
		branches = append(branches, fmt.Sprintf(`{"type":"string","pattern":"%c.{3}$"}`, c))
	}
	m, err := start(ctx, t, grammar.Spec{JSONSchema: []byte(`{"anyOf":[` + strings.Join(branches, ",") + `]}`)}).Next('"')
	require.NoError(t, err)
	return m
}

func mask(m Matcher) error {
	return m.cfg.Masker.Do(func() error {
		_, err := m.Mask()
		return err
	})
}

func TestACostlyMaskIsComputedOnceAndWithinTheBudget(t *testing.T) {
	t.Parallel()
	m := inCostlyString(t.Context(), t)
	masker := m.cfg.Masker
	masker.left = 0
	require.ErrorIs(t, mask(m), ErrTooCostly)

	masker.left = maxWork
	require.NoError(t, mask(m))
	assert.True(t, masker.Slow())

	require.NoError(t, mask(m), "another sample in the same place")
	assert.Zero(t, masker.spent)
	assert.False(t, masker.Slow())
}

func TestMaskWorkEndsWithItsContext(t *testing.T) {
	t.Parallel()
	ctx, leave := context.WithCancel(t.Context())
	m := inCostlyString(ctx, t)
	assert.ErrorIs(t, m.cfg.Masker.Do(func() error {
		leave()
		_, err := m.Mask()
		return err
	}), context.Canceled)
	assert.ErrorIs(t, mask(m), context.Canceled)
}

func TestNestingIsBounded(t *testing.T) {
	t.Parallel()
	m := start(t.Context(), t, grammar.Spec{JSONSchema: []byte(`{"type":"array","items":{"$ref":"#"}}`)})
	var err error
	depth := 0
	for ; err == nil; depth++ {
		m, err = m.Next('[')
	}
	assert.ErrorIs(t, err, ErrTooDeep)
	assert.Greater(t, depth, 1000)
}

func TestDraftMasksEndWhereTheGrammarDoes(t *testing.T) {
	t.Parallel()
	m := start(t.Context(), t, grammar.Spec{Regex: `123`})
	words := (m.cfg.VocabSize + 31) / 32
	for drafts, want := range map[string]int{"12": 2, "193": 1, "123": 2, "9": 0} {
		require.NoError(t, m.cfg.Masker.Do(func() error {
			masks, covered := m.AppendDraftMasks(nil, []int32(drafts))
			assert.Equal(t, want, covered, drafts)
			require.Len(t, masks, want*words)
			for i := range want {
				next := '2' + i
				assert.Equal(t, uint32(1)<<(next%32), masks[i*words+next/32])
			}
			return nil
		}))
	}
}
