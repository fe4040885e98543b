package kvcache

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin"
)

// fullCache returns a manager of one full group, whose blocks have 2 tokens.
func fullCache(blocks, maxRefs int, caching bool) *Manager {
	g := Group{CacheGroup: plugin.CacheGroup{Kind: plugin.FullAttention, BlockSize: 2}, NumBlocks: blocks, MaxRefs: maxRefs}
	return New(Config{Groups: []Group{g}, PrefixCaching: caching})
}

// run admits tokens, publishes them, and returns the table and the hit.
func run(t *testing.T, m *Manager, key string, tokens ...int32) (*Table, int) {
	t.Helper()
	table := &Table{Salt: key}
	hit, err := m.Admit(table, tokens, len(tokens)-1, len(tokens))
	require.NoError(t, err)
	require.True(t, m.Grow(table, Work{Known: len(tokens), End: len(tokens)}))
	m.Publish(table, tokens)
	return table, hit
}

func TestHitsNeedTheWholePrefixAndTheSameKey(t *testing.T) {
	for name, c := range map[string]struct {
		key    string
		tokens []int32
		hit    int
	}{
		"same prompt":                  {"", []int32{1, 2, 3, 4, 5}, 4},
		"last token is always run":     {"", []int32{1, 2, 3, 4}, 2},
		"differs in the second block":  {"", []int32{1, 2, 3, 9, 5}, 2},
		"same block, another prefix":   {"", []int32{9, 9, 3, 4, 5}, 0},
		"same block at another offset": {"", []int32{3, 4, 5}, 0},
		"same bytes in other tokens":   {"", []int32{2 << 8, 1, 3}, 0},
		"another key":                  {"tenant", []int32{1, 2, 3, 4, 5}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			p := fullCache(8, 0, true)
			first, _ := run(t, p, "", 1, 2, 3, 4, 5)
			second, hit := run(t, p, c.key, c.tokens...)
			assert.Equal(t, c.hit, hit)
			assert.Equal(t, first.held[0].blocks[:hit/2], second.held[0].blocks[:hit/2])
		})
	}
}

func TestEvictionTakesTheOldestTailFirst(t *testing.T) {
	p := fullCache(4, 0, true)
	older, _ := run(t, p, "", 1, 2, 3, 4)
	newer, _ := run(t, p, "", 5, 6, 7, 8)
	p.Release(older)
	p.Release(newer)
	intruder, _ := run(t, p, "", 9)
	assert.Equal(t, []int32{1}, intruder.held[0].blocks, "the second block of the older sequence")
}

func TestUntouchedBlocksAreTakenOnlyToKeepCachedOnes(t *testing.T) {
	p := fullCache(1<<20, 0, false)
	for range 100 {
		table, _ := run(t, p, "", 1, 2, 3, 4, 5)
		assert.Less(t, slices.Max(table.held[0].blocks), int32(3))
		p.Release(table)
	}
}

func TestMaxRefsCountsASharedBlockOncePerTable(t *testing.T) {
	p := fullCache(6, 6, true)
	tokens := []int32{1, 2, 3, 4, 5}
	run(t, p, "", tokens...)
	run(t, p, "", tokens...)
	assert.Equal(t, 4, p.groups[0].pool.inUse)
	_, err := p.Admit(&Table{}, tokens, 4, 5)
	assert.ErrorIs(t, err, ErrNoRoom)
}
