//go:build linux && cgo

package ascend

import (
	"cmp"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// latentBackend computes latent attention in the absorbed form, in every state: the key
// projection is applied to the queries, and the value projection to the results. So the
// operator reads the cache as it is, and no memory grows with the context.
type latentBackend struct {
	tiler
	spec attention.LatentSpec
	// heads is spec.Heads, padded to a power of two.
	heads int
	// mask is set without an indexer, and sparse with one.
	mask   cann.Tensor
	sparse *sparseAttention
	// A tile's vectors go back and forth between from and to, which have one column.
	from, to            device.Tensor
	padding, paddedRoPE scratch
}

// latentWeights has a matrix for each head in both tensors, one below the other.
type latentWeights struct{ keys, values device.Tensor }

// latentCache has a row per slot in each tensor. Only a sparse layer has indexKeys.
type latentCache struct{ latents, rotated, indexKeys device.Tensor }

func newLatentBackend(d *dev, spec attention.LatentSpec, cfg plugin.Config) (_ attention.LatentBackend, err error) {
	b := &latentBackend{spec: spec, heads: 1}
	for b.heads < spec.Heads {
		b.heads *= 2
	}
	b.tiler = newTiler(d, b.heads, cfg)
	for _, t := range []*device.Tensor{&b.from, &b.to} {
		if *t, err = d.NewTensor(b.tileTokens*b.heads*max(spec.Rank, spec.KeySize, spec.ValueSize), 1); err != nil {
			return nil, err
		}
	}
	if spec.TopK > 0 {
		b.sparse, err = newSparseAttention(b, cfg)
	} else if b.mask, err = d.causalMask(); err == nil {
		b.probeDense()
	}
	return b, cmp.Or(err, b.reserveTiles(cfg))
}

// probeDense finds the limits of this release's operator. It reads no memory here.
func (b *latentBackend) probeDense() {
	accepts := func(queries, cacheBlocks int) bool {
		const requests, blocks, length = 2, 2, 2 * blockSize
		tokens, table := requests*queries, cann.NewTensor(address(b.to), cann.Int32, requests, blocks)
		args := b.arguments(b.placeholder(tokens*b.heads, b.spec.Rank), b.placeholder(tokens*b.heads, b.spec.Rank),
			b.placeholder(tokens*b.heads, b.spec.RoPESize), b.placeholderCache(cacheBlocks))
		return b.dev.stream.Accepts(func() {
			b.dev.stream.LatentAttention(args, table, b.mask, []int64{int64(queries), int64(tokens)}, []int64{length, length})
		})
	}
	if !accepts(blockSize, 4) {
		b.maxQueries = cann.EarlyLatentQueries
	}
	b.pool = newPool(b.dev, !accepts(1, 2) || !accepts(min(b.maxQueries, blockSize), 2))
}

// placeholder is only a shape, for an operator that is measured or tried.
func (b *latentBackend) placeholder(rows, cols int) device.Tensor {
	t := b.to
	t.Rows, t.Cols = rows, cols
	return t
}

func (b *latentBackend) placeholderCache(blocks int) latentCache {
	slots := blocks * blockSize
	return latentCache{b.placeholder(slots, b.spec.Rank), b.placeholder(slots, b.spec.RoPESize), b.placeholder(slots, b.spec.IndexSize)}
}

func (b *latentBackend) Layout() attention.Layout {
	elements := 0
	for _, width := range b.cacheWidths() {
		elements += width
	}
	return b.layout(elements)
}

func (b *latentBackend) cacheWidths() []int {
	if b.sparse == nil {
		return []int{b.spec.Rank, b.spec.RoPESize}
	}
	return []int{b.spec.Rank, b.spec.RoPESize, b.spec.IndexSize}
}

func (b *latentBackend) NewCache(numBlocks int) (attention.Cache, error) {
	parts, err := b.newCache(numBlocks, b.cacheWidths()...)
	if err != nil {
		return nil, err
	}
	c := latentCache{latents: parts[0], rotated: parts[1]}
	if b.sparse != nil {
		c.indexKeys = parts[2]
	}
	return c, nil
}

func (b *latentBackend) NewWeights(up device.Array) (_ attention.Weights, err error) {
	var keys, values []device.Array
	for row := 0; row < up.Rows; row += b.spec.KeySize + b.spec.ValueSize {
		middle := row + b.spec.KeySize
		keys, values = append(keys, up.Slice(row, middle)), append(values, up.Slice(middle, middle+b.spec.ValueSize))
	}
	w := &latentWeights{}
	if w.keys, err = b.dev.stack(keys...); err == nil {
		w.values, err = b.dev.stack(values...)
	}
	return w, err
}

func (b *latentBackend) Plan(common *attention.CommonMetadata) attention.Metadata {
	b.planTiles(common)
	if b.sparse != nil {
		b.sparse.stageLengths()
	}
	return &b.step
}

func (b *latentBackend) Forward(out device.Tensor, in attention.LatentInputs, w attention.Weights, cache attention.Cache, step attention.Metadata) {
	m, weights, stream := step.(*tiledStep), w.(*latentWeights), b.dev.stream
	c, ok := cache.(latentCache)
	if !ok || m.measured {
		c = b.placeholderCache(m.table.Len())
	}
	stream.Scatter(matrix(c.latents), matrix(m.slots), matrix(in.Latent))
	stream.Scatter(matrix(c.rotated), matrix(m.slots), matrix(in.KRoPE))
	if in.IndexK.Rows > 0 {
		b.sparse.choose(in, c.indexKeys)
	}
	for i, t := range m.tiles {
		qRoPE := b.padHeads(&b.paddedRoPE, in.QRoPE.Slice(t.from, t.to), b.spec.Heads, b.heads)
		query := b.absorb(in.Q.Slice(t.from, t.to), weights.keys)
		mixed := part(b.to, query.Rows, query.Cols)
		switch args := b.arguments(mixed, query, qRoPE, c); {
		case b.sparse != nil:
			b.sparse.attend(args, i)
		case stream.Capturing():
			b.captureDense(args, i)
		default:
			b.attendDense(args, i)
		}
		b.project(out.Slice(t.from, t.to), mixed, weights.values)
	}
}

// absorb returns, in b.from, a row for each padded head of each token: the head's query
// times its key projection.
func (b *latentBackend) absorb(q, keys device.Tensor) device.Tensor {
	s, tokens := &b.spec, q.Rows
	byHead, absorbed := part(b.from, s.Heads*tokens, s.KeySize), part(b.to, b.heads*tokens, s.Rank)
	b.dev.transpose(byHead, q, tokens)
	b.dev.stream.BatchMatmul(view(absorbed, s.Heads, tokens, s.Rank), view(byHead, s.Heads, tokens, s.KeySize),
		view(keys, s.Heads, s.KeySize, s.Rank), cann.Transpose{})
	return b.padByToken(b.from, absorbed, s.Heads, b.heads)
}

// project is the reverse of absorb. It sets out to the real heads of mixed, which is in
// b.to, times their value projections.
func (b *latentBackend) project(out, mixed, values device.Tensor) {
	s, tokens := &b.spec, out.Rows
	byHead, projected := part(b.from, mixed.Rows, s.Rank), part(b.to, s.Heads*tokens, s.ValueSize)
	b.dev.transpose(byHead, mixed, tokens)
	b.dev.stream.BatchMatmul(view(projected, s.Heads, tokens, s.ValueSize), view(byHead, s.Heads, tokens, s.Rank),
		view(values, s.Heads, s.ValueSize, s.Rank), cann.Transpose{B: true})
	b.dev.transpose(out.Reshape(s.ValueSize), projected, s.Heads)
}

// padHeads returns x, which has a row per token, with heads of zeros after its own.
// The result has a row per head, and is in room unless there is nothing to add.
func (b *latentBackend) padHeads(room *scratch, x device.Tensor, heads, padded int) device.Tensor {
	tokens, size := x.Rows, x.Cols/heads
	if heads == padded {
		return x.Reshape(size)
	}
	byHead := b.dev.borrow(&b.padding, x.DType, padded*tokens, size)
	b.dev.transpose(byHead.Slice(0, heads*tokens), x, tokens)
	return b.padByToken(b.dev.borrow(room, x.DType, byHead.Len(), 1), byHead, heads, padded)
}

// padByToken takes rows in the order of heads, clears those of the padding heads, and
// returns all of them in room, in the order of tokens.
func (b *latentBackend) padByToken(room, byHead device.Tensor, heads, padded int) device.Tensor {
	if heads < padded {
		b.dev.stream.Clear(matrix(byHead.Slice(byHead.Rows/padded*heads, byHead.Rows)))
	}
	byToken := part(room, byHead.Rows, byHead.Cols)
	b.dev.transpose(byToken, byHead, padded)
	return byToken
}

// transpose reads x as a grid with so many rows, whose cells are as long as a row of out.
// It writes the cells to out column by column.
func (d *dev) transpose(out, x device.Tensor, rows int) {
	cols, size := out.Rows/rows, out.Cols
	d.stream.Copy(view(out, cols, rows, size), vector(x), size, cols*size, 1)
}

// part returns the start of a tensor of one column, as a matrix.
func part(column device.Tensor, rows, cols int) device.Tensor {
	return column.Slice(0, rows*cols).Reshape(cols)
}

// captureDense lets each replay bring the lengths of the step planned last.
func (b *latentBackend) captureDense(args cann.Latent, tile int) {
	b.dev.stream.Updatable(func() { b.attendDense(args, tile) })
}

func (b *latentBackend) attendDense(args cann.Latent, tile int) {
	table, queryEnds, kvLens := b.step.sequences(tile)
	b.dev.stream.LatentAttention(args, matrix(table), b.mask, queryEnds, kvLens)
}

// arguments takes tensors with a row for each padded head of each token.
func (b *latentBackend) arguments(out, query, qRoPE device.Tensor, c latentCache) cann.Latent {
	return cann.Latent{
		Out: stacked(out, b.heads), Query: stacked(query, b.heads), QueryRoPE: stacked(qRoPE, b.heads),
		Latents: stacked(c.latents, blockSize), KeyRoPE: stacked(c.rotated, blockSize), Scale: float64(b.spec.Scale),
	}
}

// stacked describes t as a stack of matrices with so many rows.
func stacked(t device.Tensor, rows int) cann.Tensor { return view(t, t.Rows/rows, rows, t.Cols) }
