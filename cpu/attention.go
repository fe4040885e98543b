package cpu

import (
	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// backend is the [attention.SinkBackend]. It has one path for every state.
type backend struct {
	attender

	// The arguments of the Forward in progress.
	k, v  kernel.Matrix
	cache *kvCache
}

func newBackend(d *dev, spec attention.Spec, _ plugin.Config) (attention.Backend, error) {
	b := &backend{attender: attender{dev: d, spec: spec, valueSize: spec.HeadSize}}
	return b, b.allocate(b)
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
	b.plan.begin(&b.attender, common)
	b.plan.cut(&b.attender, 0, common.NumActualTokens)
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
	b.attend()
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
			j.dev.encode(s.key, j.k.Row(token)[head*size:][:size])
			j.dev.encode(s.value, j.v.Row(token)[head*size:][:size])
			j.layout.put(j.cache.page(slot, head), slot%pageSlots, s.key, s.value)
		}
	}
}

// listPages sets offsets to the pages of every pageSlots-th position of a span.
func (b *backend) listPages(offsets *[spanPages]int, t *task, span int) {
	for i, position := 0, t.start(span); position < t.reach(span); i, position = i+1, position+pageSlots {
		offsets[i] = b.cache.offset(b.slot(t, position), t.kvHead)
	}
}

func (b *backend) readSpan(s *scratch, index, span int) kernel.Pages {
	pages := b.findPages(s, &b.plan.tasks[index], span)
	b.planPrefetch(s, index, span)
	return pages
}

// findPages returns the pages of a span. Unless blocks are whole pages, it has
// to line the positions up in a copy.
func (b *backend) findPages(s *scratch, t *task, span int) kernel.Pages {
	if b.spec.BlockSize%pageSlots == 0 {
		b.listPages(&s.offsets, t, span)
		return kernel.Pages{DType: b.layout.dtype, Data: b.cache.data, Offsets: s.offsets[:]}
	}
	for position := max(t.first, span*spanLen); position < t.reach(span); position++ {
		i := position - t.start(span)
		offset, slot := i/pageSlots*b.cache.pageBytes, b.slot(t, position)
		s.offsets[i/pageSlots] = offset
		b.layout.move(s.gathered[offset:], i%pageSlots, b.cache.page(slot, t.kvHead), slot%pageSlots)
	}
	return kernel.Pages{DType: b.layout.dtype, Data: s.gathered, Offsets: s.offsets[:]}
}

// planPrefetch keeps memory busy throughout a span: its values arrive while its
// scores are computed, and while they are summed, the keys that this worker is
// likely to need next.
func (b *backend) planPrefetch(s *scratch, index, span int) {
	next := &b.plan.tasks[index]
	if span++; next.span != wholeTask || span == next.endSpan() {
		next = &b.plan.tasks[min(index+1, len(b.plan.tasks)-1)]
		span = max(next.firstSpan(), next.span)
	}
	s.ahead[1] = s.offsets
	b.listPages(&s.ahead[1], next, span)
	for i, offset := range s.offsets {
		s.ahead[0][i] = offset + b.layout.valuesAt(0, 0)
		s.ahead[1][i] -= b.layout.valuesAt(0, 0)
	}
}
