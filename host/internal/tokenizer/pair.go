package tokenizer

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
)

// Truncation says which end of an over-long text is cut off.
type Truncation int

const (
	// NoTruncation refuses an over-long input.
	NoTruncation Truncation = iota
	// TruncateRight keeps the start of each text.
	TruncateRight
	// TruncateLeft keeps the end of each text.
	TruncateLeft
)

// PairOptions adjusts EncodePair.
type PairOptions struct {
	// AddSpecial adds the post-processor's tokens, such as [CLS] and [SEP].
	AddSpecial bool
	// MaxTokens, if positive, is the most ids that the result may have, the post-processor's included.
	MaxTokens int
	// Truncate shortens the texts to fit MaxTokens, the longer one first, and keeps the
	// post-processor's tokens. It is Hugging Face's longest_first.
	Truncate Truncation
}

// TruncationSide returns the end at which transformers truncates with this tokenizer.
func (t *Tokenizer) TruncationSide() Truncation {
	return t.truncationSide
}

// EncodePair returns the ids of a text, or of two if second is not nil, and the token type of each.
//
// complete is false if the input has more than opts.MaxTokens ids. ids and types are then truncated,
// or nil with NoTruncation. Either way, it encodes little more of a huge text than the result needs.
// It fails if ctx ends, if there is no template for a pair, or if no truncation can fit.
func (t *Tokenizer) EncodePair(ctx context.Context, first string, second *string, opts PairOptions) (ids, types []int32, complete bool, err error) {
	wrap, texts := t.post.single, [2]string{first}
	if second != nil {
		wrap, texts[1] = t.post.pair, *second
	}
	if wrap == nil {
		return nil, nil, false, errors.New("the tokenizer's post-processor has no template for a pair of texts")
	}
	wrap = wrap.with(opts.AddSpecial)
	room := wrap.room(opts.MaxTokens)
	var a, b []int32
	switch {
	case opts.Truncate == NoTruncation || room == math.MaxInt:
		if a, complete = t.encode(newSegment(first, nil), encoder{limit: room, wordOptions: until(ctx)}); complete {
			b, complete = t.encode(newSegment(texts[1], nil), encoder{limit: room - len(a), wordOptions: until(ctx)})
		}
		if !complete {
			return nil, nil, false, ctx.Err()
		}
	case room < 0:
		return nil, nil, false, fmt.Errorf("cannot truncate to %d tokens: the special tokens alone are %d", opts.MaxTokens, opts.MaxTokens-room)
	default:
		if a, b, complete = t.longestFirst(ctx, texts, room, opts.Truncate); ctx.Err() != nil {
			return nil, nil, false, ctx.Err()
		}
	}
	return wrap.fill(a, b), wrap.types(a, b), complete, nil
}

func until(ctx context.Context) wordOptions {
	return wordOptions{stop: ctx.Done()}
}

// excerpt is the ids at the kept end of a text, which are all of them if whole is set.
type excerpt struct {
	ids   []int32
	whole bool
}

func (x excerpt) keep(n int, side Truncation) []int32 {
	if side == TruncateLeft {
		return x.ids[len(x.ids)-n:]
	}
	return x.ids[:n]
}

// longestFirst returns the ids of two texts, shortened to room ids in all.
func (t *Tokenizer) longestFirst(ctx context.Context, texts [2]string, room int, side Truncation) (first, second []int32, complete bool) {
	read := t.head
	if side == TruncateLeft {
		read = t.tail
	}
	a, b := read(ctx, texts[0], room), read(ctx, texts[1], room)
	// An odd token goes to the longer text, so read on until the shorter one has ended.
	for n := 2 * room; room%2 == 1 && ctx.Err() == nil; n *= 2 {
		if a.whole && len(a.ids) <= len(b.ids) || b.whole && len(b.ids) < len(a.ids) {
			break
		}
		if !a.whole {
			a = read(ctx, texts[0], n)
		}
		if !b.whole {
			b = read(ctx, texts[1], n)
		}
	}
	if len(a.ids)+len(b.ids) <= room {
		return a.ids, b.ids, true
	}
	share := min(len(a.ids), room/2)
	if len(a.ids) > len(b.ids) {
		share = room - min(len(b.ids), room/2)
	}
	return a.keep(share, side), b.keep(room-share, side), false
}

// head returns all the ids of text, or more than n from its start.
func (t *Tokenizer) head(ctx context.Context, text string, n int) excerpt {
	ids, whole := t.encode(newSegment(text, nil), encoder{limit: n, truncates: true, wordOptions: until(ctx)})
	return excerpt{ids[:min(len(ids), n+1)], whole}
}

// tail returns all the ids of text, or more than n from its end. It tries suffixes that begin at a
// space, and distrusts their first words.
func (t *Tokenizer) tail(ctx context.Context, text string, n int) excerpt {
	all := encoder{limit: math.MaxInt, wordOptions: until(ctx)}
	for size := probeSize(n, text); size < len(text)/2 && !t.preTokenizer.counts; size *= 2 {
		suffix := text[len(text)-size:]
		if space := strings.IndexByte(suffix, ' '); space >= 0 {
			s := newSegment(suffix[space:], nil)
			doubtful, _ := t.encode(s, encoder{truncates: true, margin: probeWords, wordOptions: until(ctx)})
			if ids, _ := t.encode(s, all); len(ids)-len(doubtful) > n {
				return excerpt{ids: ids[len(doubtful):]}
			}
		}
	}
	ids, whole := t.encode(newSegment(text, nil), all)
	return excerpt{ids, whole}
}
