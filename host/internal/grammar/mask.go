package grammar

import (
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

// Meter bounds the work on masks. A unit is the visit of a node in the vocabulary's trie, and takes
// some nanoseconds. Masks from the cache cost nothing.
type Meter struct {
	// Left is the work that may still be done.
	Left int64
	// Stop, if it is closed, ends the work as if none were left.
	Stop <-chan struct{}
}

// spend takes work from m, and reports whether more may be done.
func (m *Meter) spend(work int) bool {
	select {
	case <-m.Stop:
		m.Left = -1
	default:
		m.Left -= int64(work)
	}
	return m.Left >= 0
}

// Mask overwrites dst, which has ceil(vocabulary/32) words, with the tokens that may come next,
// and reports whether there is any. It takes its work from meter, or returns [ErrWorkLimit].
//
// A layer is cached under the frames from the top down to its own. So the costly one, a string's
// content, is shared by all the places where such a string occurs, at any depth.
func (s State) Mask(dst []uint32, meter *Meter) (bool, error) {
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
			l = w.layer(g.machine, *f, inner, meter)
			c.walkers.Put(w)
			if meter.Left < 0 {
				return false, ErrWorkLimit
			}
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
	if s.top.kind == inRules {
		for _, t := range g.machine.network.closed(s.top.parse).readers {
			if t.leaf == nil {
				id := g.machine.network.terminal(t).token
				dst[id/32] |= 1 << (id % 32)
				allowed = true
			}
		}
	}
	if g.hasSets {
		err := s.removeRepeats(dst, meter)
		return err == nil && slices.ContainsFunc(dst, func(word uint32) bool { return word != 0 }), err
	}
	return allowed, nil
}

func (l *layer) bytes() int64 {
	n := 4*(cap(l.words)+cap(l.ids)) + cap(l.exits)*int(unsafe.Sizeof(exit{}))
	for _, e := range l.exits {
		n += cap(e.finished) * int(unsafe.Sizeof(item{}))
	}
	return int64(n)
}
