package kvcache

import (
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/belay-engine/belay/plugin"
)

// holder is an admitted sequence. What its steps read is checked by the scheduler's tests.
type holder struct {
	table    Table
	tokens   []int32
	computed int
}

// step computes a chunk, or a token with drafts, if there are blocks for it.
func (h *holder) step(t *rapid.T, m *Manager) bool {
	w := Work{Known: len(h.tokens), End: m.ChunkEnd(&h.table, min(len(h.tokens), h.computed+m.cfg.MaxChunk))}
	if !m.Grow(&h.table, w) {
		return false
	}
	if w.Known == h.computed+1 {
		if w.Drafts = rapid.IntRange(0, m.cfg.MaxChunk-1).Draw(t, "drafts"); !m.Grow(&h.table, w) {
			w.Drafts = 0
		}
	}
	m.Publish(&h.table, h.tokens[:w.End])
	accepted := rapid.IntRange(0, w.Drafts).Draw(t, "accepted")
	if h.computed = w.End + accepted; w.End == w.Known {
		h.tokens = append(h.tokens, make([]int32, accepted+1)...)
	}
	m.Commit(&h.table, h.tokens[:h.computed], accepted)
	return true
}

func TestEveryBlockIsInExactlyOnePlace(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := New(Config{PrefixCaching: true, ChunkedPrefill: true, MaxChunk: rapid.IntRange(1, 6).Draw(t, "chunk"),
			Groups: rapid.SliceOfN(rapid.Custom(func(t *rapid.T) Group {
				kind := rapid.SampledFrom([]plugin.CacheKind{plugin.FullAttention, plugin.SlidingWindow, plugin.RecurrentState}).Draw(t, "kind")
				return Group{CacheGroup: plugin.CacheGroup{Kind: kind, BlockSize: 2, Window: 3}, NumBlocks: rapid.IntRange(2, 24).Draw(t, "blocks")}
			}), 1, 3).Draw(t, "groups")})
		var holders []*holder
		pick := func(t *rapid.T) int {
			if len(holders) == 0 {
				t.Skip()
			}
			return rapid.IntRange(0, len(holders)-1).Draw(t, "holder")
		}
		step := func(t *rapid.T) { holders[pick(t)].step(t, m) }
		t.Repeat(map[string]func(*rapid.T){
			"admit": func(t *rapid.T) {
				h := &holder{tokens: append(make([]int32, rapid.IntRange(0, 12).Draw(t, "shared")), rapid.SliceOfN(rapid.Int32Range(0, 1), 1, 7).Draw(t, "own")...)}
				h.table.PromptLen = len(h.tokens)
				if hit, err := m.Admit(&h.table, h.tokens, len(h.tokens)-1, len(h.tokens)); err == nil {
					h.computed, holders = hit, append(holders, h)
					require.True(t, h.step(t, m), "an admitted sequence has the blocks for its first step")
				}
			},
			"step": step, "another step": step,
			"release": func(t *rapid.T) {
				i := pick(t)
				m.Release(&holders[i].table)
				holders = slices.Delete(holders, i, i+1)
			},
			"": func(t *rapid.T) {
				for i, g := range m.groups {
					refs := map[int32]int{}
					for _, h := range holders {
						for _, id := range h.table.held[i].blocks[h.table.held[i].passed:] {
							refs[id]++
						}
					}
					checkPlaces(t, g.pool, refs)
				}
				require.True(t, len(holders) > 0 || len(m.coming) == 0, "a checkpoint is awaited from nobody")
			},
		})
	})
}

// checkPlaces checks a pool against the number of tables that hold each block.
func checkPlaces(t *rapid.T, p *pool, refs map[int32]int) {
	require.Len(t, refs, p.inUse)
	places, total, cached := slices.AppendSeq(slices.Clone(p.scratch), maps.Keys(refs)), 0, 0
	for id := p.evictable.oldest; id != none; id = p.blocks[id].next {
		places = append(places, id)
	}
	slices.Sort(places)
	require.Len(t, places, len(p.blocks))
	require.LessOrEqual(t, len(places), p.NumBlocks)
	for i, id := range places {
		b := p.blocks[id]
		require.True(t, int(id) == i && b.refs == refs[id], "block %d is astray", i)
		if total += b.refs; b.cached {
			require.Equal(t, id, p.byHash[b.hash])
			cached++
		}
	}
	require.Equal(t, total, p.refs)
	require.Len(t, p.byHash, cached)
}
