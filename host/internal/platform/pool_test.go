package platform

import (
	"cmp"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/belay-engine/belay/host/internal/kvcache"
	"github.com/belay-engine/belay/plugin"
)

func full(bytes int64) plugin.CacheGroup {
	return plugin.CacheGroup{Kind: plugin.FullAttention, Layers: 1, BlockSize: 16, PageBytes: bytes}
}

// window holds at most 5 blocks of a request in decode, and 7 in a chunk of 32 tokens.
func window(bytes int64) plugin.CacheGroup {
	return plugin.CacheGroup{Kind: plugin.SlidingWindow, Layers: 1, BlockSize: 16, PageBytes: bytes, Window: 64}
}

func state(bytes int64) plugin.CacheGroup {
	return plugin.CacheGroup{Kind: plugin.RecurrentState, Layers: 1, BlockSize: 16, PageBytes: bytes}
}

// sized returns the layout for the user's settings. The model's context is 100 blocks.
func sized(asked plugin.Config, available int64, groups ...plugin.CacheGroup) (Layout, error) {
	l := Layout{Config: asked}
	l.Config.BlockSize, l.Config.MaxNumBatchedTokens = 16, 32
	l.Config.MaxModelLen, l.Config.MaxNumSeqs = cmp.Or(asked.MaxModelLen, 1600), cmp.Or(asked.MaxNumSeqs, 10)
	for _, g := range groups {
		l.Groups = append(l.Groups, kvcache.Group{CacheGroup: g})
	}
	err := Setup{asked: asked}.sizePools(&l, max(available, 0))
	return l, err
}

// A block has 16 tokens and takes 100 bytes.
func TestThePoolIsCountedInWholeBlocks(t *testing.T) {
	for name, c := range map[string]struct {
		cfg       plugin.Config
		available int64
		want      int
		err       string
	}{
		"all that is available": {available: 1099, want: 10},
		"given bytes":           {cfg: plugin.Config{KVCacheBytes: 599}, available: 1000, want: 5},
		"bytes rounded down":    {cfg: plugin.Config{KVCacheBytes: 599}, available: 500, want: 5},
		"blocks beat bytes":     {cfg: plugin.Config{NumBlocks: 10, KVCacheBytes: 5000}, available: 1000, want: 10},
		"slots fit in an int32": {available: 1 << 40, want: 1<<27 - 2},
		"too many blocks":       {cfg: plugin.Config{NumBlocks: 11}, available: 1000, err: "is 11, but the device has room for 10 KV blocks"},
		"too many bytes":        {cfg: plugin.Config{KVCacheBytes: 1100}, available: 1000, err: "is 1100, but the device has room for 1000"},
		"too few bytes":         {cfg: plugin.Config{KVCacheBytes: 99}, available: 99, err: "one KV block of 100 bytes. Raise --kv-cache-memory-bytes (now 99)"},
		"no room":               {cfg: plugin.Config{MemoryUtilization: 0.5}, available: -1, err: "Raise --gpu-memory-utilization (now 0.5)"},
	} {
		got, err := sized(c.cfg, c.available, full(100))
		if c.err != "" {
			assert.ErrorContains(t, err, c.err, name)
		} else if assert.NoError(t, err, name) {
			assert.Equal(t, c.want, got.Config.NumBlocks, name)
		}
	}
}

