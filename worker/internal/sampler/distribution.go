package sampler

import (
	"bytes"
	"math"
	"math/bits"
)

// A token's depth is (highest logit - its logit) / temperature, in fixed point:
// a byte that is its bucket, then fineBits more. Its weight is e^-depth, as an
// integer, so that sums are exact in any order.
const (
	numBuckets    = 256
	bucketsPerNat = 8
	fineBits      = 12
	depthsPerNat  = bucketsPerNat << fineBits
	// maxDepth is 32 nats. A token at that depth has a weight of zero.
	maxDepth = numBuckets<<fineBits - 1

	// fullWeight is the weight at depth 0. It leaves room for 2²³ tokens.
	fullWeight = 1 << 40
	// fineScaleBits is the precision of the factors within a bucket.
	fineScaleBits = 23
)

// tally holds the count and the total weight of a set of tokens.
type tally struct {
	weight uint64
	count  int
}

type histogram [numBuckets]tally

// reach returns the first bucket at which the running sum, from before, attains
// either part of goal, and the sum before that bucket.
func (h *histogram) reach(before, goal tally) (int, tally) {
	for b, t := range h[:numBuckets-1] {
		sum := tally{before.weight + t.weight, before.count + t.count}
		if sum.weight >= goal.weight || sum.count >= goal.count {
			return b, before
		}
		before = sum
	}
	return numBuckets - 1, before
}

// distribution is the softmax of one row, arranged so that a place in the order
// of falling logits can be found without sorting.
type distribution struct {
	// coarse and fine hold e^-depth for the two parts of a depth.
	coarse [numBuckets]uint64
	fine   [1 << fineBits]uint32

	logits []float32
	ruler
	buckets    []byte // by token
	histogram  histogram
	candidates []candidate // scratch, with room for every token
}

type candidate struct{ key, weight uint64 }

// ruler converts logits to depths.
type ruler struct {
	highest, scale float32
	// Depths past cutoff count as maxDepth.
	cutoff uint32
}

func newRuler(highest, temperature, minP float32) ruler {
	return ruler{
		highest: highest,
		scale:   float32(min(depthsPerNat/float64(temperature), math.MaxFloat32)),
		cutoff:  uint32(min(math.Round(-math.Log(float64(minP))*depthsPerNat), maxDepth)),
	}
}

// depth has no branch: in the tail, either side of the cutoff is as likely.
func (r ruler) depth(logit float32) uint32 {
	// Adding 2²³ leaves the nearest integer in the low bits, and anything too
	// large for that, infinity included, past the cutoff.
	const bias, biasBits = 1 << 23, (127 + 23) << 23
	depth := math.Float32bits(float32((r.highest-logit)*r.scale)+bias) - biasBits
	return (depth | uint32(int32(r.cutoff-depth)>>31)) & maxDepth
}

func newDistribution(vocabSize int) distribution {
	d := distribution{buckets: make([]byte, vocabSize), candidates: make([]candidate, 0, vocabSize)}
	for i := range d.coarse {
		d.coarse[i] = uint64(math.Round(fullWeight * math.Exp(-float64(i)/bucketsPerNat)))
	}
	for i := range d.fine {
		d.fine[i] = uint32(math.Round(1 << fineScaleBits * math.Exp(-float64(i)/depthsPerNat)))
	}
	return d
}

func (d *distribution) weight(depth uint32) uint64 {
	return d.coarse[byte(depth>>fineBits)] * uint64(d.fine[depth%(1<<fineBits)]) >> fineScaleBits
}

// weigh takes a row and returns its total weight. Tokens less than minP as
// likely as the likeliest weigh nothing.
func (d *distribution) weigh(logits []float32, highest, temperature, minP float32) uint64 {
	r := newRuler(highest, temperature, minP)
	d.logits, d.ruler, d.histogram = logits, r, histogram{}
	buckets := d.buckets[:len(logits)]
	for i, logit := range logits {
		depth := r.depth(logit)
		bucket := byte(depth >> fineBits)
		buckets[i] = bucket
		d.histogram[bucket].weight += d.weight(depth)
		d.histogram[bucket].count++
	}
	var total uint64
	for _, t := range &d.histogram {
		total += t.weight
	}
	return total
}

// reach returns the first token at which the running sum attains either part of
// goal, and the weight up to and including it. Both parts are positive, and the
// weight is at most the total.
func (d *distribution) reach(goal tally) (int32, uint64) {
	bucket, before := d.histogram.reach(tally{}, goal)
	found := d.candidates[:0]
	for token := 0; len(found) < d.histogram[bucket].count; token++ {
		token += bytes.IndexByte(d.buckets[token:], byte(bucket))
		logit := d.logits[token]
		found = append(found, candidate{orderKey(logit, token), d.weight(d.depth(logit))})
	}
	for len(found) > 1 {
		found, before = narrow(found, before, goal)
	}
	return tokenOf(found[0].key), before.weight + found[0].weight
}

// narrow is a round of radix selection: it spreads the candidates over buckets by
// key, and keeps the one that reaches goal. Eight rounds exhaust any key, so a flat
// row, whose tokens all share a depth bucket, still takes linear time.
func narrow(found []candidate, before, goal tally) ([]candidate, tally) {
	first, last := found[0].key, found[0].key
	for _, c := range found {
		first, last = min(first, c.key), max(last, c.key)
	}
	shift := uint(max(bits.Len64(last-first)-8, 0))
	var h histogram
	for _, c := range found {
		t := &h[byte((c.key-first)>>shift)]
		t.weight += c.weight
		t.count++
	}
	bucket, before := h.reach(before, goal)
	kept := found[:0]
	for _, c := range found {
		if (c.key-first)>>shift == uint64(bucket) {
			kept = append(kept, c)
		}
	}
	return kept, before
}
