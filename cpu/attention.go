package cpu

import (
	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/cpu/internal/arena"
	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// backend is the [attention.SinkBackend]. It has one path for every state.
//
// A query is one head of one token. Its positions are cut into spans at fixed
// multiples of spanLen. Each span gives a partial result that depends on nothing
// but the query and the cached keys and values, and the partials are merged from
// first to last. So it makes no difference to the bits which queries are
// computed together, or which thread takes which span.
type backend struct {
	dev    *dev
	spec   attention.Spec
	layout pageLayout
	// group counts the query heads per KV head, and taskTokens is the most
	// tokens in a task.
	group, taskTokens int
	numBlocks         int
	scratch           []scratch
	plan              plan

	// The arguments of the Forward in progress.
	out, q, k, v kernel.Matrix
	cache        *kvCache
	// sinks has a logit for each head, or is nil.
	sinks []float32
}

func newBackend(d *dev, spec attention.Spec, _ plugin.Config) (attention.Backend, error) {
	dtype := plugin.Float16
	if d.dtype == plugin.Float32 {
		dtype = plugin.Float32
	}
	b := &backend{dev: d, spec: spec, layout: newPageLayout(dtype, spec.HeadSize), group: spec.Heads / spec.KVHeads}
	b.taskTokens = max(1, groupRows/b.group)
	b.scratch = make([]scratch, d.pool.Threads())
	for i := range b.scratch {
		if err := b.scratch[i].allocate(b); err != nil {
			return nil, err
		}
	}
	if err := b.plan.allocate(b); err != nil {
		return nil, err
	}
	return b, nil
}

func (b *backend) Layout() attention.Layout {
	return attention.Layout{PageBytes: int64(b.spec.BlockSize * b.spec.KVHeads * b.layout.bytes() / pageSlots)}
}

func (b *backend) NewCache(numBlocks int) (attention.Cache, error) {
	pages := ceilDiv(numBlocks*b.spec.BlockSize, pageSlots) * b.spec.KVHeads
	data, err := b.dev.sparse.Bytes(pages * b.layout.bytes())
	if err != nil {
		return nil, err
	}
	b.numBlocks = numBlocks
	return &kvCache{data: data, kvHeads: b.spec.KVHeads, pageBytes: b.layout.bytes()}, nil
}

func (b *backend) Plan(common *attention.CommonMetadata) attention.Metadata {
	b.plan.build(b, common)
	return &b.plan
}

func (b *backend) NewSinks(logits device.Array) (attention.Weights, error) {
	return logits.Float32s(), nil
}

func (b *backend) Forward(out, q, k, v device.Tensor, cache attention.Cache, step attention.Metadata) {
	b.ForwardWithSinks(out, q, k, v, nil, cache, step)
}

func (b *backend) ForwardWithSinks(out, q, k, v device.Tensor, sinks attention.Weights, cache attention.Cache, _ attention.Metadata) {
	if cache == nil || !b.plan.valid {
		return
	}
	b.sinks, _ = sinks.([]float32)
	b.out, b.q, b.k, b.v, b.cache = matrix(out), matrix(q), matrix(k), matrix(v), cache.(*kvCache)
	tokens := b.plan.step.NumActualTokens
	b.dev.pool.Run((*storeJob)(b), ceilDiv(tokens, storeTokens))
	b.dev.pool.Run((*attendJob)(b), len(b.plan.tasks))
	b.dev.pool.Run((*mergeJob)(b), len(b.plan.merges))
	clear(b.out.Data[tokens*b.out.Stride:])
}

// storeTokens is the tokens in a task of a storeJob. It is few, because in a batch
// of decodes each writes to pages of its own, which miss the cache or fault.
const storeTokens = 4

// storeJob writes the step's keys and values to the cache.
type storeJob backend

func (j *storeJob) Do(worker, task int) {
	s, step, size := &j.scratch[worker], j.plan.step, j.spec.HeadSize
	for token := task * storeTokens; token < min((task+1)*storeTokens, step.NumActualTokens); token++ {
		slot := int(step.SlotMapping[token])
		if slot == attention.PaddingSlot {
			continue
		}
		for head := range j.spec.KVHeads {
			j.encode(s.key, j.k.Row(token)[head*size:][:size])
			j.encode(s.value, j.v.Row(token)[head*size:][:size])
			j.layout.put(j.cache.page(slot, head), slot%pageSlots, s.key, s.value)
		}
	}
}

func (j *storeJob) encode(dst []byte, src []float32) {
	if j.layout.dtype == plugin.Float32 {
		copy(arena.View[float32](dst), src)
	} else {
		j.dev.kernels.ToFloat16(dst, src)
	}
}
