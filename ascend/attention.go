//go:build linux && cgo

package ascend

import (
	"bytes"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// maxSpareBlocks is enough for the gaps between the default graph sizes.
const maxSpareBlocks = 15

// backend computes attention with CANN's operators, always from the cache.
type backend struct {
	dev         *dev
	spec        attention.Spec
	pagedDecode bool
	mask        cann.Tensor
	// countsSharedBlocks says that an operator refuses a step whose requests read
	// more blocks than the cache has, counting a shared one for each request.
	countsSharedBlocks bool
	// graphSizes lists the batch sizes that are to have graphs.
	graphSizes []int
	// spareBlocks follow the numBlocks of the host's pool. Padding writes and
	// reads only the first; see hasRoom for the others.
	numBlocks, spareBlocks int
	step                   metadata
}

// kvCache has a row per slot in both tensors.
type kvCache struct{ keys, values device.Tensor }

// metadata is a step as the attention operators take it.
type metadata struct {
	decodeOnly bool
	// measured says that the step will not run, and may not fit the cache.
	measured bool
	// slots has a row per token; table and the lengths have one per request.
	slots, table      device.Tensor
	queryEnds, kvLens []int64
}

func newBackend(d *dev, spec attention.Spec, cfg plugin.Config) (attention.Backend, error) {
	opts, err := parseOptions(cfg.AdditionalConfig)
	if err != nil {
		return nil, err
	}
	sizes, err := graphSizes(cfg)
	if err != nil {
		return nil, err
	}
	mask, err := newCausalMask(d)
	if err != nil {
		return nil, err
	}
	b := &backend{dev: d, spec: spec, pagedDecode: opts.decodeAttention == decodePaged, mask: mask, graphSizes: sizes, spareBlocks: 1}
	if b.countsSharedBlocks = b.pagedDecode || !b.fusedTakesSharedBlocks(); b.countsSharedBlocks {
		b.spareBlocks = min(max(1, mostPadding(sizes)), maxSpareBlocks)
	}
	return b, nil
}

// fusedTakesSharedBlocks offers the fused operator two requests that each read the
// whole cache. CANN's documents forbid that, but only some releases check. The check
// depends on the kernel, so the model's own heads are tried, decoding and not.
func (b *backend) fusedTakesSharedBlocks() bool {
	const requests, blocks, length = 2, 2, 2 * blockSize
	// The operator reads no memory here, so the mask's address serves for all.
	shape := func(dtype plugin.DType, rows, cols int) device.Tensor {
		return device.Tensor{Storage: b.mask.Addr(), DType: dtype, Rows: rows, Cols: cols}
	}
	kv := shape(b.dev.dtype, length, b.spec.KVHeads*b.spec.HeadSize)
	return b.dev.stream.Accepts(func() {
		for _, tokens := range []int64{1, blockSize} {
			q := shape(b.dev.dtype, requests*int(tokens), b.spec.Heads*b.spec.HeadSize)
			b.forwardFused(q, q, &kvCache{kv, kv}, &metadata{
				table: shape(plugin.Int32, requests, blocks), queryEnds: []int64{tokens, 2 * tokens}, kvLens: []int64{length, length},
			})
		}
	})
}

func newCausalMask(d *dev) (cann.Tensor, error) {
	const side = cann.MaskSize
	hidden, ones := make([]byte, side*side), bytes.Repeat([]byte{1}, side)
	for row := range side {
		copy(hidden[row*side+row+1:(row+1)*side], ones)
	}
	b, err := d.arena.alloc(len(hidden))
	if err != nil {
		return cann.Tensor{}, err
	}
	return cann.NewTensor(b.Addr, cann.Int8, side, side), d.lib.Upload(b.Addr, hidden)
}

func (b *backend) Layout() attention.Layout {
	return attention.Layout{
		PageBytes:          int64(2 * blockSize * b.spec.KVHeads * b.spec.HeadSize * b.dev.dtype.Size()),
		SpareBlocks:        b.spareBlocks,
		RoundingBytes:      hugePage,
		CountsSharedBlocks: b.countsSharedBlocks,
	}
}

func (b *backend) NewCache(numBlocks int) (attention.Cache, error) {
	b.numBlocks = numBlocks
	slots := (numBlocks + b.spareBlocks) * blockSize
	t, err := b.dev.NewTensor(2*slots, b.spec.KVHeads*b.spec.HeadSize)
	if err != nil {
		return nil, err
	}
	// A kernel may read a block past a request's end, and a weight of zero does
	// not cancel a NaN that was left there.
	if err := b.dev.lib.Zero(cann.Buffer{Addr: address(t), Size: t.Len() * t.DType.Size()}); err != nil {
		return nil, err
	}
	return &kvCache{keys: t.Slice(0, slots), values: t.Slice(slots, 2*slots)}, nil
}

// hasRoom reports whether a step can take so many padding requests. They share one
// spare block, which the operator may count for each.
func (b *backend) hasRoom(step *attention.CommonMetadata, padding int) bool {
	if !b.countsSharedBlocks {
		return true
	}
	blocks := padding
	for _, length := range step.SeqLens[:step.NumActualReqs] {
		blocks += ceilDiv(int(length), blockSize)
	}
	return blocks <= b.numBlocks+b.spareBlocks
}

func (b *backend) Plan(common *attention.CommonMetadata) attention.Metadata {
	m := &b.step
	*m = metadata{
		decodeOnly: common.State == attention.DecodeOnly,
		slots:      common.Device.SlotMapping, table: common.Device.BlockTable,
		queryEnds: m.queryEnds[:0], kvLens: m.kvLens[:0],
	}
	for i, length := range common.SeqLens {
		m.queryEnds = append(m.queryEnds, int64(common.QueryStartLoc[i+1]))
		m.kvLens = append(m.kvLens, int64(max(1, length))) // Padding reads one slot of the spare block.
	}
	return m
}

func (b *backend) Forward(out, q, k, v device.Tensor, cache attention.Cache, step attention.Metadata) {
	m := step.(*metadata)
	kv, ok := cache.(*kvCache)
	if !ok || m.measured {
		kv = placeholderCache(k, m)
	}
	b.dev.stream.Scatter(matrix(kv.keys), matrix(m.slots), matrix(k))
	b.dev.stream.Scatter(matrix(kv.values), matrix(m.slots), matrix(v))
	if m.decodeOnly {
		b.forwardDecode(out, q, kv, m)
	} else {
		b.forwardFused(out, q, kv, m)
	}
}

// placeholderCache has room for a step that is being profiled. Profiling touches no
// tensor's memory, so the cache is only a shape, at k's address.
func placeholderCache(k device.Tensor, m *metadata) *kvCache {
	k.Rows = m.table.Len() * blockSize
	return &kvCache{keys: k, values: k}
}

// forwardDecode serves DecodeOnly.
func (b *backend) forwardDecode(out, q device.Tensor, cache *kvCache, m *metadata) {
	switch stream := b.dev.stream; {
	case b.pagedDecode:
		stream.PagedAttention(b.arguments(out, q, cache, m, q.Rows, 1, q.Cols))
	case stream.Capturing():
		b.captureFused(out, q, cache)
	default:
		b.forwardFused(out, q, cache, m)
	}
}

// captureFused lets each replay bring the lengths of the step planned last.
func (b *backend) captureFused(out, q device.Tensor, cache *kvCache) {
	b.dev.stream.Updatable(func() { b.forwardFused(out, q, cache, &b.step) })
}

// forwardFused serves every other state. The operator aligns the causal mask
// with the end of each request's keys, so whole prompts, chunks, cache hits and
// drafts are all one case to it.
func (b *backend) forwardFused(out, q device.Tensor, cache *kvCache, m *metadata) {
	args := b.arguments(out, q, cache, m, q.Rows, b.spec.Heads, b.spec.HeadSize)
	b.dev.stream.FusedAttention(args, m.queryEnds, b.mask)
}

func (b *backend) arguments(out, q device.Tensor, cache *kvCache, m *metadata, queryDims ...int) cann.Attention {
	blocks, width := cache.keys.Rows/blockSize, cache.keys.Cols
	return cann.Attention{
		Out:        view(out, queryDims...),
		Query:      view(q, queryDims...),
		Keys:       view(cache.keys, blocks, blockSize, width),
		Values:     view(cache.values, blocks, blockSize, width),
		BlockTable: matrix(m.table),
		KVLens:     m.kvLens,
		Heads:      b.spec.Heads,
		KVHeads:    b.spec.KVHeads,
		Scale:      float64(b.spec.Scale),
	}
}
