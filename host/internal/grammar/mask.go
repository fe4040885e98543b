package grammar

import (
	"math/bits"
	"slices"
	"unsafe"
)

// layer is one frame's share of a mask: the tokens that it settles without the frames around it,
// and the parts of the trie where its value has ended and the next frame out must decide.
type layer struct {
	words []uint32 // the allowed tokens where they are many
	ids   []int32  // or else
	exits []exit
}

// exit is a range of whole subtrees that follow a finished value.
type exit struct {
	from, to int32
	finished []item
}

// Mask overwrites dst, which has ceil(vocabulary/32) words, with the tokens that may come next,
// and reports whether there is any.
//
// A layer is cached under the frames from the top down to its own. So the costly one, a string's
// content, is shared by all the places where such a string occurs, at any depth.
func (s State) Mask(dst []uint32) bool {
	g, c := s.grammar, s.grammar.compiler
	t := c.trie()
	clear(dst)
	key := append(make([]byte, 0, 256), g.digest[:]...)
	var inner *layer
	allowed := false
	for f := s.top; inner == nil || len(inner.exits) > 0; f = f.parent {
		key = g.machine.appendKey(key, f, t.longest)
		l, ok := c.cache.get(key).(*layer)
		if !ok {
			w := c.walkers.Get().(*walker)
			l = w.layer(g.machine, *f, inner)
			c.walkers.Put(w)
			c.cache.put(key, l, l.bytes())
		}
		for i, word := range l.words {
			dst[i] |= word
		}
		for _, id := range l.ids {
			dst[id/32] |= 1 << (id % 32)
		}
		allowed = allowed || len(l.words)+len(l.ids) > 0
		inner = l
	}
	return allowed
}

func (l *layer) bytes() int64 {
	n := 4*(cap(l.words)+cap(l.ids)) + cap(l.exits)*int(unsafe.Sizeof(exit{}))
	for _, e := range l.exits {
		n += cap(e.finished) * int(unsafe.Sizeof(item{}))
	}
	return int64(n)
}

const (
	// maxRows bounds a walker's table to 4 MiB. Later states are stepped each time.
	maxRows = 4096

	unknown, dead = 0, 1 // the ids below those of states
)

// walker runs the trie through a machine, which it turns into a DFA as it goes, so that most
// nodes cost one look-up. The DFA lasts for one layer.
type walker struct {
	trie    *trie
	machine machine
	states  []*frame
	ids     map[string]int32
	rows    [][256]int32 // by state and byte, the next state, negated if its value has ended
	path    []int32      // the state at each depth of the trie
	key     []byte
	words   []uint32
	exits   []exit
}

func newWalker(t *trie) *walker {
	return &walker{trie: t, ids: map[string]int32{}, path: make([]int32, t.longest+1), words: make([]uint32, t.words)}
}

// layer computes the layer of f, which is the top frame if inner is nil.
func (w *walker) layer(m machine, f frame, inner *layer) *layer {
	f.parent = nil
	w.machine = m
	w.states = append(w.states, nil, nil)
	w.rows = append(w.rows[:0], [256]int32{}, [256]int32{})
	if inner == nil {
		w.walk(0, int32(len(w.trie.nodes)-1), w.intern(&f))
	} else {
		var last []item
		var state int32
		for _, e := range inner.exits {
			if !slices.Equal(e.finished, last) {
				last, state = e.finished, w.intern(m.resume(&f, e.finished))
			}
			w.walk(e.from, e.to, state)
		}
	}
	l := &layer{exits: w.exits}
	l.words, l.ids = compact(w.words)
	clear(w.words)
	clear(w.ids)
	clear(w.states)
	w.machine, w.states, w.exits = machine{}, w.states[:0], nil
	return l
}

func (w *walker) walk(from, to, state int32) {
	nodes := w.trie.nodes
	w.path[nodes[from].depth] = state
	for i := from; i < to; {
		node := &nodes[i]
		state, next := w.path[node.depth], int32(unknown)
		if int(state) < len(w.rows) {
			next = w.rows[state][node.label]
		}
		if next == unknown {
			next = w.step(state, node.label)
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
}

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

func (w *walker) step(state int32, b byte) int32 {
	next := int32(dead)
	if f := w.machine.step(w.states[state], b); f != nil {
		if next = w.intern(f); f.kind == endedHere || f.kind == endedBefore {
			next = -next
		}
	}
	if int(state) < len(w.rows) {
		w.rows[state][b] = next
	}
	return next
}

func (w *walker) intern(top *frame) int32 {
	w.key = w.key[:0]
	for f := top; f != nil; f = f.parent {
		w.key = w.machine.appendKey(w.key, f, w.trie.longest)
	}
	id, ok := w.ids[string(w.key)]
	if !ok {
		id = int32(len(w.states))
		w.states = append(w.states, top)
		if len(w.rows) < maxRows {
			w.ids[string(w.key)] = id
			w.rows = append(w.rows, [256]int32{})
		}
	}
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
