package tokenizer

import (
	"encoding/binary"
	"errors"
	"strings"
	"unicode/utf8"

	"github.com/clipperhouse/uax29/v2/graphemes"
)

// maxClusterBytes is the size of the longest grapheme cluster that Hugging Face looks up whole.
const maxClusterBytes = 5

// charsmap is SentencePiece's table of replacements: a Darts double-array trie of the old texts,
// whose values are offsets into the NUL-terminated new ones.
type charsmap struct {
	units        []dartsUnit
	replacements string
}

// dartsUnit is a node of the trie, or the value of the key that ends at its parent.
type dartsUnit uint32

const dartsIsValue = 1 << 31

func (u dartsUnit) hasLabel(b byte) bool { return u&(dartsIsValue|0xFF) == dartsUnit(b) }
func (u dartsUnit) endsKey() bool        { return u&(1<<8) != 0 }
func (u dartsUnit) offset() int          { return int(u>>10) << (8 * (u >> 9 & 1)) }
func (u dartsUnit) value() int           { return int(u &^ dartsIsValue) }

// newCharsmap reads the trie's size in bytes, the trie, and the replacements.
func newCharsmap(data []byte) (*charsmap, error) {
	damaged := errors.New("the normalizer's precompiled_charsmap is damaged")
	if len(data) < 4 {
		return nil, damaged
	}
	size, data := int(binary.LittleEndian.Uint32(data)), data[4:]
	if size < 4 || size > len(data) || !utf8.Valid(data[size:]) {
		return nil, damaged
	}
	m := &charsmap{units: make([]dartsUnit, size/4), replacements: string(data[size:])}
	for i := range m.units {
		m.units[i] = dartsUnit(binary.LittleEndian.Uint32(data[4*i:]))
	}
	for i, u := range m.units {
		if u&dartsIsValue != 0 || !u.endsKey() {
			continue
		}
		leaf := i ^ u.offset()
		if leaf >= len(m.units) || m.units[leaf].value() >= len(m.replacements) || !utf8.RuneStart(m.replacements[m.units[leaf].value()]) {
			return nil, damaged
		}
	}
	return m, nil
}

// lookup returns the replacement of the shortest key that text begins with.
func (m *charsmap) lookup(text string) (string, bool) {
	at := m.units[0].offset()
	for i := 0; i < len(text) && text[i] != 0; i++ {
		if at ^= int(text[i]); at >= len(m.units) || !m.units[at].hasLabel(text[i]) {
			break
		}
		node := m.units[at]
		if at ^= node.offset(); node.endsKey() {
			replacement, _, _ := strings.Cut(m.replacements[m.units[at].value():], "\x00")
			return replacement, true
		}
	}
	return "", false
}

// normalize follows Hugging Face, where SentencePiece itself takes the longest key at each place.
// A short cluster that begins with a key is replaced whole, which can lose its marks, and the
// characters of any other are replaced one by one.
func (m *charsmap) normalize(text string, e *editor) {
	for clusters := graphemes.FromString(text); clusters.Next(); {
		cluster, start := clusters.Value(), clusters.Start()
		if len(cluster) <= maxClusterBytes {
			if replacement, ok := m.lookup(cluster); ok {
				e.replace(start, start+len(cluster), replacement)
				continue
			}
		}
		for i, r := range cluster {
			end := i + utf8.RuneLen(r)
			if replacement, ok := m.lookup(cluster[i:end]); ok {
				e.replace(start+i, start+end, replacement)
			}
		}
	}
}
