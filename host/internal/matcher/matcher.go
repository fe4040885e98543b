// Package matcher keeps one sample within a grammar and clear of bad words: it
// follows the sample's tokens, and says which may come next.
package matcher

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/belay-engine/belay/host/internal/grammar"
)

// maxStateBytes bounds a sample's place in its grammar, which grows with each
// level of nesting by the alternatives that are open there.
const maxStateBytes = 256 << 10

// ErrTooDeep is the error of a text whose place in its grammar passes maxStateBytes.
var ErrTooDeep = fmt.Errorf("the output nests so deeply that its open alternatives pass the limit of %d KiB", maxStateBytes>>10)

// Config describes a constrained request.
type Config struct {
	// Grammar may be nil, which leaves the text free but for BadWords and Bound.
	Grammar  *grammar.Grammar
	Bound    Bound
	BadWords BadWords
	// AllowedTokens, unless empty, lists the only tokens that the plugin will pick.
	AllowedTokens []int32
	// Masker computes the masks. Matcher's methods must be called within its Do.
	Masker *Masker
	// After is a marker up to which the text is free, or is empty.
	After string
	// VocabSize and TokenBytes describe the model's tokens.
	VocabSize  int
	TokenBytes func(token int32) []byte
	// EOS lists the model's end-of-text tokens, and StopTokens all those that
	// end this request. An EOS token is allowed only where the text is whole.
	EOS, StopTokens []int32
}

// Matcher is a place in a constrained text. It is a value: a copy may go on
// without changing the original.
type Matcher struct {
	cfg   *Config
	state grammar.State
	// free says that the marker has yet to come, and tail is the end of the text
	// so far, in which it may have begun.
	free bool
	tail string
	// recent holds the latest tokens, in which a bad word may have begun.
	recent []int32
	bound  Bound
}

// Start returns the place before the first token.
func Start(cfg Config) Matcher {
	if cfg.Grammar == nil {
		return Matcher{cfg: &cfg, bound: cfg.Bound}
	}
	return Matcher{cfg: &cfg, bound: cfg.Bound, state: cfg.Grammar.Start(), free: cfg.After != ""}
}

// Next returns the place after a token that does not end the request.
func (m Matcher) Next(token int32) (Matcher, error) {
	if len(m.bound.Spans) > 0 {
		m.bound = m.bound.next(m.cfg.TokenBytes(token))
	}
	if m.recent = m.cfg.BadWords.remember(m.recent, token); m.cfg.Grammar == nil {
		return m, nil
	}
	var ok bool
	if !m.free {
		if m.state, ok = m.state.Next(token); !ok {
			return m, fmt.Errorf("the grammar does not allow token %d", token)
		}
		if m.state.Bytes() > maxStateBytes {
			return m, ErrTooDeep
		}
		return m, nil
	}
	text := append([]byte(m.tail), m.cfg.TokenBytes(token)...)
	_, rest, found := bytes.Cut(text, []byte(m.cfg.After))
	if !found {
		m.tail = string(text[max(0, len(text)-len(m.cfg.After)):])
		return m, nil
	}
	m.free, m.tail = false, ""
	if m.state, ok = m.state.NextBytes(bytes.TrimLeft(rest, " \t\r\n")); !ok {
		return m, errors.New("the token that ended the reasoning goes on with text that the grammar does not allow")
	}
	return m, nil
}

// Mask returns the mask of the next token, in the form of a plugin's, or nil if
// the text is whole and nothing can be added to it.
func (m Matcher) Mask() ([]uint32, error) { return m.mask(m.cfg.Masker.mask) }

func (m Matcher) mask(compute func(grammar.State, []uint32) (bool, error)) ([]uint32, error) {
	mask, err := m.grammarMask(compute)
	if mask == nil {
		return nil, err
	}
	if m.bound.narrow(mask, m.cfg); len(m.cfg.BadWords.words) == 0 {
		return mask, nil
	}
	switch m.cfg.BadWords.bar(mask, m.recent); {
	case allowsAny(mask, m.cfg.AllowedTokens):
		return mask, nil
	case m.cfg.Grammar != nil && !m.free && m.state.Accepting():
		return nil, nil
	}
	return nil, ErrAllBarred
}

func (m Matcher) grammarMask(compute func(grammar.State, []uint32) (bool, error)) ([]uint32, error) {
	mask := make([]uint32, (m.cfg.VocabSize+31)/32)
	if m.free || m.cfg.Grammar == nil {
		for i := range mask {
			mask[i] = ^uint32(0)
		}
		mask[len(mask)-1] >>= 32*len(mask) - m.cfg.VocabSize
		if m.cfg.Grammar == nil {
			return mask, nil
		}
		for _, token := range m.cfg.EOS {
			mask[token/32] &^= 1 << (token % 32)
		}
		return mask, nil
	}
	some, err := compute(m.state, mask)
	switch {
	case err != nil:
		return nil, err
	case !m.state.Accepting():
		return mask, nil
	case !some:
		return nil, nil
	}
	for _, token := range m.cfg.StopTokens {
		mask[token/32] |= 1 << (token % 32)
	}
	return mask, nil
}

// AppendDraftMasks appends the mask of the token after each draft, and returns
// how many drafts that covers. It stops at a draft that the grammar bars or that
// ends the text, since nothing after such a draft is used, and at one whose mask
// would take long.
func (m Matcher) AppendDraftMasks(masks []uint32, drafts []int32) ([]uint32, int) {
	for i, draft := range drafts {
		var mask []uint32
		var err error
		if m, err = m.Next(draft); err == nil {
			mask, _ = m.mask(m.cfg.Masker.quickMask)
		}
		if mask == nil {
			return masks, i
		}
		masks = append(masks, mask...)
	}
	return masks, len(drafts)
}
