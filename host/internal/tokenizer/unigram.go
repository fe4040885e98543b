package tokenizer

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"unicode/utf8"
)

// unkPenalty is how much less an unknown character scores than the rarest piece.
const unkPenalty = 10

// unigram is SentencePiece's model. It cuts a word into the pieces with the highest total score.
type unigram struct {
	vocab     vocabulary
	trie      *pieceTrie
	unk       int32
	unkScore  float64
	longest   int     // the size of the longest piece
	byteIDs   []int32 // the byte-fallback token of each byte, or noToken
	isSpecial func(int32) bool
}

func newUnigram(spec *modelSpec, isSpecial func(int32) bool) (*unigram, error) {
	pieces := spec.Vocab.scored
	switch {
	case len(pieces) == 0:
		return nil, errors.New("the Unigram vocab is not a list of pieces and scores")
	case spec.UnkID == nil:
		return nil, errors.New("the Unigram model lacks an unk_id")
	case *spec.UnkID < 0 || int(*spec.UnkID) >= len(pieces):
		return nil, fmt.Errorf("the Unigram model has unk_id %d, but there are %d pieces", *spec.UnkID, len(pieces))
	}
	m := &unigram{vocab: spec.Vocab, trie: newPieceTrie(spec.Vocab.ids), unk: *spec.UnkID, unkScore: math.Inf(1), isSpecial: isSpecial}
	for _, p := range pieces {
		m.unkScore, m.longest = min(m.unkScore, p.score-unkPenalty), max(m.longest, len(p.text))
	}
	m.byteIDs = slices.Repeat([]int32{noToken}, 256)
	for b := range m.byteIDs {
		if id, ok := m.vocab.ids[fallbackPiece(byte(b))]; ok && spec.ByteFallback {
			m.byteIDs[b] = id
		}
	}
	return m, nil
}

// exceeds counts the bytes of the characters that are pieces, since no unknown token covers those.
func (m *unigram) exceeds(word string, limit int) bool {
	if len(word) <= limit {
		return false
	}
	room := limit * m.longest
	for i, r := range word {
		size := utf8.RuneLen(r)
		if id, ok := m.vocab.ids[word[i:i+size]]; ok && !m.isSpecial(id) {
			if room -= size; room < 0 {
				return true
			}
		}
	}
	return false
}

func (m *unigram) newWordEncoder() wordEncoder {
	return &lattice{unigram: m}
}

// lattice runs the Viterbi algorithm over one word at a time.
type lattice struct {
	*unigram
	best []path // by the offset at which it ends
}

// path is the best way to spell the start of a word: its score and its last piece.
type path struct {
	score    float64
	id, size int32
}

func (l *lattice) symbols() int { return cap(l.best) }

func (l *lattice) appendWord(ids []int32, word string, opts wordOptions) []int32 {
	if !l.search(word, opts) {
		return ids
	}
	first := len(ids)
	for end := len(word); end > 0; {
		id, start := l.best[end].id, end-int(l.best[end].size)
		if id == l.unk {
			for start > 0 && l.best[start].id == l.unk {
				start -= int(l.best[start].size)
			}
			ids = l.appendUnknown(ids, word[start:end])
		} else {
			ids = append(ids, id)
		}
		end = start
	}
	slices.Reverse(ids[first:])
	return ids
}

// search fills l.best, and returns false if it was stopped.
func (l *lattice) search(word string, opts wordOptions) bool {
	l.best = slices.Grow(l.best[:0], len(word)+1)[:len(word)+1]
	clear(l.best)
	steps := 0
	for start, r := range word {
		if steps++; steps%stopInterval == 0 && opts.stopped() {
			return false
		}
		known := false
		for size, id := range l.trie.prefixes(0, word[start:]) {
			if !opts.literal || !l.isSpecial(id) {
				l.offer(start, size, id, l.vocab.scored[id].score)
				known = known || size == utf8.RuneLen(r)
			}
		}
		if !known {
			l.offer(start, utf8.RuneLen(r), l.unk, l.unkScore)
		}
	}
	return true
}

// offer extends the best path to start by one piece. Of equal paths, the first offered stays.
func (l *lattice) offer(start, size int, id int32, score float64) {
	score += l.best[start].score
	if best := &l.best[start+size]; best.size == 0 || score > best.score {
		*best = path{score, id, int32(size)}
	}
}

// appendUnknown appends, last first, the fallback bytes of a run of unknown characters, or else one
// unknown token for all of it.
func (m *unigram) appendUnknown(ids []int32, run string) []int32 {
	if run == m.vocab.scored[m.unk].text {
		return append(ids, m.unk)
	}
	start := len(ids)
	for i := len(run) - 1; i >= 0; i-- {
		id := m.byteIDs[run[i]]
		if id == noToken {
			return append(ids[:start], m.unk)
		}
		ids = append(ids, id)
	}
	return ids
}
