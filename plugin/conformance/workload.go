package conformance

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"

	"github.com/belay-engine/belay/plugin"
)

// workloadTokens is how many tokens each request of the workload generates.
const workloadTokens = 8

// workload adds requests with many kinds of sampling. The last shares its first
// block of tokens with the first.
func (d *driver) workload() []*request {
	size := d.config.BlockSize
	random := plugin.Sampling{Temperature: 0.8, TopK: 40, TopP: 0.9, MinP: 0.02, Seed: 11, Logprobs: true}
	requests := []*request{
		d.add(d.text(0, 2*size+3), greedy()),
		d.add(d.text(1, size+1), scored()),
		d.add(d.text(2, 1), random),
		d.add(d.text(3, 9), penalised()),
		d.add(d.text(4, 5), plugin.Sampling{Temperature: 1.2, RepetitionPenalty: 1.3, Seed: 12}),
		d.add(d.text(5, 13), greedy()),
		d.add(slices.Concat(d.text(0, size), d.text(6, 4)), random),
	}
	if d.description.Has(plugin.GrammarMasks) {
		requests[5].grammar = everySeventh
	}
	return requests
}

// mixedWorkload runs the workload as a busy host would: requests arrive late, wait,
// come in uneven chunks, hit a prefix, are preempted once and, if allowed, have drafts.
func (d *driver) mixedWorkload() []*request {
	requests, size := d.workload(), d.config.BlockSize
	first, last := requests[0], requests[len(requests)-1]
	rng := rand.New(rand.NewPCG(3, 4))
	preempted := map[*request]bool{}
	for step := 0; slices.ContainsFunc(requests, func(r *request) bool { return slices.Contains(d.live, r) }); step++ {
		if last.blocks == nil && !last.known && first.computed >= size {
			d.hit(last, first, 1)
		}
		var shares []share
		for i, r := range requests {
			switch n := len(r.output()); {
			case !slices.Contains(d.live, r), step < i, r == last && r.blocks == nil && !r.known, rng.IntN(8) == 0:
			case n >= workloadTokens:
				d.finish(r)
			case n > i && !preempted[r]:
				preempted[r] = true
				d.preempt(r)
			case d.config.NumSpeculativeTokens > 0 && r.computed == len(r.tokens)-1:
				shares = append(shares, r.rest(d.guess(r, rng.IntN(maxDrafts+1))...))
			case r == first && r.computed < size && d.group(plugin.RecurrentState) >= 0:
				// The prefix hit needs a state from the end of the block.
				shares = append(shares, r.chunk(size-r.computed))
			default:
				shares = append(shares, r.chunk(2+rng.IntN(size+size/2)))
			}
		}
		d.step(shares...)
	}
	return requests
}

const batchDependentSum = "a sum whose order depends on the batch; if that is intended, do not declare batch_invariant"

func mixedAgainstAlone(d *driver) {
	alone := d.workload()
	for _, r := range alone {
		d.generate(workloadTokens, r)
	}
	d.identical("alone", alone, "in a mixed workload", d.mixedWorkload())
}

// invarianceChecks use the preferred dtype, which is what people run.
func invarianceChecks() []check {
	against := func(d *driver, s settings) {
		s.dtype = d.description.DTypes[0]
		d.use(s)
		mixedAgainstAlone(d)
	}
	return []check{
		{name: "invariance/mixed_against_alone", needs: plugin.BatchInvariant, bare: true, once: true, suspect: batchDependentSum, run: func(d *driver) {
			against(d, settings{})
		}},
		{name: "invariance/with_drafts", needs: plugin.BatchInvariant, bare: true, once: true, suspect: batchDependentSum, run: func(d *driver) {
			d.need(plugin.VerifyDrafts)
			against(d, settings{drafts: maxDrafts})
		}},
		{name: "invariance/across_revisions", needs: plugin.BatchInvariant, bare: true, once: true, run: acrossRevisions,
			suspect: "a shim that loses something, or results that differ from one process to the next"},
	}
}

func acrossRevisions(d *driver) {
	if len(d.revisions) == 1 {
		d.skipf("only revision %d is tested", d.revision)
	}
	var first []*request
	for i, revision := range d.revisions {
		d.use(settings{revision: revision, dtype: d.description.DTypes[0]})
		got := d.mixedWorkload()
		if i == 0 {
			first = got
		}
		d.identical(fmt.Sprint("under revision ", d.revisions[0]), first, fmt.Sprint("under revision ", revision), got)
	}
}

// identical compares two runs of the workload bit for bit.
func (d *driver) identical(aHow string, a []*request, bHow string, b []*request) {
	for i := range a {
		same := func(what string, position int, x, y any) {
			d.require(reflect.DeepEqual(x, y), "the plugin declares batch_invariant, but request %d of the workload has at position %d the %s %v %s, and %v %s",
				i, position, what, x, aHow, y, bHow)
		}
		for position := range a[i].numPrompt {
			same("logprobs", position, a[i].promptLogprobs[position], b[i].promptLogprobs[position])
		}
		for n := range workloadTokens {
			same("token", a[i].numPrompt+n, a[i].output()[n], b[i].output()[n])
			if a[i].sampling.Logprobs {
				same("logprobs", a[i].numPrompt+n, a[i].logprobs[n], b[i].logprobs[n])
			}
		}
	}
}
