package grammar

import (
	"encoding/json"
	"math/big"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"github.com/belay-engine/belay/host/internal/grammar/schema"
)

// factEnd ends a key or a fact. No UTF-8 text has it.
const factEnd = "\xff"

// sets is what the text has written within its outermost array with uniqueItems. Only the top
// frame's counts, and it is no part of a cache key: masks are computed without it, then corrected.
//
// A value is known by its facts: each scalar and the size of each container, with the path to it.
// Equal values have the same facts however they are spelled, since keys do not repeat in a set.
type sets struct {
	open *level
	// path is the fact that is being written, as far as it is known.
	path string
	// pending is an unfinished escape or number, which is not yet in path.
	pending string
	facts   *link[string] // of all that is finished, latest first
	// rivals are the earlier items and keys that one being written may yet turn out to equal.
	rivals []rival
	// cleared says that a number ended with the last byte, and left no rival.
	cleared bool
	bytes   int
}

// link is the front of an immutable list.
type link[T any] struct {
	head T
	tail *link[T]
}

// level is an open container.
type level struct {
	outer *level
	// start and base are the lengths of the path to the container and to its current member.
	start, base int
	count       int
	// distinct says that its items or keys must differ, and seen has the sorted facts of each so far.
	distinct bool
	seen     *link[[]string]
	// before is the facts that came before the current item.
	before *link[string]
}

type rival struct {
	base  int // of its level
	facts []string
}

func (m machine) unique(it item) bool { return m.Shapes[it.shape].Unique }

// stepSets is like step, but refuses the byte that ends a repeated item. It counts in c.vetoes each
// time that it allows less than step would.
func (m machine) stepSets(f *frame, b byte, c *setCheck) *frame {
	var s sets
	if f.sets != nil {
		s, s.cleared = *f.sets, false
		if f.kind == inBare && endsBare(b) {
			if f = m.finish(f, m.textEnds, endedBefore); f == nil || m.step(f, b) == nil {
				return nil
			}
			if n, isNumber := new(big.Rat).SetString(s.pending); isNumber {
				s.pending = n.RatString()
			}
			if f = m.endValue(&s, f, "#"+s.pending, c); f == nil {
				return nil
			}
			s.cleared = len(s.rivals) == 0
		}
	}
	next := m.step(f, b)
	switch {
	case next == nil:
		return nil
	case s.open == nil && (b != '[' || next.kind != inArray || !slices.ContainsFunc(next.items, m.unique)):
		return next
	}
	c.work += threadWork + 4*len(s.rivals) + len(s.path)/16
	if s.open != nil && f.kind == inString {
		next = m.noteString(&s, next, b, c)
	} else {
		next = m.noteStructure(&s, f, next, b, c)
	}
	if next != nil {
		if next.sets = nil; s.open != nil {
			next.sets = new(s)
		}
	}
	return next
}

// noteString records a byte of a string, which has led to next.
func (m machine) noteString(s *sets, next *frame, b byte, c *setCheck) *frame {
	switch {
	case next.kind == inString && s.pending == "" && b != '\\':
		s.extend(string([]byte{b}))
	case next.kind == inString:
		var char string
		if s.pending += string(rune(b)); next.char.form == noChar && json.Unmarshal([]byte(`"`+s.pending+`"`), &char) == nil {
			s.pending = ""
			s.extend(char)
		}
	case next.phase == atColon:
		if s.extend(factEnd); s.open.distinct && s.endMember([]string{s.path[s.open.base:]}) {
			c.vetoes++
			return nil
		}
	default:
		return m.endValue(s, next, "", c)
	}
	return next
}

// noteStructure records a byte outside strings, which has led from f to next.
func (m machine) noteStructure(s *sets, f, next *frame, b byte, c *setCheck) *frame {
	if s.open != nil && (b == ',' || f.kind != inBare && f.phase == opened && !endsBare(b)) {
		s.beginMember(f.kind)
	}
	switch {
	case next.kind == inBare:
		s.pending += string(rune(b))
	case b == '"' && (f.kind == inArray || f.phase == atValue):
		s.extend(`"`)
	case b == '[' || b == '{':
		s.open = &level{outer: s.open, start: len(s.path), distinct: slices.ContainsFunc(next.items, func(it item) bool {
			return m.unique(it) || len(m.Shapes[it.shape].Extras) > 0
		})}
	case b == ']' || b == '}':
		size := string(rune(b)) + strconv.Itoa(s.open.count)
		if s.open = s.open.outer; s.open != nil {
			return m.endValue(s, next, size, c)
		}
	}
	return next
}

// extend adds to the path, and drops the rivals that have no such fact.
func (s *sets) extend(text string) {
	s.path += text
	var kept []rival
	for _, r := range s.rivals {
		prefix := s.path[r.base:]
		if i, _ := slices.BinarySearch(r.facts, prefix); i < len(r.facts) && strings.HasPrefix(r.facts[i], prefix) {
			kept = append(kept, r)
		}
	}
	s.rivals = kept
}

func (s *sets) beginMember(in frameKind) {
	l := *s.open
	if in == inArray {
		s.extend("[" + strconv.Itoa(l.count) + ":")
	} else {
		s.extend("{")
	}
	l.base, l.before = len(s.path), s.facts
	for seen := l.seen; seen != nil; seen = seen.tail {
		s.rivals = append(s.rivals, rival{l.base, seen.head})
	}
	l.count++
	s.open = &l
}

// endMember records the facts of an item or a key, and reports whether it repeats an earlier one.
func (s *sets) endMember(facts []string) (repeats bool) {
	l := *s.open
	l.seen = &link[[]string]{facts, l.seen}
	s.open, s.bytes = &l, s.bytes+int(unsafe.Sizeof(*l.seen))+len(facts)*int(unsafe.Sizeof(""))
	// The rivals of inner levels come last.
	i := slices.IndexFunc(s.rivals, func(r rival) bool { return r.base == l.base })
	if i >= 0 {
		s.rivals = slices.Clip(s.rivals[:i])
	}
	return i >= 0
}

// endValue records the last fact of a value in the container f. If the value repeats an item, it
// returns f with only the shapes that allow that.
func (m machine) endValue(s *sets, f *frame, last string, c *setCheck) *frame {
	s.extend(last + factEnd)
	s.facts, s.bytes = &link[string]{s.path, s.facts}, s.bytes+int(unsafe.Sizeof(*s.facts))+len(s.path)
	s.path, s.pending = s.path[:s.open.start], ""
	if f.kind != inArray || !s.open.distinct {
		return f
	}
	var facts []string
	for fact := s.facts; fact != s.open.before; fact = fact.tail {
		facts = append(facts, fact.head[s.open.base:])
	}
	slices.Sort(facts)
	if c.work += threadWork * len(facts); !s.endMember(facts) {
		return f
	}
	c.vetoes++
	return f.with(filter(f.items, func(it item) bool { return !m.unique(it) }))
}

func (m machine) hasSets() bool {
	if m.network != nil {
		return slices.ContainsFunc(m.network.terminals, func(t terminal) bool { return t.start != nil && t.machine.hasSets() })
	}
	return slices.ContainsFunc(m.Shapes, func(s schema.Shape) bool { return s.Unique })
}
