package conformance

import (
	"math"
	"slices"

	"github.com/belay-engine/belay/plugin"
)

func batchChecks() []check {
	return []check{
		{name: "batch/fill_and_drain", suspect: "padding that is written to block 0, or left over from a larger step", run: fillAndDrain},
		{name: "batch/row_reuse_after_condense", suspect: "a stale row: condense or add leaves an earlier request's state in it", run: func(d *driver) {
			a, b := d.add(d.text(0, 4), greedy()), d.add(d.text(1, 9), only(5))
			d.generate(2, a, b)
			d.finish(a)
			d.generate(1, b)
			d.generate(3, b, d.add(d.text(2, 3), greedy()))
		}},
		{name: "batch/swap", suspect: "per-row state that is not swapped when decodes are moved before prefills", run: func(d *driver) {
			prefill, decode := d.add(d.text(0, 12), only(10, 11)), d.add(d.text(1, 3), only(20, 21))
			d.step(prefill.chunk(4), decode.rest())
			d.step(prefill.chunk(4), decode.rest())
			d.generate(3, prefill, decode)
		}},
		{name: "batch/unscheduled_request_returns", suspect: "state that is lost when a request leaves the batch for a step", run: func(d *driver) {
			idle, others := d.add(d.text(5, 7), penalised()), d.crowd(2)
			d.generate(3, idle, others[0])
			d.generate(2, others...)
			d.generate(4, others[1], idle)
		}},
		{name: "batch/id_reuse", suspect: "a finished id that is not forgotten", run: func(d *driver) {
			old := d.solo(d.text(0, 6), only(5), 2)
			d.finish(old)
			d.step()
			d.generate(2, d.withID(old.id, d.text(1, 4)))
		}},
		{name: "batch/id_reuse_in_one_step", suspect: "new requests that are added before finished ones are forgotten", run: func(d *driver) {
			old := d.solo(d.text(0, 6), only(5), 2)
			d.finish(old)
			d.generate(2, d.withID(old.id, d.text(1, 4)))
		}},
		{name: "batch/extreme_ids", suspect: "an id that is narrowed, or 0 as a mark for an empty row", run: func(d *driver) {
			d.generate(2, d.withID(0, d.text(0, 3)), d.withID(1<<32, d.text(1, 4)), d.withID(math.MaxUint64, d.text(2, 5)))
		}},
	}
}

func resumeChecks() []check {
	return []check{
		{name: "resume/on_other_blocks", suspect: "blocks that are appended on resume, where they must replace the old ones", run: func(d *driver) {
			r, heir := d.solo(d.text(0, 6), greedy(), 3), d.add(d.text(1, 7), greedy())
			d.give(heir, d.preempt(r)...)
			d.generate(1, heir)
			d.generate(3, r, heir)
		}},
		{name: "resume/in_chunks", suspect: "a prefill that is taken to end with the prompt, not with the earlier output", run: func(d *driver) {
			r := d.solo(d.text(0, 6), penalised(), 5)
			d.preempt(r)
			d.prefill(r, 4)
			d.generate(4, r)
		}},
		{name: "resume/with_prefix_hit", suspect: "a resumed request that is taken to start at position 0", run: func(d *driver) {
			r := d.solo(d.text(0, d.config.BlockSize+3), greedy(), 3)
			d.give(r, d.preempt(r)[0])
			r.computed = d.config.BlockSize
			d.generate(3, r)
		}},
		{name: "resume/output_truncated", since: 3, suspect: "tokens or penalty counts that outlive the host's NumOutput", run: func(d *driver) {
			r := d.solo(d.text(0, 6), penalised(), 8)
			r.tokens = r.tokens[:len(r.tokens)-5]
			r.computed = len(r.tokens) - 1
			d.generate(6, r)
		}},
		{name: "resume/in_a_new_process", suspect: "a new request's Output, which is known tokens but no part of the prompt", run: func(d *driver) {
			r := d.restart(d.solo(d.text(0, 6), penalised(), 5))
			d.prefill(r, 4)
			d.generate(5, r)
		}},
	}
}

// only is greedy among the given tokens.
func only(tokens ...int32) plugin.Sampling {
	s := greedy()
	s.AllowedTokens = tokens
	return s
}

func (d *driver) withID(id plugin.RequestID, prompt []int32) *request {
	r := d.add(prompt, greedy())
	r.id = id
	return r
}

// fillAndDrain decodes at every batch size, and so with every amount of padding.
func fillAndDrain(d *driver) {
	requests := d.crowd(maxNumSeqs)
	for _, p := range d.pools {
		p.next = 0
	}
	d.generate(1, requests...)
	for len(requests) > 1 {
		d.generate(1, requests...)
		middle := len(requests) / 2
		d.finish(requests[middle])
		requests = slices.Delete(requests, middle, middle+1)
	}
	d.generate(2, requests[0], d.add(d.text(20, 9), greedy()))
}
