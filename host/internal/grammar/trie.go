package grammar

import (
	"bytes"
	"slices"
)

// trie holds a vocabulary in preorder, so that a walk reads it front to back and a subtree is a
// range of nodes. The root has no node, and a sentinel follows the last one.
type trie struct {
	nodes   []trieNode
	ids     []int32 // sorted by the tokens' bytes
	commas  []int32 // the tokens that hold a comma
	longest int32   // in bytes
	words   int     // in a mask
}

type trieNode struct {
	end   int32 // the node after this one's subtree
	first int32 // where its tokens begin in ids; they end at the next node's
	depth int32 // the bytes before label
	label byte
}

func newTrie(tokens [][]byte) *trie {
	t := &trie{words: (len(tokens) + 31) / 32}
	for id, token := range tokens {
		if len(token) > 0 {
			t.ids = append(t.ids, int32(id))
			t.longest = max(t.longest, int32(len(token)))
		}
		if slices.Contains(token, ',') {
			t.commas = append(t.commas, int32(id))
		}
	}
	slices.SortFunc(t.ids, func(a, b int32) int { return bytes.Compare(tokens[a], tokens[b]) })
	var path []int // the nodes that spell the last token
	closeBelow := func(depth int) {
		for _, n := range path[depth:] {
			t.nodes[n].end = int32(len(t.nodes))
		}
		path = path[:depth]
	}
	for i, id := range t.ids {
		token := tokens[id]
		shared := 0
		for shared < min(len(path), len(token)) && t.nodes[path[shared]].label == token[shared] {
			shared++
		}
		closeBelow(shared)
		for depth := shared; depth < len(token); depth++ {
			path = append(path, len(t.nodes))
			t.nodes = append(t.nodes, trieNode{first: int32(i), depth: int32(depth), label: token[depth]})
		}
	}
	closeBelow(0)
	t.nodes = append(t.nodes, trieNode{first: int32(len(t.ids))})
	return t
}
