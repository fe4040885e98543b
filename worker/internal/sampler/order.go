package sampler

import (
	"math"
	"slices"
)

// orderKey packs a token and its logit so that keys rise as logits fall, and
// with the id among equal logits.
func orderKey(logit float32, token int) uint64 {
	b := math.Float32bits(logit)
	if logit >= 0 {
		b = ^b &^ (1 << 31) // Both zeros become the same key.
	}
	return uint64(b)<<32 | uint64(token)
}

func tokenOf(key uint64) int32 { return int32(uint32(key)) }

func logitOf(key uint64) float32 {
	b := uint32(key >> 32)
	if b < 1<<31 {
		b = ^b &^ (1 << 31)
	}
	return math.Float32frombits(b)
}

// likeliest appends to the empty keys those of the first n tokens, in order.
func likeliest(keys []uint64, logits []float32, n int) []uint64 {
	n = min(n, len(logits))
	for i, logit := range logits[:n] {
		keys = append(keys, orderKey(logit, i))
	}
	for i := n; ; {
		slices.Sort(keys)
		keys = keys[:n]
		if i == len(logits) {
			return keys
		}
		// Only a token that beats the nth so far can be among the first n.
		bar := logits[tokenOf(keys[n-1])]
		for ; len(keys) < 2*n; i++ {
			if i += skipAtMost(logits[i:], bar); i == len(logits) {
				break
			}
			keys = append(keys, orderKey(logits[i], i))
		}
	}
}

// rank returns a token's place in the order, from 1.
func rank(logits []float32, token int32) int {
	place, logit := 1, logits[token]
	for _, v := range logits[:token] {
		place += oneIf(v >= logit)
	}
	for _, v := range logits[token:] {
		place += oneIf(v > logit)
	}
	return place
}

// oneIf compiles to no branch.
func oneIf(b bool) int {
	if b {
		return 1
	}
	return 0
}
