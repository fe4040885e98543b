package tokenizer

import (
	"bytes"
	"strings"
	"unicode/utf8"
)

const replacementChar = "\uFFFD"

// Decode returns the text of ids, with U+FFFD where their bytes are not valid UTF-8. Ids that the
// tokenizer lacks add nothing.
func (t *Tokenizer) Decode(ids []int32, skipSpecial bool) string {
	d := t.NewDetokenizer(nil, skipSpecial)
	d.wholeRuns = true
	for _, id := range ids {
		d.add(id)
	}
	return d.Flush()
}

// Detokenizer decodes one sequence a token at a time. It is not safe for concurrent use.
//
// Its pieces add up to what Decode gives, with one exception. When a run of byte-fallback tokens
// is not valid UTF-8, Decode turns the whole run into U+FFFD, whereas a Detokenizer has already
// returned the sound characters at its start. To wait for the run's end would delay every newline
// of a Llama 2 model, and any stop string that ends with one.
type Detokenizer struct {
	decoder     *decoder
	skipSpecial bool
	tags        string // special tokens that are spelled in it are not skipped
	wholeRuns   bool   // judge a byte-fallback run only when it ends
	started     bool   // a token has been decoded
	toStrip     int    // leading characters that may still be removed
	brokenRun   bool   // the current byte-fallback run is invalid
	held        []byte // bytes that may yet become characters
	text        []byte // whole characters, not yet returned
}

// NewDetokenizer returns a Detokenizer for the tokens that follow prompt. The prompt's text is not
// returned, except for a character that it leaves unfinished.
func (t *Tokenizer) NewDetokenizer(prompt []int32, skipSpecial bool) *Detokenizer {
	d := &Detokenizer{decoder: t.decoder, skipSpecial: skipSpecial, toStrip: t.decoder.stripCount}
	for _, id := range prompt {
		d.add(id)
		d.take()
	}
	return d
}

// Keeping has d spell out the special tokens that are a part of one of the tags, and returns d.
func (d *Detokenizer) Keeping(tags []string) *Detokenizer {
	d.tags = strings.Join(tags, "\x00")
	return d
}

// Clone returns a Detokenizer that goes on from the same place as d, independently.
func (d *Detokenizer) Clone() *Detokenizer {
	clone := *d
	clone.held, clone.text = bytes.Clone(d.held), nil
	return &clone
}

// Add returns the whole characters that id completes.
func (d *Detokenizer) Add(id int32) string {
	d.add(id)
	return string(d.take())
}

// Flush ends the sequence. It returns U+FFFD for an unfinished character.
func (d *Detokenizer) Flush() string {
	if d.decoder.byteFallback {
		d.endRun()
	} else if len(d.held) > 0 {
		d.text, d.held = append(d.text, replacementChar...), d.held[:0]
	}
	return string(d.take())
}

func (d *Detokenizer) add(id int32) {
	token := d.decoder.token(id)
	if !token.known || token.special && d.skipSpecial && !strings.Contains(d.tags, token.text) {
		return
	}
	if !d.started {
		d.started = true
		token = d.decoder.decodePiece(token.piece, true)
	}
	switch {
	case token.fallback:
		d.extendRun(token.text[0])
	case d.decoder.byteFallback:
		d.endRun()
		d.text = append(d.text, token.text...)
	default:
		d.addBytes(token.text)
	}
}

// addBytes writes one U+FFFD for each longest prefix of a character that is not completed, as
// the Unicode standard recommends and Hugging Face does.
func (d *Detokenizer) addBytes(text string) {
	d.held = append(d.held, text...)
	rest := d.held
	for utf8.FullRune(rest) {
		r, size := utf8.DecodeRune(rest)
		if r == utf8.RuneError {
			for !utf8.FullRune(rest[:min(size+1, len(rest))]) {
				size++
			}
		}
		d.text, rest = utf8.AppendRune(d.text, r), rest[size:]
	}
	d.held = append(d.held[:0], rest...)
}

func (d *Detokenizer) extendRun(b byte) {
	d.held = append(d.held, b)
	if !d.wholeRuns && (d.brokenRun || utf8.FullRune(d.held)) {
		d.releaseRun()
	}
}

func (d *Detokenizer) endRun() {
	d.releaseRun()
	d.brokenRun = false
}

// releaseRun writes the held fallback bytes, or one U+FFFD for each if their run is invalid.
func (d *Detokenizer) releaseRun() {
	if d.brokenRun = d.brokenRun || !utf8.Valid(d.held); d.brokenRun {
		d.text = append(d.text, bytes.Repeat([]byte(replacementChar), len(d.held))...)
	} else {
		d.text = append(d.text, d.held...)
	}
	d.held = d.held[:0]
}

// take returns the finished text, which is valid until the next add.
func (d *Detokenizer) take() []byte {
	text := d.text
	d.text = d.text[:0]
	for d.toStrip > 0 && len(text) > 0 {
		var stripped bool
		if text, stripped = bytes.CutPrefix(text, []byte(d.decoder.strip)); stripped {
			d.toStrip--
		} else {
			d.toStrip = 0
		}
	}
	return text
}
