package conformance

import "slices"

// modelChecks each need a little more of the model than the one before.
func modelChecks() []check {
	return []check{
		{name: "model/one_token", suspect: "the grouping of heads (query head h reads KV head h/(heads/kvHeads)), " +
			"or an operator other than RoPE: with one token, attention only copies its value",
			run: func(d *driver) {
				for _, token := range []int32{0, 77, int32(d.model.VocabSize - 1)} {
					d.solo([]int32{token}, greedy(), 1)
				}
			}},
		{name: "model/causal_mask", suspect: "the causal mask, or else RoPE or the scale of the scores", run: func(d *driver) {
			d.solo(d.text(0, 12), scored(), 1)
		}},
		{name: "model/decode", suspect: "the slots that keys and values are stored at, or a decoded token's position or length", run: func(d *driver) {
			d.solo(d.text(0, 3), greedy(), 10)
		}},
	}
}

// expect fails unless a step ran in the given state, or the worker names none.
func (d *driver) expect(want, got string) {
	d.require(got == "" || got == want, "step %d must run in the attention state %s, but the worker reports %s", d.lastStep, want, got)
}

func attentionChecks() []check {
	return []check{
		{name: "state/prefill_no_cache", suspect: "attention that crosses from one packed request into the next", run: func(d *driver) {
			a, b, c := d.add(d.text(0, d.config.BlockSize+3), scored()), d.add(d.text(1, 1), scored()), d.add(d.text(2, 7), scored())
			d.expect("PrefillNoCache", d.step(a.rest(), b.rest(), c.rest()))
			d.expect("PrefillNoCache", d.step(d.add(d.text(3, 1), greedy()).rest()))
		}},
		{name: "state/decode_only", suspect: "the decode operator's lengths or block table", run: func(d *driver) {
			a, b, c := d.solo(d.text(0, d.config.BlockSize+3), greedy(), 1), d.solo(d.text(1, 2), greedy(), 1), d.add(d.text(2, 7), scored())
			d.step(c.chunk(6))
			for range 3 {
				d.expect("DecodeOnly", d.step(a.rest(), b.rest(), c.rest()))
			}
		}},
		{name: "state/chunked_prefill", suspect: "query ends and KV lengths that are mixed up, or a mask that is not aligned bottom-right", run: func(d *driver) {
			a, b, c := d.solo(d.text(1, 6), greedy(), 1), d.add(d.text(0, d.config.BlockSize+9), scored()), d.add(d.text(2, 10), scored())
			d.step(b.chunk(4))
			state := d.step(b.rest(), c.chunk(3), a.rest())
			if d.config.ChunkedPrefill {
				d.expect("ChunkedPrefill", state)
			}
			d.generate(2, a, b, c)
		}},
		{name: "chunks/against_whole", suspect: "positions that restart with each chunk, or a chunk that does not see the cache", run: func(d *driver) {
			size := d.config.BlockSize
			prompt := d.text(0, 2*size+3)
			d.solo(prompt, greedy(), 1)
			for _, chunk := range []int{size/3 + 1, size, size + 1} {
				d.prefill(d.add(prompt, greedy()), chunk)
			}
		}},
		{name: "chunks/of_one_token", suspect: "a one-token chunk that is taken for a decode, and sampled", run: func(d *driver) {
			d.prefill(d.add(d.text(1, 6), scored()), 1)
		}},
	}
}

func blockChecks() []check {
	return []check{
		{name: "blocks/boundary", suspect: "a slot that is off by one at the edge of a block, or new blocks that are not appended", run: func(d *driver) {
			size := d.config.BlockSize
			d.generate(3, d.add(d.text(0, max(size-1, 1)), greedy()), d.add(d.text(1, size), greedy()), d.add(d.text(0, size+1), greedy()))
		}},
		{name: "blocks/scattered", suspect: "code that takes a request's blocks to be consecutive, or reserves the first or the last", run: func(d *driver) {
			size, last := d.config.BlockSize, int32(d.config.NumBlocks-1)
			a, b := d.add(d.text(0, 2*size+3), greedy()), d.add(d.text(1, 2*size+1), greedy())
			d.give(a, last, 0, 5)
			d.give(b, 6, 4, 1)
			d.step(a.chunk(size+1), b.rest())
			d.generate(3, a, b)
		}},
		{name: "blocks/stale_contents", suspect: "attention that reads past a request's length", run: func(d *driver) {
			old := d.solo(d.text(0, d.config.BlockSize+3), greedy(), 1)
			r := d.add(d.text(1, 2), greedy())
			d.give(r, old.blocks[0]...)
			d.finish(old)
			d.generate(3, r)
		}},
		{name: "blocks/up_to_max_model_len", suspect: "a block table or a graph that is too narrow for a last, partial block", run: func(d *driver) {
			d.solo(d.text(0, d.config.MaxModelLen-3), greedy(), 3)
		}},
		{name: "prefix/hit", suspect: "a new request's NumComputed, which positions and lengths must start from", run: prefixHit},
		{name: "prefix/hit_is_not_recomputed", suspect: "a worker that ignores the prefix hit, and writes to blocks that it shares", run: func(d *driver) {
			// Only prompt logprobs reveal which positions were computed.
			size := d.config.BlockSize
			owner, r := d.solo(d.text(0, size+2), greedy(), 1), d.add(d.text(0, size+6), scored())
			d.hit(r, owner, 1)
			d.generate(2, r, owner)
		}},
		{name: "prefix/written_in_the_same_step", suspect: "a layer that attends for one request before it has stored the keys of all", run: func(d *driver) {
			size := d.config.BlockSize
			owner := d.add(d.text(1, 2*size+1), greedy())
			// The reader with one token is a decode, which a worker may put first.
			one, several := d.add(d.text(1, size+1), greedy()), d.add(d.text(1, 2*size+4), greedy())
			d.hit(one, owner, 1)
			d.hit(several, owner, 2)
			d.generate(2, owner, one, several)
		}},
	}
}

func prefixHit(d *driver) {
	size := d.config.BlockSize
	owner := d.solo(d.text(0, 2*size+3), greedy(), 1)
	same, exact, fork := d.add(d.text(0, 2*size+3), greedy()), d.add(d.text(0, 2*size), greedy()), d.add(slices.Concat(d.text(0, size), d.text(2, 5)), greedy())
	d.hit(same, owner, 2)
	d.hit(exact, owner, 1)
	d.hit(fork, owner, 1)
	d.generate(1, same, exact, fork)
	d.generate(1, owner, same, exact, fork)
	d.finish(owner)
	d.generate(1, same, exact, fork)
}
