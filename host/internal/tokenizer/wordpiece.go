package tokenizer

import (
	"cmp"
	"fmt"
	"unicode/utf8"
)

// defaultMaxWordChars is BERT's bound on the length of a word.
const defaultMaxWordChars = 100

// wordPiece is BERT's model. It takes the longest piece at each place, and a word that is too long
// or that it cannot finish is one unknown token.
type wordPiece struct {
	trie       *pieceTrie
	continuing int32 // the node of the prefix that marks the pieces after a word's first
	unk        int32
	maxChars   int
	isSpecial  func(int32) bool
}

func newWordPiece(spec *modelSpec, isSpecial func(int32) bool) (*wordPiece, error) {
	unk, ok := spec.Vocab.ids[spec.UnkToken]
	if !ok {
		return nil, fmt.Errorf("the WordPiece vocab lacks its unk_token %q", spec.UnkToken)
	}
	trie := newPieceTrie(spec.Vocab.ids)
	return &wordPiece{
		trie:       trie,
		continuing: trie.walk(spec.ContinuingSubwordPrefix),
		unk:        unk,
		maxChars:   *cmp.Or(spec.MaxInputCharsPerWord, new(defaultMaxWordChars)),
		isSpecial:  isSpecial,
	}, nil
}

func (m *wordPiece) exceeds(string, int) bool    { return false }
func (m *wordPiece) newWordEncoder() wordEncoder { return m }
func (m *wordPiece) symbols() int                { return 0 }

func (m *wordPiece) appendWord(ids []int32, word string, opts wordOptions) []int32 {
	if len(word) > m.maxChars && utf8.RuneCountInString(word) > m.maxChars {
		return append(ids, m.unk)
	}
	start := len(ids)
	for node := int32(0); word != ""; node = m.continuing {
		longest, id := 0, noToken
		for size, candidate := range m.trie.prefixes(node, word) {
			if !opts.literal || !m.isSpecial(candidate) {
				longest, id = size, candidate
			}
		}
		if id == noToken {
			return append(ids[:start], m.unk)
		}
		ids, word = append(ids, id), word[longest:]
	}
	return ids
}
