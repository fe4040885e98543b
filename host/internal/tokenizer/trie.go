package tokenizer

import (
	"bytes"
	"iter"
	"slices"
	"strings"
)

// noNode is where a walk ends when no piece continues it. The root is node 0.
const noNode int32 = -1

// pieceTrie finds the pieces that a text begins with. Its nodes are numbered breadth first, so each
// node's children are adjacent and a vocabulary of any size takes three slices.
type pieceTrie struct {
	labels   []byte  // the byte that leads to each node
	ids      []int32 // the piece that ends at each node, or noToken
	children []int32 // node n has the children from children[n] up to children[n+1]
}

func newPieceTrie(vocab map[string]int32) *pieceTrie {
	type entry struct {
		text string
		id   int32
	}
	entries := make([]entry, 0, len(vocab))
	for text, id := range vocab {
		entries = append(entries, entry{text, id})
	}
	slices.SortFunc(entries, func(a, b entry) int { return strings.Compare(a.text, b.text) })

	t := &pieceTrie{labels: []byte{0}}
	// A level lists, for each of its nodes, the entries that pass through it.
	level, next := [][]entry{entries}, [][]entry(nil)
	for depth := 0; len(level) > 0; depth++ {
		for _, below := range level {
			id := noToken
			if len(below) > 0 && len(below[0].text) == depth {
				id, below = below[0].id, below[1:]
			}
			t.ids, t.children = append(t.ids, id), append(t.children, int32(len(t.labels)))
			for len(below) > 0 {
				label, n := below[0].text[depth], 1
				for n < len(below) && below[n].text[depth] == label {
					n++
				}
				t.labels, next, below = append(t.labels, label), append(next, below[:n]), below[n:]
			}
		}
		level, next = next, level[:0]
	}
	t.children = append(t.children, int32(len(t.labels)))
	return t
}

func (t *pieceTrie) child(node int32, label byte) int32 {
	first := t.children[node]
	if i := bytes.IndexByte(t.labels[first:t.children[node+1]], label); i >= 0 {
		return first + int32(i)
	}
	return noNode
}

// walk returns the node that text leads to from the root.
func (t *pieceTrie) walk(text string) (node int32) {
	for i := 0; i < len(text) && node != noNode; i++ {
		node = t.child(node, text[i])
	}
	return node
}

// prefixes yields the size and id of each non-empty prefix of text that completes a piece from
// node, shortest first.
func (t *pieceTrie) prefixes(node int32, text string) iter.Seq2[int, int32] {
	return func(yield func(int, int32) bool) {
		for i := 0; i < len(text) && node != noNode; i++ {
			if node = t.child(node, text[i]); node != noNode && t.ids[node] != noToken && !yield(i+1, t.ids[node]) {
				return
			}
		}
	}
}
