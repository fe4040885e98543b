//go:build linux && cgo

package ascend

import (
	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

const (
	// tileHeads bounds a tile's tokens times their heads. Each takes 2 KiB of scratch memory.
	tileHeads = 1 << 16
	// sliceUnit is so many elements that a tensor sliced at a multiple of it stays aligned.
	sliceUnit = 16
)

// tiler divides each step of latent attention into tiles, which are runs of tokens that
// one call of the operator can take. The replays of a graph have the same tiles.
type tiler struct {
	pool
	// tileTokens bounds a tile's tokens, and maxQueries those of one of its sequences.
	tileTokens, maxQueries int
	maxModelLen            int
	step                   tiledStep
}

// tiledStep is a step as a list of sequences. A request with too many tokens becomes
// several, each of which sees the cache up to its own last token.
type tiledStep struct {
	tiles []tile
	// measured says that the step will not run, and may not fit the cache.
	measured bool
	// slots has a row per token. table and the lengths have one per sequence, and
	// queryEnds counts from the start of the sequence's tile.
	slots, table      device.Tensor
	queryEnds, kvLens []int64
}

// tile has the step's tokens from to to-1, and its sequences first to end-1.
type tile struct{ from, to, first, end int }

func (m *tiledStep) sequences(tile int) (table device.Tensor, queryEnds, kvLens []int64) {
	t := m.tiles[tile]
	return m.table.Slice(t.first, t.end), m.queryEnds[t.first:t.end], m.kvLens[t.first:t.end]
}

func newTiler(d *dev, heads int, cfg plugin.Config) tiler {
	tokens := roundUp(min(max(min(tileHeads/heads, maxStepSeqs), cfg.MaxNumSeqs), cfg.MaxNumBatchedTokens), sliceUnit)
	return tiler{pool: newPool(d, false), tileTokens: tokens, maxQueries: tokens, maxModelLen: cfg.MaxModelLen}
}

// reserveTiles makes room for the most sequences that a step can become.
func (t *tiler) reserveTiles(cfg plugin.Config) error {
	tokens := cfg.MaxNumBatchedTokens
	return t.reserve(tokens, cfg.MaxNumSeqs+tokens/t.maxQueries+tokens/t.tileTokens, tableWidth(t.maxModelLen))
}

func tableWidth(length int) int { return roundUp(max(1, ceilDiv(length, blockSize)), sliceUnit) }

// planTiles sets t.step, and enqueues copies of its slots and block table.
func (t *tiler) planTiles(common *attention.CommonMetadata) {
	width := tableWidth(common.MaxSeqLen)
	if t.dev.mayReplay(common) {
		width = tableWidth(t.maxModelLen) // A graph's shapes are fixed.
	}
	m := &t.step
	*m = tiledStep{tiles: m.tiles[:0], queryEnds: m.queryEnds[:0], kvLens: m.kvLens[:0]}
	open, blocks := tile{}, 0
	for i, length := range common.SeqLens {
		for left := int(common.QueryStartLoc[i+1] - common.QueryStartLoc[i]); left > 0; {
			queries := min(left, t.maxQueries, t.tileTokens-(open.to-open.from))
			keys := max(1, queries, int(length)-left+queries) // A padding request reads the spare block.
			blocks += ceilDiv(keys, blockSize)
			if queries == 0 || open.to > open.from && !t.fits(blocks) {
				m.tiles = append(m.tiles, open)
				open, blocks = tile{open.to, open.to, open.end, open.end}, 0
				continue
			}
			row := t.table.host[open.end*width:][:width]
			clear(row[copy(row, common.Blocks(i)):])
			if i >= common.NumActualReqs {
				row[0] = int32(t.numBlocks)
			}
			left, open.to, open.end = left-queries, open.to+queries, open.end+1
			m.queryEnds, m.kvLens = append(m.queryEnds, int64(open.to-open.from)), append(m.kvLens, int64(keys))
		}
	}
	m.tiles = append(m.tiles, open)
	m.slots, m.table = t.stageSlots(common), t.table.send(open.end*width).Reshape(width)
}

// fits reports whether one call may read so many blocks, with a shared one counted each
// time. Profiling comes before there is a cache, and sees the largest tiles.
func (t *tiler) fits(blocks int) bool {
	return !t.countsSharedBlocks || t.numBlocks == 0 || blocks <= t.numBlocks+t.spareBlocks
}

// maxBatch is 0 if a request would be several sequences of one tile, whose blocks hasRoom
// does not count.
func (t *tiler) maxBatch(width int) int {
	if width > t.maxQueries {
		return 0
	}
	return t.pool.maxBatch(width)
}

func (t *tiler) planLongest(int) {
	t.step.measured = true
	for i := range t.step.kvLens {
		t.step.kvLens[i] = int64(t.maxModelLen)
	}
}
