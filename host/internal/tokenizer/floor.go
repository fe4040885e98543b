package tokenizer

import (
	"slices"
	"unicode/utf8"
)

// tokenFloor gives a lower bound on the tokens of a word without encoding it.
//
// Each byte weighs one over the length of the longest token that contains it. The bytes of any
// token then weigh at most 1, so a text has at least as many tokens as it weighs. A byte that the
// model may drop, or fuse into an unknown token, weighs nothing.
type tokenFloor [256]uint32

// wholeToken is a weight of 1. Weights are rounded down, which keeps the bound safe.
const wholeToken = 1 << 20

func newTokenFloor(model *bpe) *tokenFloor {
	var longest [256]int
	for piece := range model.vocab {
		if model.byteLevel {
			piece = fromByteLevel(piece)
		}
		for i := range len(piece) {
			longest[piece[i]] = max(longest[piece[i]], len(piece))
		}
	}
	// Without every fallback byte, there is no telling from one byte whether its character is known.
	fallback := !slices.Contains(model.byteIDs[:], noToken)
	floor := new(tokenFloor)
	for b := range floor {
		kept := model.byteIDs[b] != noToken
		if !model.byteLevel {
			kept = fallback || b < utf8.RuneSelf && model.lookup(string(rune(b))) != noToken
		}
		if kept {
			floor[b] = uint32(wholeToken / max(longest[b], 1))
		}
	}
	return floor
}

// before returns the floor of a normalized text that p has yet to cut into words. If p removes
// text, then no byte is certain to reach the model, and only the words can be weighed.
func (f *tokenFloor) before(p preTokenizer) *tokenFloor {
	if p.removes {
		return new(tokenFloor)
	}
	floor := *f
	if p.metaspace != "" {
		floor[' '] = floor[p.metaspace[0]]
	}
	return &floor
}

// exceeds reports whether text is certain to have more than limit tokens.
func (f *tokenFloor) exceeds(text string, limit int) bool {
	if len(text) <= limit {
		return false
	}
	room := int64(limit) * wholeToken
	for i := range len(text) {
		if room -= int64(f[text[i]]); room < 0 {
			return true
		}
	}
	return false
}