func TestThePoolIsDividedAmongTheGroups(t *testing.T) {
	type groups = []plugin.CacheGroup
	hybrid, caching := groups{state(100), full(10)}, plugin.Config{PrefixCaching: true}
	for name, c := range map[string]struct {
		cfg       plugin.Config
		groups    groups
		available int64
		blocks    []int
		context   int
		err       string
	}{
		"a state for each request":         {groups: hybrid, available: 10_000, blocks: []int{10 + 2, 880}, context: 1600},
		"and two checkpoints":              {cfg: caching, groups: hybrid, available: 10_000, blocks: []int{30 + 2, 680}, context: 1600},
		"half of what no batch can hold":   {cfg: plugin.Config{PrefixCaching: true, MaxNumSeqs: 2}, groups: hybrid, available: 10_000, blocks: []int{8 + 36, 200 + 360}, context: 1600},
		"which is of no use uncached":      {cfg: plugin.Config{MaxNumSeqs: 2}, groups: hybrid, available: 10_000, blocks: []int{2 + 2, 960}, context: 1600},
		"and one for each draft":           {cfg: plugin.Config{NumSpeculativeTokens: 3}, groups: hybrid, available: 10_000, blocks: []int{40 + 2, 580}, context: 1600},
		"states take half at most":         {cfg: caching, groups: hybrid, available: 4000, blocks: []int{20, 200}, context: 1600},
		"the context comes first":          {cfg: caching, groups: hybrid, available: 1800, blocks: []int{8, 100}, context: 1600},
		"but after four requests":          {cfg: caching, groups: hybrid, available: 1300, blocks: []int{4 + 2, 70}, context: 70 * 16},
		"unless it was asked for":          {cfg: plugin.Config{MaxModelLen: 1600}, groups: hybrid, available: 1300, blocks: []int{3, 100}, context: 1600},
		"an asked context does not fit":    {cfg: plugin.Config{MaxModelLen: 1600}, groups: hybrid, available: 1100, err: "Lower --max-model-len to 1440"},
		"no room for one request's states": {groups: hybrid, available: 209, err: "even the shortest request needs 210 bytes"},
		"blocks bound every group":         {cfg: plugin.Config{NumBlocks: 8}, groups: hybrid, available: 10_000, blocks: []int{8, 8}, context: 128},
		"but leave a request its states":   {cfg: plugin.Config{NumBlocks: 1}, groups: hybrid, available: 10_000, blocks: []int{2, 1}, context: 16},
		"blocks that do not fit beside it": {cfg: plugin.Config{NumBlocks: 90}, groups: hybrid, available: 1000, err: "is 90, but the device has room for 80"},
		"a window for each request":        {groups: groups{window(50), full(10)}, available: 10_000, blocks: []int{10*5 + 2, 740}, context: 1600},
		"and for more chats than run":      {cfg: plugin.Config{PrefixCaching: true, MaxNumSeqs: 2}, groups: groups{window(50), full(10)}, available: 10_000, blocks: []int{22 + 69, 200 + 345}, context: 1600},
		"no more window than full blocks":  {cfg: plugin.Config{MaxNumSeqs: 99}, groups: groups{window(10), full(40)}, available: 10_000, blocks: []int{200, 200}, context: 1600},
		"a window alone takes everything":  {groups: groups{window(10)}, available: 10_000, blocks: []int{1000}, context: 1600},
		"its peak is enough":               {groups: groups{window(10)}, available: 70, blocks: []int{7}, context: 1600},
		"less shortens the context":        {groups: groups{window(10)}, available: 60, blocks: []int{6}, context: 96},
		"full groups have the same blocks": {groups: groups{full(10), full(30)}, available: 10_000, blocks: []int{250, 250}, context: 1600},
	} {
		l, err := sized(c.cfg, c.available, c.groups...)
		if c.err != "" {
			assert.ErrorContains(t, err, c.err, name)
		} else if assert.NoError(t, err, name) {
			assert.Equal(t, c.context, l.Config.MaxModelLen, name)
			for i, g := range l.Groups {
				assert.Equal(t, c.blocks[i], g.NumBlocks, "%s: group %d", name, i)
			}
		}
	}
}

func TestAnyDivisionFitsHoldsOneRequestAndIsRepeated(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		groups := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) plugin.CacheGroup {
			return rapid.SampledFrom([]func(int64) plugin.CacheGroup{full, window, state}).Draw(t, "kind")(rapid.Int64Range(1, 200).Draw(t, "bytes"))
		}), 1, 4).Draw(t, "groups")
		asked := plugin.Config{
			MaxModelLen: rapid.SampledFrom([]int{0, 20, 300}).Draw(t, "context"), NumBlocks: rapid.SampledFrom([]int{0, 0, 1, 30}).Draw(t, "blocks"),
			PrefixCaching: rapid.Bool().Draw(t, "caching"), NumSpeculativeTokens: rapid.IntRange(0, 3).Draw(t, "drafts"),
		}
		available := rapid.Int64Range(0, 50_000).Draw(t, "available")
		l, err := sized(asked, available, groups...)
		if err != nil {
			return
		}
		require.GreaterOrEqual(t, l.Config.MaxModelLen, max(asked.MaxModelLen, 1))
		fresh, bytes := Layout{Config: l.Config, Groups: slices.Clone(l.Groups)}, int64(0)
		for i, g := range l.Groups {
			require.GreaterOrEqual(t, g.NumBlocks, g.PeakBlocks(l.Config.MaxModelLen, 32))
			fresh.Groups[i].NumBlocks, bytes = 0, bytes+g.Bytes()
		}
		require.LessOrEqual(t, bytes, available)
		require.ErrorContains(t, l.repeatPools(&fresh, bytes-1), "the device now has room for")
		require.NoError(t, l.repeatPools(&fresh, bytes))
		require.Equal(t, l, fresh)
	})
}
