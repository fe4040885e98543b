package cpu

import (
	"cmp"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// latentPassTokens is the most tokens whose absorbed queries are held at once.
const latentPassTokens = groupRows

// latentBackend is the [attention.LatentBackend]. It uses the absorbed form in every
// state, so that a token's arithmetic is the same in a prompt as in a decode.
//
// In that form the key projection is applied to the queries, and the value projection to
// the results. What lies between is ordinary attention with one KV head: a key is a whole
// row of the cache, and a value is the latent that the row starts with.
type latentBackend struct {
	attender
	shape   attention.LatentSpec
	indexer indexer
	// staging has a row for each worker, for a token on its way into the cache.
	staging kernel.Matrix

	// The arguments of the Forward in progress, whose pass covers tokens from to to-1.
	in       attention.LatentInputs
	result   kernel.Matrix
	weights  *latentWeights
	cache    *latentCache
	from, to int
}

// latentWeights is a layer's [attention.Weights], with a part for each head.
type latentWeights struct {
	// keys holds the transposes of the key projections.
	keys, values []part
}

func newLatent(d *dev, shape attention.LatentSpec, cfg plugin.Config) (attention.LatentBackend, error) {
	// Groups of heads pass for KV heads, so that threads can share a token's heads.
	group := min(shape.Heads, groupRows)
	for shape.Heads%group != 0 {
		group--
	}
	b := &latentBackend{shape: shape, attender: attender{dev: d, valueSize: shape.Rank, spec: attention.Spec{
		Heads: shape.Heads, KVHeads: shape.Heads / group, HeadSize: wholePanels(shape.Rank + shape.RoPESize), Scale: shape.Scale,
		BlockSize: cfg.BlockSize, MaxNumSeqs: latentPassTokens, MaxNumBatchedTokens: latentPassTokens,
	}}}
	var errs [5]error
	errs[0] = b.allocate(b)
	b.q, errs[1] = d.newMatrix(latentPassTokens, shape.Heads*b.spec.HeadSize)
	b.out, errs[2] = d.newMatrix(latentPassTokens, shape.Heads*shape.Rank)
	b.staging, errs[3] = d.newMatrix(d.pool.Threads(), b.spec.HeadSize)
	if shape.TopK > 0 {
		errs[4] = b.allocateIndexer(cfg)
	}
	return b, cmp.Or(errs[:]...)
}

// NewWeights does not quantize, since the key projection is summed along its outputs.
func (b *latentBackend) NewWeights(up device.Array) (attention.Weights, error) {
	s := &b.shape
	w := &latentWeights{keys: make([]part, s.Heads), values: make([]part, s.Heads)}
	for h := range s.Heads {
		head := up.Slice(h*(s.KeySize+s.ValueSize), (h+1)*(s.KeySize+s.ValueSize))
		keys := device.NewArray(b.dev.dtype, s.KeySize, transpose(head.Slice(0, s.KeySize)))
		var errs [2]error
		w.keys[h], errs[0] = b.dev.pack(device.LinearPart{Weight: keys}, kernel.Panels{DType: b.dev.dtype})
		w.values[h], errs[1] = b.dev.pack(device.LinearPart{Weight: head.Slice(s.KeySize, head.Rows)}, kernel.Panels{DType: b.dev.dtype})
		if err := cmp.Or(errs[:]...); err != nil {
			return nil, err
		}
	}
	return w, nil
}

func (b *latentBackend) Plan(step *attention.CommonMetadata) attention.Metadata {
	b.plan.begin(&b.attender, step)
	return &b.plan
}

func (b *latentBackend) Forward(out device.Tensor, in attention.LatentInputs, w attention.Weights, cache attention.Cache, _ attention.Metadata) {
	if cache == nil || !b.plan.valid {
		return
	}
	b.in, b.result, b.weights, b.cache = in, matrix(out), w.(*latentWeights), cache.(*latentCache)
	tokens := b.plan.step.NumActualTokens
	b.dev.pool.Run((*storeLatentJob)(b), ceilDiv(tokens, storeTokens))
	if in.IndexQ.Rows > 0 {
		b.choose()
	}
	for b.from = 0; b.from < tokens; b.from = b.to {
		b.to = min(b.from+latentPassTokens, tokens)
		b.dev.pool.Run((*absorbJob)(b), b.shape.Heads)
		b.plan.cut(&b.attender, b.from, b.to)
		b.attend()
		b.dev.pool.Run((*expandJob)(b), b.shape.Heads)
	}
	clear(b.result.Data[tokens*b.result.Stride:])
}

// headOf returns a head's columns of m.
func (b *latentBackend) headOf(m kernel.Matrix, head int) kernel.Matrix {
	size := m.Cols / b.shape.Heads
	return m.Columns(head*size, (head+1)*size)
}

// absorbJob turns each head's queries into ones that multiply rows of the cache.
type absorbJob latentBackend

func (j *absorbJob) Do(worker, head int) {
	b, keys := (*latentBackend)(j), &j.weights.keys[head]
	absorbed := b.headOf(b.q.Slice(0, b.to-b.from), head)
	b.dev.matmul.multiply(worker, absorbed, b.headOf(matrix(b.in.Q).Slice(b.from, b.to), head), keys, 0, keys.panels())
	rotated := b.headOf(matrix(b.in.QRoPE).Slice(b.from, b.to), head)
	for i := range rotated.Rows {
		copy(absorbed.Row(i)[b.shape.Rank:], rotated.Row(i))
	}
}

// expandJob turns each head's weighted sum of latents into its result.
type expandJob latentBackend

func (j *expandJob) Do(worker, head int) {
	b, values := (*latentBackend)(j), &j.weights.values[head]
	sums := b.headOf(b.out.Slice(0, b.to-b.from), head)
	b.dev.matmul.multiply(worker, b.headOf(b.result.Slice(b.from, b.to), head), sums, values, 0, values.panels())
}
