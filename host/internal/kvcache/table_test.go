package kvcache

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin"
)

func TestBlocksAreSharedOnlyAsFarAsAdaptersAndImagesAgree(t *testing.T) {
	image := func(start int, hash byte) plugin.Image {
		return plugin.Image{Start: start, Len: 3, Hash: [32]byte{31: hash}}
	}
	with := func(images ...plugin.Image) Table { return Table{Images: images} }
	// Blocks have 4 tokens, and the two prompts have the same 21.
	for name, c := range map[string]struct {
		first, second Table
		hit           int
	}{
		"the same images":           {with(image(6, 1), image(13, 2)), with(image(6, 1), image(13, 2)), 20},
		"an image and none":         {with(image(9, 1)), with(), 8},
		"another hash":              {with(image(9, 1)), with(image(9, 2)), 8},
		"another place in a block":  {with(image(9, 1)), with(image(8, 1)), 8},
		"another block":             {with(image(9, 1)), with(image(5, 1)), 4},
		"at a block's first token":  {with(image(8, 1)), with(image(8, 2)), 8},
		"at a block's last token":   {with(image(7, 1)), with(image(7, 2)), 4},
		"the second image differs":  {with(image(1, 1), image(13, 2)), with(image(1, 1), image(13, 3)), 12},
		"two begin in one block":    {with(image(4, 1), image(7, 2)), with(image(4, 1), image(7, 3)), 4},
		"the same adapter":          {Table{Adapter: 1}, Table{Adapter: 1}, 20},
		"an adapter and the base":   {Table{Adapter: 1}, Table{}, 0},
		"two adapters":              {Table{Adapter: 1}, Table{Adapter: 2}, 0},
		"a salt poses as an id":     {Table{Adapter: 12}, Table{Adapter: 1, Salt: "2"}, 0},
		"a salt poses as the whole": {Table{Adapter: 1}, Table{Salt: "1:"}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			group := Group{CacheGroup: plugin.CacheGroup{Kind: plugin.FullAttention, BlockSize: 4}, NumBlocks: 12}
			m, tokens := New(Config{Groups: []Group{group}, PrefixCaching: true, ChunkedPrefill: true, MaxChunk: 21}), make([]int32, 21)
			_, err := m.Admit(&c.first, tokens, 20, 21)
			require.NoError(t, err)
			require.True(t, m.Grow(&c.first, Work{Known: 21, End: 21}))
			m.Publish(&c.first, tokens)
			hit, err := m.Admit(&c.second, tokens, 20, 21)
			require.NoError(t, err)
			assert.Equal(t, c.hit, hit)
		})
	}
}
