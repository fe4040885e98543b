package matcher

import (
	"errors"
	"slices"
)

// ErrAllBarred is the error of a text that could go on only by completing a bad word.
var ErrAllBarred = errors.New("bad_words bars every token that the request's constraint or allowed_token_ids leaves")

// BadWords holds runs of tokens that a text may not have. The zero value has none.
type BadWords struct {
	words   [][]int32
	longest int
}

// Add adds a run, and ignores an empty one.
func (b *BadWords) Add(word []int32) {
	if len(word) > 0 {
		b.words, b.longest = append(b.words, word), max(b.longest, len(word))
	}
}

// Bytes returns the memory of the runs.
func (b *BadWords) Bytes() (n int64) {
	const sliceBytes = 24
	for _, word := range b.words {
		n += 4 * int64(cap(word))
	}
	return n + sliceBytes*int64(cap(b.words))
}

// remember returns as much of recent and token as a word can have before its last
// token. It leaves recent unchanged.
func (b *BadWords) remember(recent []int32, token int32) []int32 {
	if b.longest < 2 {
		return nil
	}
	return append(slices.Clip(recent[max(0, len(recent)-(b.longest-2)):]), token)
}

// bar clears from a mask each token that would complete a word after recent.
func (b *BadWords) bar(mask []uint32, recent []int32) {
	for _, word := range b.words {
		head, last := word[:len(word)-1], word[len(word)-1]
		if len(head) <= len(recent) && slices.Equal(head, recent[len(recent)-len(head):]) {
			mask[last/32] &^= 1 << (last % 32)
		}
	}
}

// allowsAny reports whether a mask has one of the tokens, or any at all if the list is empty.
func allowsAny(mask []uint32, tokens []int32) bool {
	if len(tokens) == 0 {
		return slices.ContainsFunc(mask, func(word uint32) bool { return word != 0 })
	}
	return slices.ContainsFunc(tokens, func(token int32) bool { return mask[token/32]>>(token%32)&1 != 0 })
}
