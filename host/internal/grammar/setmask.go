package grammar

import (
	"bytes"
	"slices"
)

// maxSearch bounds the prefixes that are tried in search of an item that is not a repeat. A byte
// whose search passes it is refused. That leaves no dead end, since the search from the next byte
// of a way that was found is a part of the search that found it.
const maxSearch = 4096

// setCheck is the tally of a machine that enforces uniqueItems.
type setCheck struct {
	work int
	// vetoes counts the steps in which that made a difference.
	vetoes int
}

// stepDistinct is like step, but allows only what can be completed without a repeated item.
func (m machine) stepDistinct(f *frame, b byte) *frame {
	c := m.check
	m.check = nil
	c.work += stepWork + itemWork*len(f.items)
	next := m.stepSets(f, b, c)
	if next == nil || !next.hasRivals() {
		return next
	}
	search, left := setCheck{}, maxSearch
	found := m.canDiffer(next, &search, &left)
	if c.work += search.work; !found {
		c.vetoes++
		return nil
	}
	return next
}

// canDiffer reports whether some text after f gets rid of all its rivals.
func (m machine) canDiffer(f *frame, c *setCheck, left *int) bool {
	if *left--; *left < 0 {
		return false
	}
	try := func(b byte) bool {
		c.work += stepWork + itemWork*len(f.items)
		next := m.stepSets(f, b, c)
		return next != nil && (!next.hasRivals() || next.sets.cleared || m.canDiffer(next, c, left))
	}
	first, last := byte('!'), byte('~') // Whitespace is never needed.
	if f.kind == inString {
		first, last = ' ', 0xF4
	}
	// Ending a value is tried first, as it keeps the search shallow.
	const enders = `]},`
	if slices.ContainsFunc([]byte(enders), try) {
		return true
	}
	for b := first; b <= last && *left >= 0; b++ {
		if bytes.IndexByte([]byte(enders), b) < 0 && try(b) {
			return true
		}
	}
	return false
}

func (f *frame) hasRivals() bool {
	return f.anyValue(func(f *frame) bool { return f.sets != nil && len(f.sets.rivals) > 0 })
}

// anyValue reports whether f, or the leaf of any of its threads, passes a test.
func (f *frame) anyValue(test func(*frame) bool) bool {
	if f.kind != inRules {
		return test(f)
	}
	return slices.ContainsFunc(f.parse.moved, func(t thread) bool { return t.leaf != nil && test(t.leaf) })
}

// setMasker takes out of a mask the tokens that would repeat an item. Only two kinds can: those
// that follow a rival, and those that have a comma, and so begin another item.
type setMasker struct {
	machine machine
	trie    *trie
	meter   *Meter
	mask    []uint32
}

func (s State) removeRepeats(mask []uint32, meter *Meter) error {
	c := s.grammar.compiler
	w := setMasker{s.grammar.exact(), c.trie(), meter, mask}
	if s.top.hasRivals() {
		w.walk(0, int32(len(w.trie.nodes)-1), s.top, false)
	}
	inSet := s.top.anyValue(func(f *frame) bool { return f.sets != nil })
	for _, id := range w.trie.commas {
		token := c.tokens[id]
		if mask[id/32]>>(id%32)&1 == 0 || !inSet && !bytes.Contains(token, []byte("[")) ||
			s.top.kind == inString && !bytes.Contains(token, []byte(`"`)) {
			continue
		}
		f := s.top
		for i := 0; i < len(token) && f != nil; i++ {
			f = w.step(f, token[i])
		}
		if f == nil {
			w.remove(id)
		}
	}
	if meter.Left < 0 {
		return ErrWorkLimit
	}
	return nil
}

// step returns nil once the meter has run out.
func (w setMasker) step(f *frame, b byte) *frame {
	work := w.machine.check.work
	if w.machine.check.work = 0; !w.meter.spend(work + itemWork*w.machine.width(f)) {
		return nil
	}
	return w.machine.step(f, b)
}

// walk follows a range of subtrees from f for as long as there are rivals. Once a rival has made a
// difference, the mask may be wrong anywhere below, and so vetoed walks on to the leaves.
func (w setMasker) walk(from, to int32, f *frame, vetoed bool) {
	nodes := w.trie.nodes
	for i := from; i < to && w.meter.Left >= 0; i = nodes[i].end {
		before := w.machine.check.vetoes
		next := w.step(f, nodes[i].label)
		switch differs := vetoed || w.machine.check.vetoes > before; {
		case next == nil && differs:
			w.remove(w.trie.ids[nodes[i].first:nodes[nodes[i].end].first]...)
		case next != nil && (differs || next.hasRivals()):
			w.walk(i+1, nodes[i].end, next, differs)
		}
	}
}

func (w setMasker) remove(ids ...int32) {
	w.meter.spend(len(ids))
	for _, id := range ids {
		w.mask[id/32] &^= 1 << (id % 32)
	}
}
