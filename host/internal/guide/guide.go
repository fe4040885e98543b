// Package guide keeps one sample within a grammar: it follows the sample's
// tokens, and says which may come next.
package guide

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/belay-engine/belay/host/internal/grammar"
)

// Config describes a constrained request.
type Config struct {
	Grammar *grammar.Grammar
	// After is a marker up to which the text is free, or is empty.
	After string
	// VocabSize and TokenBytes describe the model's tokens.
	VocabSize  int
	TokenBytes func(token int32) []byte
	// EOS lists the model's end-of-text tokens, and StopTokens all those that
	// end this request. An EOS token is allowed only where the text is whole.
	EOS, StopTokens []int32
}

// Guide is a place in a constrained text. It is a value: a copy may go on
// without changing the original.
type Guide struct {
	cfg   *Config
	state grammar.State
	// free says that the marker has yet to come, and tail is the end of the text
	// so far, in which it may have begun.
	free bool
	tail string
}

// Start returns the place before the first token.
func Start(cfg Config) Guide {
	return Guide{cfg: &cfg, state: cfg.Grammar.Start(), free: cfg.After != ""}
}

// Next returns the place after a token that does not end the request.
func (g Guide) Next(token int32) (Guide, error) {
	var ok bool
	if !g.free {
		if g.state, ok = g.state.Next(token); !ok {
			return g, fmt.Errorf("the grammar does not allow token %d", token)
		}
		return g, nil
	}
	text := append([]byte(g.tail), g.cfg.TokenBytes(token)...)
	_, rest, found := bytes.Cut(text, []byte(g.cfg.After))
	if !found {
		g.tail = string(text[max(0, len(text)-len(g.cfg.After)):])
		return g, nil
	}
	g.free, g.tail = false, ""
	if g.state, ok = g.state.NextBytes(bytes.TrimLeft(rest, " \t\r\n")); !ok {
		return g, errors.New("the token that ended the reasoning goes on with text that the grammar does not allow")
	}
	return g, nil
}

// Finished reports whether the text is whole and nothing can be added to it.
func (g Guide) Finished() bool {
	return !g.free && g.state.Accepting() && !g.state.Mask(make([]uint32, g.words()))
}

// AppendMasks appends the mask of the next token, and one for the token after
// each draft, in the form of a plugin's.
func (g Guide) AppendMasks(dst []uint32, drafts []int32) []uint32 {
	for i := 0; ; i++ {
		dst = slices.Grow(dst, g.words())[:len(dst)+g.words()]
		g.mask(dst[len(dst)-g.words():])
		if i == len(drafts) {
			return dst
		}
		// A draft that the last mask bars is never accepted, so the masks after
		// it are never read.
		if next, err := g.Next(drafts[i]); err == nil {
			g = next
		}
	}
}

func (g Guide) mask(dst []uint32) {
	if g.free {
		for i := range dst {
			dst[i] = ^uint32(0)
		}
		dst[len(dst)-1] >>= 32*len(dst) - g.cfg.VocabSize
		for _, token := range g.cfg.EOS {
			dst[token/32] &^= 1 << (token % 32)
		}
		return
	}
	g.state.Mask(dst)
	if g.state.Accepting() {
		for _, token := range g.cfg.StopTokens {
			dst[token/32] |= 1 << (token % 32)
		}
	}
}

func (g Guide) words() int { return (g.cfg.VocabSize + 31) / 32 }
