package conformance

import (
	"slices"

	"github.com/belay-engine/belay/plugin"
)

// stateChecks cover a group of [plugin.RecurrentState], beside one of full attention.
func stateChecks() []check {
	return slices.Concat([]check{
		{name: "one_token", suspect: "the convolution's last tap, the grouping of value heads, or SiLUGate", run: func(d *driver) {
			d.generate(1, d.add(d.text(0, 1), greedy()), d.add(d.text(1, 1), greedy()))
		}},
		{name: "prefill", suspect: "the decay, the convolution, or the state between a kernel's chunks of 64 tokens", run: func(d *driver) {
			d.generate(1, d.add(d.text(0, 70), scored()), d.add(d.text(1, 5), scored()))
		}},
		again("model/decode", "a state that is not updated in place, or lacks the convolution's last inputs"),
		{name: "chunks", suspect: "a chunk that starts from zeros, or is shorter than the convolution", run: func(d *driver) {
			r := d.add(d.text(0, 80), scored())
			for _, n := range []int{2, 1, 2, 67, 1, 7} {
				d.step(r.chunk(n))
			}
		}},
		{name: "reuse", suspect: "a state that is not cleared: at position 0 it is zeros, whatever the block holds", run: stateReuse},
		{name: "copy", suspect: "a state that is written where it was read, and not to the request's second block", run: func(d *driver) {
			moving, staying := d.add(d.text(0, 12), scored()), d.add(d.text(1, 5), greedy())
			moving.movesState = true
			d.step(moving.chunk(6), staying.rest())
			d.generate(3, moving, staying)
		}},
		{name: "checkpoint", suspect: "a checkpoint that is not written, or is changed by a request that reads it", run: stateCheckpoint},
		{name: "drafts", needs: plugin.VerifyDrafts, suspect: "the state after each draft, which has a block of its own", run: func(d *driver) {
			r := d.solo(d.text(0, 5), greedy(), 1)
			for right := range maxDrafts + 1 {
				d.step(r.rest(d.guess(r, right)...))
			}
			fresh := d.add(d.text(1, 6), greedy())
			d.step(fresh.rest(d.guess(fresh, 1)...), r.rest())
			d.generate(2, r, fresh)
		}},
		overlapOnCache("a state's blocks that are not swapped by the number of accepted drafts"),
		{name: "bad_blocks", suspect: "a step that is not validated as a whole before any of it is applied", run: badStates},
	}, workloadChecks("a state with drafts, after a preemption, or of another row of the batch"), []check{
		again("batch/fill_and_drain", "padding that is written to the state in block 0"),
	})
}

// stateReuse starts a prompt, a single token and a resumed request on used blocks.
func stateReuse(d *driver) {
	for _, n := range []int{6, 1} {
		d.finish(d.solo(d.text(0, 12), greedy(), 1))
		d.solo(d.text(1, n), scored(), 2)
	}
	r := d.solo(d.text(0, 12), greedy(), 2)
	d.preempt(r)
	d.generate(2, r)
}

// stateCheckpoint has requests start from a state that its owner has gone on from.
func stateCheckpoint(d *driver) {
	size := d.config.BlockSize
	fork := func(number, n int) *request {
		return d.add(slices.Concat(d.text(0, size), d.text(number, n)), greedy())
	}
	owner, one, several, late := fork(1, 4), fork(2, 1), fork(3, 5), fork(4, 3)
	d.step(owner.chunk(max(size/2, 1)))
	owner.movesState = true
	d.step(owner.chunk(size - size/2))
	d.generate(2, owner)
	d.hit(one, owner, 1)
	d.hit(several, owner, 1)
	d.generate(2, one, several, owner)
	d.step(late.chunk(2))
	d.preempt(late)
	d.hit(late, owner, 1)
	d.finish(owner)
	d.generate(2, late, one)
}

func badStates(d *driver) {
	r, g := d.solo(d.text(0, 5), greedy(), 1), d.group(plugin.RecurrentState)
	for _, bad := range []struct {
		fault string
		spoil func(read, write int32) []int32
	}{
		{"a request has no block to write its state to", func(read, _ int32) []int32 { return []int32{read} }},
		{"a request past position 0 has no state to read", func(_, write int32) []int32 { return []int32{plugin.NoBlock, write} }},
		{"a state's block is outside the pool", func(read, _ int32) []int32 { return []int32{read, int32(len(d.pools[g].holders))} }},
	} {
		p := d.plan(r.rest())
		states := &p.Cached[0].Blocks[g]
		*states = bad.spoil((*states)[0], (*states)[1])
		d.refuse(p, bad.fault)
	}
	d.generate(2, r)
}
