package kvcache

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// run admits tokens, publishes them, and returns the table and the hit.
func run(t *testing.T, p *Pool, key string, tokens ...int32) (*Table, int) {
	t.Helper()
	table := &Table{ExtraKey: key}
	hit, ok := p.Admit(table, tokens, len(tokens)-1, 0)
	require.True(t, ok)
	p.Publish(table, tokens)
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
			p := NewPool(Config{NumBlocks: 8, BlockSize: 2, PrefixCaching: true})
			first, _ := run(t, p, "", 1, 2, 3, 4, 5)
			second, hit := run(t, p, c.key, c.tokens...)
			assert.Equal(t, c.hit, hit)
			assert.Equal(t, first.Blocks()[:hit/2], second.Blocks()[:hit/2])
		})
	}
}

func TestEvictionTakesTheOldestTailFirst(t *testing.T) {
	p := NewPool(Config{NumBlocks: 4, BlockSize: 2, PrefixCaching: true})
	older, _ := run(t, p, "", 1, 2, 3, 4)
	newer, _ := run(t, p, "", 5, 6, 7, 8)
	p.Release(older)
	p.Release(newer)
	intruder, _ := run(t, p, "", 9)
	assert.Equal(t, []int32{1}, intruder.Blocks(), "the second block of the older sequence")
}

func TestUntouchedBlocksAreTakenOnlyToKeepCachedOnes(t *testing.T) {
	p := NewPool(Config{NumBlocks: 1 << 20, BlockSize: 2})
	for range 100 {
		table, _ := run(t, p, "", 1, 2, 3, 4, 5)
		assert.Less(t, slices.Max(table.Blocks()), int32(3))
		p.Release(table)
	}
}

func TestMaxRefsCountsASharedBlockOncePerTable(t *testing.T) {
	p := NewPool(Config{NumBlocks: 6, BlockSize: 2, PrefixCaching: true, MaxRefs: 6})
	tokens := []int32{1, 2, 3, 4, 5}
	run(t, p, "", tokens...)
	run(t, p, "", tokens...)
	assert.Equal(t, 4, p.InUse())
	_, ok := p.Admit(&Table{}, tokens, 4, 0)
	assert.False(t, ok)
}

func TestEveryBlockIsInExactlyOnePlace(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const blockSize = 2
		p := NewPool(Config{NumBlocks: rapid.IntRange(1, 12).Draw(t, "blocks"), BlockSize: blockSize, PrefixCaching: true})
		type holder struct {
			table  Table
			tokens []int32
		}
		var holders []*holder
		tokens := rapid.SliceOfN(rapid.Int32Range(0, 1), 1, 7)
		pick := func(t *rapid.T) int {
			if len(holders) == 0 {
				t.Skip()
			}
			return rapid.IntRange(0, len(holders)-1).Draw(t, "holder")
		}
		t.Repeat(map[string]func(*rapid.T){
			"admit": func(t *rapid.T) {
				h := &holder{tokens: tokens.Draw(t, "tokens")}
				if _, ok := p.Admit(&h.table, h.tokens, len(h.tokens)-1, 0); ok {
					p.Publish(&h.table, h.tokens)
					holders = append(holders, h)
				}
			},
			"grow": func(t *rapid.T) {
				h := holders[pick(t)]
				if longer := slices.Concat(h.tokens, tokens.Draw(t, "more")); p.Grow(&h.table, len(longer)) {
					h.tokens = longer
					p.Publish(&h.table, h.tokens)
				}
			},
			"release": func(t *rapid.T) {
				i := pick(t)
				p.Release(&holders[i].table)
				holders = slices.Delete(holders, i, i+1)
			},
			"": func(t *rapid.T) {
				prefixOf := map[int32][]int32{}
				for _, h := range holders {
					for i, id := range h.table.Blocks() {
						prefix := h.tokens[:min((i+1)*blockSize, len(h.tokens))]
						if other, shared := prefixOf[id]; shared {
							require.Equal(t, other, prefix, "block %d has two contents", id)
							require.Zero(t, len(prefix)%blockSize, "block %d is shared before it is full", id)
						}
						prefixOf[id] = prefix
					}
				}
				require.Len(t, prefixOf, p.InUse())
				places := slices.Clone(p.scratch)
				for id := range prefixOf {
					places = append(places, id)
				}
				for id := p.evictable.oldest; id != none; id = p.blocks[id].next {
					places = append(places, id)
				}
				slices.Sort(places)
				require.Len(t, places, len(p.blocks))
				for i, id := range places {
					require.EqualValues(t, i, id)
				}
			},
		})
	})
}
