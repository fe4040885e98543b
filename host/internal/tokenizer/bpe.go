package tokenizer

import (
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"
)

type piece struct {
	text string
	merge
}

// bpe is a byte-pair encoding model. It never builds a special token out of smaller pieces, so a
// spelling that was not cut out as an added token stays text.
type bpe struct {
	vocab        map[string]int32
	merges       map[pair]merge
	byteLevel    bool
	byteIDs      [256]int32 // the byte-level or byte-fallback token of each byte, or noToken
	unk          int32      // or noToken, and then unknown symbols are dropped
	fuseUnk      bool
	ignoreMerges bool // a word that is in vocab is that token
	isSpecial    func(int32) bool
	floor        *tokenFloor
}

type pair uint64

func pairOf(left, right int32) pair {
	return pair(uint32(left))<<32 | pair(uint32(right))
}

// merge joins a pair into id. Lower ranks apply first.
type merge struct {
	rank, id int32
}

func newBPE(spec *modelSpec, byteLevel bool, isSpecial func(int32) bool) (*bpe, error) {
	if err := spec.check(); err != nil {
		return nil, err
	}
	m := &bpe{
		vocab:        spec.Vocab.ids,
		byteLevel:    byteLevel,
		unk:          noToken,
		fuseUnk:      spec.FuseUnk,
		ignoreMerges: spec.IgnoreMerges,
		isSpecial:    isSpecial,
	}
	if spec.UnkToken != "" {
		m.unk = m.lookup(spec.UnkToken)
	}
	for b := range m.byteIDs {
		switch {
		case byteLevel:
			m.byteIDs[b] = m.lookup(string(byteToRune(byte(b))))
		case spec.ByteFallback:
			m.byteIDs[b] = m.lookup(fallbackPiece(byte(b)))
		default:
			m.byteIDs[b] = noToken
		}
		if byteLevel && spec.ByteFallback && m.byteIDs[b] == noToken {
			return nil, errors.New("byte_fallback with an incomplete ByteLevel alphabet is not supported")
		}
	}
	if err := m.readMerges(spec.Merges); err != nil {
		return nil, err
	}
	m.addPieces(spec.pieces)
	m.floor = newTokenFloor(m)
	return m, nil
}

func (m *bpe) exceeds(word string, limit int) bool {
	return m.floor.exceeds(word, limit)
}

func (m *bpe) newWordEncoder() wordEncoder {
	return newMerger(m)
}

func (m *bpe) addPieces(pieces []piece) {
	for _, p := range pieces {
		for i := range p.text {
			if left, ok := m.vocab[p.text[:i]]; ok {
				if right, ok := m.vocab[p.text[i:]]; ok {
					m.merges[pairOf(left, right)] = p.merge
				}
			}
		}
	}
}

func (s *modelSpec) check() error {
	switch {
	case len(s.Vocab.ids) == 0 || s.Merges == nil && s.pieces == nil:
		return errors.New("the model is not BPE: it lacks a vocab or merges")
	case s.Dropout != 0:
		return unsupported("BPE option", "dropout")
	case s.ContinuingSubwordPrefix != "":
		return unsupported("BPE option", "continuing_subword_prefix")
	case s.EndOfWordSuffix != "":
		return unsupported("BPE option", "end_of_word_suffix")
	}
	return nil
}

func (m *bpe) lookup(piece string) int32 {
	if id, ok := m.vocab[piece]; ok {
		return id
	}
	return noToken
}

func (m *bpe) readMerges(entries []any) error {
	m.merges = make(map[pair]merge, len(entries))
	for rank, entry := range entries {
		left, right, ok := parseMerge(entry)
		if !ok {
			return fmt.Errorf("merge %d (%q) is not a pair of tokens", rank, fmt.Sprint(entry))
		}
		leftID, rightID, id := m.lookup(left), m.lookup(right), m.lookup(left+right)
		if leftID == noToken || rightID == noToken || id == noToken {
			return fmt.Errorf("merge %d (%q + %q) needs a token that is not in the vocab", rank, left, right)
		}
		if !m.isSpecial(id) {
			m.merges[pairOf(leftID, rightID)] = merge{int32(rank), id}
		}
	}
	return nil
}

func parseMerge(entry any) (left, right string, ok bool) {
	switch entry := entry.(type) {
	case string:
		return strings.Cut(entry, " ")
	case []any:
		if len(entry) == 2 {
			left, leftOK := entry[0].(string)
			right, rightOK := entry[1].(string)
			return left, right, leftOK && rightOK
		}
	}
	return "", "", false
}

// appendSymbols appends the ids of a word's bytes or characters, before any merge.
func (m *bpe) appendSymbols(ids []int32, word string) []int32 {
	afterUnk := false
	for word != "" {
		known := len(ids)
		ids, word = m.appendSymbol(ids, word)
		unknown := len(ids) == known
		if unknown && m.unk != noToken && (!afterUnk || !m.fuseUnk) {
			ids = append(ids, m.unk)
		}
		afterUnk = unknown
	}
	return ids
}

// appendSymbol consumes the first byte or character of word. It appends nothing for an unknown one.
func (m *bpe) appendSymbol(ids []int32, word string) (_ []int32, rest string) {
	size := 1
	if !m.byteLevel {
		_, size = utf8.DecodeRuneInString(word)
		if id, ok := m.vocab[word[:size]]; ok {
			return append(ids, id), word[size:]
		}
	}
	for i := range size {
		id := m.byteIDs[word[i]]
		if id == noToken {
			return ids[:len(ids)-i], word[size:]
		}
		ids = append(ids, id)
	}
	return ids, word[size:]
}
