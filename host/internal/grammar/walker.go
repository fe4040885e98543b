package grammar

import (
	"math/bits"
	"slices"
)

const (
	// maxRows bounds a walker's table to 4 MiB, and maxKeyBytes the states in it to a few times
	// that. Later states are stepped each time.
	maxRows     = 4096
	maxKeyBytes = 4 << 20

	// The work of stepping the machine over one byte, and what each open alternative adds.
	stepWork, itemWork = 20, 10

	unknown, dead = 0, 1 // the ids below those of states
)

// walker runs the trie through a machine, which it turns into a DFA as it goes, so that most
// nodes cost one look-up. The DFA lasts for one layer.
type walker struct {
	trie    *trie
	machine machine
	meter   *Meter
	// states has first a place for each depth of the trie, for the states that are not in the
	// table, and then those that are.
	states   []*frame
	keyBytes int // of the states in the table
	ids      map[string]int32
	// rows holds, by state and byte, the next state, negated if its value has ended.
	rows  [][256]int32
	path  []int32 // the state at each depth of the trie
	key   []byte
	words []uint32
	exits []exit
}

func newWalker(t *trie) *walker {
	return &walker{trie: t, ids: map[string]int32{}, path: make([]int32, t.longest+1), words: make([]uint32, t.words)}
}

// firstRow returns the id of the first state in the table.
func (w *walker) firstRow() int32 { return dead + 1 + int32(len(w.path)) }

// layer computes the layer of f, which is the top frame if inner is nil. The result is incomplete
// if the meter runs out.
func (w *walker) layer(m machine, f frame, inner *layer, meter *Meter) *layer {
	f.parent = nil
	w.machine, w.meter, w.keyBytes = m, meter, 0
	w.states = append(w.states, make([]*frame, w.firstRow())...)
	w.rows = append(w.rows[:0], make([][256]int32, w.firstRow())...)
	if inner == nil {
		w.walk(0, int32(len(w.trie.nodes)-1), w.intern(&f, 0))
	} else {
		var last []item
		var state int32
		for _, e := range inner.exits {
			if !slices.Equal(e.finished, last) {
				if !w.spend(stepWork + itemWork*len(f.items)) {
					break
				}
				last, state = e.finished, w.intern(m.resume(&f, e.finished), 0)
			}
			w.walk(e.from, e.to, state)
		}
	}
	l := &layer{exits: w.exits}
	l.words, l.ids = compact(w.words)
	clear(w.words)
	clear(w.ids)
	clear(w.states)
	w.machine, w.meter, w.states, w.exits = machine{}, nil, w.states[:0], nil
	return l
}

func (w *walker) walk(from, to, state int32) {
	nodes := w.trie.nodes
	w.path[nodes[from].depth] = state
	visits := 0
	for i := from; i < to; visits++ {
		node := &nodes[i]
		state := w.path[node.depth]
		next := w.rows[state][node.label]
		if next == unknown {
			if !w.spend(stepWork + itemWork*w.machine.width(w.states[state])) {
				return
			}
			next = w.step(state, node.label, node.depth+1)
		}
		switch {
		case next > dead:
			w.allow(i)
			w.path[node.depth+1] = next
			i++
			continue
		case next < 0:
			w.leave(i, w.states[-next])
		}
		i = node.end
	}
	w.spend(visits)
}

// spend takes work from the meter, and reports whether the walk may go on.
func (w *walker) spend(work int) bool { return w.meter.spend(work) }

func (w *walker) allow(node int32) {
	for _, id := range w.trie.ids[w.trie.nodes[node].first:w.trie.nodes[node+1].first] {
		w.words[uint32(id)/32] |= 1 << (uint32(id) % 32)
	}
}

// leave records that the layer's value ends at a node, or just before it.
func (w *walker) leave(node int32, end *frame) {
	from, to := node, w.trie.nodes[node].end
	if end.kind == endedHere {
		w.allow(node)
		from++
	}
	if from < to {
		w.exits = append(w.exits, exit{from, to, end.items})
	}
}

// step returns the state after byte b, which is at the given depth of the trie.
func (w *walker) step(state int32, b byte, depth int32) int32 {
	next, lasting := int32(dead), true
	if f := w.machine.step(w.states[state], b); f != nil {
		next = w.intern(f, depth)
		lasting = next >= w.firstRow()
		if f.kind == endedHere || f.kind == endedBefore {
			next = -next
		}
	}
	if lasting && state >= w.firstRow() {
		w.rows[state][b] = next
	}
	return next
}

// intern returns the id of a state. Once the table is full, a new state gets the id of its depth,
// which lasts only until the walk comes to that depth again.
func (w *walker) intern(top *frame, depth int32) int32 {
	w.key = w.key[:0]
	for f := top; f != nil; f = f.parent {
		w.key = w.machine.appendKey(w.key, f, w.trie.longest)
	}
	if w.spend(len(w.key)); top.kind == inRules {
		w.spend(stackWork + threadWork*len(top.parse.moved))
	}
	if id, ok := w.ids[string(w.key)]; ok {
		return id
	}
	if top.kind == inRules {
		work := w.machine.network.closed(top.parse).work
		if w.spend(work); work > maxClosureWork {
			w.meter.Left = -1
		}
	}
	if len(w.rows) >= maxRows || w.keyBytes >= maxKeyBytes {
		w.states[dead+1+depth] = top
		return dead + 1 + depth
	}
	id := int32(len(w.states))
	w.ids[string(w.key)], w.keyBytes = id, w.keyBytes+len(w.key)
	w.states, w.rows = append(w.states, top), append(w.rows, [256]int32{})
	return id
}

// compact returns a copy of a bit set or the list of its members, whichever is smaller.
func compact(set []uint32) (words []uint32, ids []int32) {
	count := 0
	for _, word := range set {
		count += bits.OnesCount32(word)
	}
	if count > len(set) {
		return slices.Clone(set), nil
	}
	ids = make([]int32, 0, count)
	for i, word := range set {
		for ; word != 0; word &= word - 1 {
			ids = append(ids, int32(32*i+bits.TrailingZeros32(word)))
		}
	}
	return nil, ids
}
