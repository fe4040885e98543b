package sampler

import (
	"math"
	"math/bits"
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

// Want returns the least that a pick needs of the logits for this position, and
// for any later one.
func (c *Controls) Want(position int, masked bool) device.Want {
	if masked || c.logprobs || c.adjusts(position) {
		return device.Want{Kind: device.WantRow}
	}
	return c.reduction()
}

func (c *Controls) reduction() device.Want {
	if c.greedy() {
		return device.Want{Kind: device.WantBest}
	}
	return device.Want{Kind: device.WantLikeliest, Temperature: c.temperature}
}

// PickFrom returns the token that Pick would at this position, up to the rounding
// of LogSum, given what [Controls.Want] or [Adjustments.Want] asked for in place of the
// whole row. It reports false if only the whole row can tell.
func (s *Sampler) PickFrom(selected device.Selection, c *Controls, position int) (token int32, ok bool) {
	if !(math.Abs(float64(selected.LogSum)) <= math.MaxFloat32) || len(selected.Tokens) == 0 {
		return 0, false
	}
	if c.greedy() {
		token, ok = selected.Tokens[0], true
	} else {
		token, ok = s.drawFrom(selected, c, random(c.seed, c.sampleIndex, position+c.shift))
	}
	return token, ok && token >= 0 && int(token) < len(s.adjusted)
}

// drawFrom is draw with the total weight known only to lie between two bounds.
// Every stage is monotonic in the total, so if both give one token, that is it.
func (s *Sampler) drawFrom(selected device.Selection, c *Controls, u uint64) (int32, bool) {
	list, vocab := &s.shortlist, len(s.adjusted)
	highest := slices.Max(selected.Logits)
	list.fill(selected, &s.dist, newRuler(highest, c.temperature, c.minP), vocab)
	if len(list.sums) == 0 {
		return 0, false
	}
	kept := vocab
	if c.topK > 0 {
		kept = min(c.topK, vocab)
	}
	known := min(kept, len(list.sums))
	low := list.sums[known-1]
	high := low + uint64(kept-known)*list.rest
	if kept == vocab && c.minP == 0 {
		total := fullWeight * math.Exp(float64(selected.LogSum)-float64(highest)/float64(c.temperature))
		low = min(max(uint64(min(total, float64(high))), low), high)
		high = low
	}
	if c.topP > 0 && c.topP < 1 {
		low, _ = list.ceiling(share(c.topP, low))
		_, high = list.ceiling(share(c.topP, high))
	}
	first, last := list.draw(u, low), list.draw(u, high)
	if first != last || first == len(list.sums) {
		return 0, false
	}
	return tokenOf(list.keys[first]), true
}

// shortlist is the start of a row's tokens, in order of falling logit.
type shortlist struct {
	keys []uint64
	// sums holds the running weight.
	sums []uint64
	// rest is the most that a token after the list weighs.
	rest uint64
}

func (l *shortlist) fill(selected device.Selection, d *distribution, r ruler, vocab int) {
	lowest := slices.Min(selected.Logits)
	l.keys, l.sums, l.rest = l.keys[:0], l.sums[:0], d.weight(r.depth(lowest))
	for i, logit := range selected.Logits {
		// A token that the device left out may tie with its last, and come first.
		if logit > lowest || len(selected.Logits) == vocab {
			l.keys = append(l.keys, orderKey(logit, int(uint32(selected.Tokens[i]))))
		}
	}
	slices.Sort(l.keys)
	var sum uint64
	for _, key := range l.keys {
		sum += d.weight(r.depth(logitOf(key)))
		l.sums = append(l.sums, sum)
	}
}

// ceiling bounds the first running weight that is at least goal.
func (l *shortlist) ceiling(goal uint64) (low, high uint64) {
	if i, _ := slices.BinarySearch(l.sums, goal); i < len(l.sums) {
		return l.sums[i], l.sums[i]
	}
	return goal, goal + l.rest
}

// draw returns the place of the token at u/2⁶⁴ of total, or the list's length.
func (l *shortlist) draw(u, total uint64) int {
	below, _ := bits.Mul64(u, total)
	i, _ := slices.BinarySearch(l.sums, below+1)
	return i
}
