package tokenizer

import (
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	// firstProbe is the size of the shortest prefix that is tried in place of a huge text.
	firstProbe = 64 << 10
	// probeSlack is far more tokens than a normalizer can save on seeing what follows a prefix.
	probeSlack = 1024
	// probeWords is far more words than a cut in a text can change, even inside an added token.
	probeWords = 256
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
	wrap := t.post.single.with(opts.AddSpecial)
	ids, complete = t.encode(newSegment(text, opts.Literal), encoder{limit: wrap.room(opts.MaxTokens), wordOptions: wordOptions{stop: opts.Stop}})
	if !complete {
		return nil, false
	}
	return wrap.fill(ids, nil), true
}

// encode returns the ids of s without the post-processor's, as far as e's settings let it go.
func (t *Tokenizer) encode(s segment, e encoder) (ids []int32, complete bool) {
	e.Tokenizer, e.words, e.literal = t, t.wordEncoders.Get().(wordEncoder), len(s.literal) > 0
	complete = e.room() >= 0 && t.added.raw.split(s, e.prefixExceeds, e.rawText, e.token)
	if e.words.symbols() <= maxPooledSymbols {
		t.wordEncoders.Put(e.words)
	}
	return e.ids, complete
}

// encoder is the state of one call. Each stage returns false once the limit is certain to be passed.
type encoder struct {
	*Tokenizer
	wordOptions
	words wordEncoder
	ids   []int32
	limit int
	// truncates makes it produce the ids that pass the limit, where it could merely foresee them.
	truncates bool
	// margin is how many more words it encodes past the limit. Spaces and digits do not count,
	// because what follows a run of them can change all of it.
	margin int
}

func (e *encoder) room() int {
	return e.limit - len(e.ids)
}

// weighs reports whether the floor may end the call.
func (e *encoder) weighs() bool {
	return e.floor != nil && !e.truncates
}

func (e *encoder) rawText(s segment) bool {
	return !e.prefixExceeds(s.text) && !e.prefixFills(s) && e.normalize(s)
}

func (e *encoder) normalize(s segment) bool {
	return e.added.normalized.split(e.normalizer.apply(s), e.exceeds, e.normalizedText, e.token)
}

// probeSize returns the size of the first part of text that is worth trying for n tokens.
func probeSize(n int, text string) int {
	return max(firstProbe, 8*min(n, len(text)))
}

// prefixFills takes the place of prefixExceeds where the floor is of no use. It encodes prefixes
// of s until one passes the limit well before its end, and keeps that one's ids.
func (e *encoder) prefixFills(s segment) bool {
	if e.weighs() {
		return false
	}
	for size := probeSize(e.room(), s.text); size < len(s.text)/2; size *= 2 {
		trial := *e
		trial.margin = probeWords
		if !trial.normalize(s.slice(0, runeStart(s.text, size))) {
			e.ids = trial.ids
			return true
		}
	}
	return false
}

// runeStart returns the offset of the character that holds text[i].
func runeStart(text string, i int) int {
	for !utf8.RuneStart(text[i]) {
		i--
	}
	return i
}

// prefixExceeds looks for a prefix of text that alone passes the limit, which saves normalizing the
// whole of a huge text. The floor does not hold for text that may still contain added tokens.
func (e *encoder) prefixExceeds(text string) bool {
	if !e.weighs() || len(text) <= e.room() || !e.added.normalized.empty() {
		return false
	}
	for size := firstProbe; size < len(text)/2; size *= 2 {
		if e.floor.exceeds(e.normalizer.apply(segment{text: text[:runeStart(text, size)]}).text, e.room()+probeSlack) {
			return true
		}
	}
	return false
}

// exceeds reports whether normalized text without added tokens is certain to pass the limit.
func (e *encoder) exceeds(text string) bool {
	return e.weighs() && e.floor.exceeds(text, e.room())
}

func (e *encoder) normalizedText(s segment) bool {
	return !e.exceeds(s.text) && e.preTokenizer.words(s, e.word)
}

func (e *encoder) word(word string) bool {
	// The last word of a prefix may be cut short, which the slack allows for.
	if !e.truncates && e.model.exceeds(word, e.room()) && (e.margin == 0 || e.model.exceeds(word, e.room()+probeSlack)) {
		return false
	}
	if e.room() < 0 && strings.ContainsFunc(word, isLetterOrPunctuation) {
		e.margin--
	}
	e.ids = e.words.appendWord(e.ids, word, e.wordOptions)
	return e.goesOn() && !e.stopped()
}

func isLetterOrPunctuation(r rune) bool {
	return unicode.IsLetter(r) || unicode.IsPunct(r)
}

func (e *encoder) token(id int32) bool {
	e.ids = append(e.ids, id)
	return e.goesOn()
}

func (e *encoder) goesOn() bool {
	return e.room() >= 0 || e.margin > 0
}
