package scheduler

import (
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host/internal/kvcache"
	"github.com/belay-engine/belay/plugin"
)

// mockCache is one group's memory, used as [plugin.CacheKind] allows a device to.
type mockCache struct {
	t require.TestingT
	kvcache.Group
	slots map[int]uint64
}

// run computes a step, in which the cache is each request's group of that index.
func (c *mockCache) run(rows []row, group int) {
	run := c.attend
	if c.Kind == plugin.RecurrentState {
		run = c.recur
	}
	read := run(rows, group)
	require.True(c.t, c.MaxRefs == 0 || read <= c.MaxRefs, "a step reads %d blocks", read)
}

func (c *mockCache) slot(block int32, offset int) int {
	if block < 0 || int(block) >= c.NumBlocks {
		require.Fail(c.t, "outside the pool", "block %d of kind %s", block, c.Kind)
	}
	return int(block)*c.BlockSize + offset
}

// attend writes the KV of the whole step, and then reads. It returns the blocks read.
func (c *mockCache) attend(rows []row, group int) (read int) {
	slot := func(r row, pos int) int { return c.slot(r.blocks[group][pos/c.BlockSize], pos%c.BlockSize) }
	written := map[int]bool{}
	for _, r := range rows {
		kv := r.digests()[1:]
		for pos := r.NumComputed; pos < r.NumComputed+r.NumScheduled; pos++ {
			require.False(c.t, written[slot(r, pos)], "a slot is written twice")
			written[slot(r, pos)], c.slots[slot(r, pos)] = true, kv[pos]
		}
	}
	for _, r := range rows {
		kv, first, end := r.digests()[1:], 0, r.NumComputed+r.NumScheduled
		if c.Kind == plugin.SlidingWindow {
			first = max(0, r.NumComputed-c.Window+1)
		}
		read += (end-1)/c.BlockSize - first/c.BlockSize + 1
		for pos := first; pos < end; pos++ {
			if c.slots[slot(r, pos)] != kv[pos] {
				require.Fail(c.t, "wrong KV", "request %d, position %d, kind %s", r.id, pos, c.Kind)
			}
		}
	}
	return read
}

// recur reads and writes each request's states. It returns the blocks touched.
func (c *mockCache) recur(rows []row, group int) (touched int) {
	users := map[int32]int{}
	for _, r := range rows {
		require.Len(c.t, r.blocks[group], 2+len(r.Drafts))
		for _, block := range slices.Compact(slices.Clone(r.blocks[group])) {
			if users[block]++; block != plugin.NoBlock {
				touched++
			}
		}
	}
	for _, r := range rows {
		states, blocks := r.digests(), r.blocks[group]
		if r.NumComputed == 0 {
			require.EqualValues(c.t, plugin.NoBlock, blocks[0])
		} else {
			require.Equal(c.t, states[r.NumComputed], c.slots[c.slot(blocks[0], 0)], "request %d reads a wrong state", r.id)
		}
		for i, block := range blocks[1:] {
			require.Equal(c.t, 1, users[block], "state %d is written while another uses it", block)
			c.slots[c.slot(block, 0)] = states[r.NumComputed+r.NumScheduled-len(r.Drafts)+i]
		}
	}
	return touched
}
