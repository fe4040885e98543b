package tokenizer

import (
	"math"
	"unicode/utf8"
)

const (
	// firstProbe is the size of the shortest prefix that prefixExceeds tries.
	firstProbe = 64 << 10
	// probeSlack is far more tokens than a normalizer can save on seeing what follows a prefix.
	probeSlack = 1024
)

// EncodeOptions adjusts EncodeLimit.
type EncodeOptions struct {
	// AddSpecial adds the post-processor's tokens, such as BOS.
	AddSpecial bool
	// MaxTokens, if positive, is the most ids that the result may have.
	MaxTokens int
	// Literal lists the parts of the text, in any order, that cannot spell a special token. A
	// spelling that overlaps one of them is encoded as ordinary text.
	Literal []Span
	// Stop, once it is closed, makes the call give up as if the text passed MaxTokens.
	Stop <-chan struct{}
}

// Encode returns the ids of text, with the post-processor's tokens if addSpecial is set. Each byte
// that is not valid UTF-8 counts as U+FFFD.
func (t *Tokenizer) Encode(text string, addSpecial bool) []int32 {
	ids, _ := t.EncodeLimit(text, EncodeOptions{AddSpecial: addSpecial})
	return ids
}

// EncodeLimit is Encode with options. It returns nil and false if, and only if, the text has more
// than opts.MaxTokens ids, and gives up as soon as that is certain or opts.Stop is closed.
func (t *Tokenizer) EncodeLimit(text string, opts EncodeOptions) (ids []int32, complete bool) {
	var wrap template
	if opts.AddSpecial {
		wrap = t.template
	}
	e := encoder{Tokenizer: t, merger: t.mergers.Get().(*merger), limit: math.MaxInt}
	if opts.MaxTokens > 0 {
		e.limit = opts.MaxTokens - len(wrap.suffix)
	}
	e.ids, e.merger.stop = append([]int32{}, wrap.prefix...), opts.Stop
	complete = e.room() >= 0 && t.added.raw.split(newSegment(text, opts.Literal), e.prefixExceeds, e.rawText, e.token)
	if cap(e.merger.links) <= maxPooledSymbols {
		t.mergers.Put(e.merger)
	}
	if !complete {
		return nil, false
	}
	return append(e.ids, wrap.suffix...), true
}

// encoder is the state of one call. Each stage returns false once the limit is certain to be passed.
type encoder struct {
	*Tokenizer
	merger *merger
	ids    []int32
	limit  int
}

func (e *encoder) room() int {
	return e.limit - len(e.ids)
}

func (e *encoder) rawText(s segment) bool {
	return !e.prefixExceeds(s.text) &&
		e.added.normalized.split(e.normalizer.apply(s), e.exceeds, e.normalizedText, e.token)
}

// prefixExceeds looks for a prefix of text that alone passes the limit, which saves normalizing the
// whole of a huge text. The floor does not hold for text that may still contain added tokens.
func (e *encoder) prefixExceeds(text string) bool {
	if len(text) <= e.room() || !e.added.normalized.empty() {
		return false
	}
	for size := firstProbe; size < len(text)/2; size *= 2 {
		for !utf8.RuneStart(text[size]) {
			size--
		}
		if e.floor.exceeds(e.normalizer.apply(segment{text: text[:size]}).text, e.room()+probeSlack) {
			return true
		}
	}
	return false
}

// exceeds reports whether normalized text without added tokens is certain to pass the limit.
func (e *encoder) exceeds(text string) bool {
	return e.floor.exceeds(text, e.room())
}

func (e *encoder) normalizedText(s segment) bool {
	return !e.exceeds(s.text) && e.preTokenizer.words(s, e.word)
}

func (e *encoder) word(word string) bool {
	if e.wordFloor.exceeds(word, e.room()) {
		return false
	}
	e.ids = e.merger.appendWord(e.ids, word)
	return e.room() >= 0 && !e.merger.stopped()
}

func (e *encoder) token(id int32) bool {
	e.ids = append(e.ids, id)
	return e.room() >= 0
}
