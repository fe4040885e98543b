//go:build linux && cgo

package ascend

import (
	"bytes"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// backend computes attention with CANN's operators, always from the cache.
type backend struct {
	pool
	spec        attention.Spec
	pagedDecode bool
	mask        cann.Tensor
	step        metadata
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
	mask, err := d.causalMask()
	if err != nil {
		return nil, err
	}
	b := &backend{pool: pool{dev: d}, spec: spec, pagedDecode: opts.decodeAttention == decodePaged, mask: mask}
	b.pool = newPool(d, b.pagedDecode || !b.fusedTakesSharedBlocks())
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

// causalMask returns the fused operator's mask, which all cache groups share.
func (d *dev) causalMask() (cann.Tensor, error) {
	const side = cann.MaskSize
	if d.mask.Addr() != 0 {
		return d.mask, nil
	}
	hidden, ones := make([]byte, side*side), bytes.Repeat([]byte{1}, side)
	for row := range side {
		copy(hidden[row*side+row+1:(row+1)*side], ones)
	}
	b, err := d.arena.alloc(len(hidden))
	if err != nil {
		return cann.Tensor{}, err
	}
	if err := d.lib.Upload(b.Addr, hidden); err != nil {
		return cann.Tensor{}, err
	}
	d.mask = cann.NewTensor(b.Addr, cann.Int8, side, side)
	return d.mask, nil
}

func (b *backend) Layout() attention.Layout { return b.layout(2 * b.spec.KVHeads * b.spec.HeadSize) }

func (b *backend) NewCache(numBlocks int) (attention.Cache, error) {
	width := b.spec.KVHeads * b.spec.HeadSize
	parts, err := b.newCache(numBlocks, width, width)
	if err != nil {
		return nil, err
	}
	return &kvCache{keys: parts[0], values: parts[1]}, nil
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

func (b *backend) planLongest() {
	b.step.measured = true
	for i := range b.step.kvLens {
		b.step.kvLens[i] = int64(b.spec.MaxModelLen)
	}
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
