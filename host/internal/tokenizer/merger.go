package tokenizer

import (
	"slices"
	"strings"
)

const (
	maxCachedWords     = 8192
	maxCachedWordBytes = 48
	// maxPooledSymbols keeps the buffers of one huge word from staying in the pool.
	maxPooledSymbols = 1 << 16
	// stopInterval is how many merges or characters pass between looks at stop. No cached word has as many.
	stopInterval = 1 << 12
)

// merger applies a model's merges to words, in O(n log n). It belongs to one goroutine at a time.
type merger struct {
	model *bpe
	cache map[string][]int32
	piece []byte
	links []link
	queue mergeQueue
}

// link places a symbol in a doubly linked list. Its ends are -1 and the number of symbols.
type link struct {
	prev, next int32
}

func newMerger(model *bpe) *merger {
	return &merger{model: model, cache: map[string][]int32{}}
}

func (m *merger) symbols() int { return cap(m.links) }

func (m *merger) appendWord(ids []int32, word string, opts wordOptions) []int32 {
	if cached, ok := m.cache[word]; ok {
		return append(ids, cached...)
	}
	start := len(ids)
	if id, ok := m.wholeWord(word); ok {
		ids = append(ids, id)
	} else {
		ids = m.model.appendSymbols(ids, word)
		ids = ids[:start+m.merge(ids[start:], opts)]
	}
	if len(word) <= maxCachedWordBytes {
		if len(m.cache) == maxCachedWords {
			clear(m.cache)
		}
		// The clone lets go of the prompt that word is a part of.
		m.cache[strings.Clone(word)] = slices.Clone(ids[start:])
	}
	return ids
}

func (m *merger) wholeWord(word string) (int32, bool) {
	if !m.model.ignoreMerges {
		return noToken, false
	}
	if m.model.byteLevel {
		m.piece = appendByteLevel(m.piece[:0], word)
	} else {
		m.piece = append(m.piece[:0], word...)
	}
	id, ok := m.model.vocab[string(m.piece)]
	return id, ok && !m.model.isSpecial(id)
}

// merge joins symbols in place, lowest rank first and then leftmost, and returns how many remain.
func (m *merger) merge(symbols []int32, opts wordOptions) int {
	end := int32(len(symbols))
	m.links = slices.Grow(m.links[:0], len(symbols))
	for i := range end {
		m.links = append(m.links, link{i - 1, i + 1})
		m.offer(symbols, i)
	}
	for n := 1; len(m.queue) > 0; n++ {
		if n%stopInterval == 0 && opts.stopped() {
			m.queue = m.queue[:0]
			break
		}
		rank, left := m.queue.pop()
		rule, ok := m.ruleAt(symbols, left)
		if !ok || rule.rank != rank {
			continue // an earlier merge changed this pair
		}
		right := m.links[left].next
		symbols[left], symbols[right] = rule.id, noToken
		next := m.links[right].next
		m.links[left].next = next
		if next < end {
			m.links[next].prev = left
		}
		m.offer(symbols, m.links[left].prev)
		m.offer(symbols, left)
	}
	return len(slices.DeleteFunc(symbols, func(id int32) bool { return id == noToken }))
}

// ruleAt returns the merge of the symbol at left with the one after it.
func (m *merger) ruleAt(symbols []int32, left int32) (merge, bool) {
	if left < 0 || symbols[left] == noToken || int(m.links[left].next) == len(symbols) {
		return merge{}, false
	}
	rule, ok := m.model.merges[pairOf(symbols[left], symbols[m.links[left].next])]
	return rule, ok
}

func (m *merger) offer(symbols []int32, left int32) {
	if rule, ok := m.ruleAt(symbols, left); ok {
		m.queue.push(rule.rank, left)
	}
}

// mergeQueue is a min-heap of rank<<32 | position. container/heap would allocate for each entry.
type mergeQueue []uint64

func (q *mergeQueue) push(rank, position int32) {
	heap := append(*q, uint64(rank)<<32|uint64(position))
	for i := len(heap) - 1; i > 0 && heap[i] < heap[(i-1)/2]; i = (i - 1) / 2 {
		heap[i], heap[(i-1)/2] = heap[(i-1)/2], heap[i]
	}
	*q = heap
}

func (q *mergeQueue) pop() (rank, position int32) {
	heap := *q
	top, last := heap[0], len(heap)-1
	heap[0] = heap[last]
	heap = heap[:last]
	for i, child := 0, 1; child < last; i, child = child, 2*child+1 {
		if child+1 < last && heap[child+1] < heap[child] {
			child++
		}
		if heap[i] <= heap[child] {
			break
		}
		heap[i], heap[child] = heap[child], heap[i]
	}
	*q = heap
	return int32(top >> 32), int32(top)
}
