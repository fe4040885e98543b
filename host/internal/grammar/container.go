package grammar

import (
	"cmp"
	"iter"
	"math"
	"slices"
	"strings"

	"github.com/belay-engine/belay/host/internal/grammar/schema"
)

// phase is a position in an array, an object or the document. A frame keeps atKey or atValue
// while the frame above it reads that key or value.
type phase uint8

const (
	opened phase = iota
	atKey
	atColon
	atValue
	afterValue
)

const (
	maxLeadingSpace = 4  // before the root value
	maxIndent       = 64 // spaces or tabs after a newline
	gapFull         = math.MaxUint8
)

func (m machine) stepDocument(f *frame, b byte) *frame {
	switch {
	case f.phase == afterValue:
		return nil
	case b != ' ' && b != '\n':
		return m.open(*f, m.Root, b)
	case f.space == maxLeadingSpace:
		return nil
	}
	return &frame{kind: inDocument, space: f.space + 1}
}

func isSpace(b byte) bool { return b == ' ' || b == '\n' || b == '\t' }

func (m machine) stepContainer(f *frame, b byte) *frame {
	closer := byte('}')
	if f.kind == inArray {
		closer = ']'
	}
	next := *f
	switch {
	case f.phase == atColon:
		if b != ':' {
			return nil
		}
		next.phase = atValue
		return next.with(f.items)
	case isSpace(b):
		return m.stepSpace(next, b)
	case b == closer && (f.phase == opened || f.phase == afterValue):
		return m.finish(f, m.closes, endedHere)
	case f.phase == afterValue:
		if b != ',' || f.space > 0 {
			return nil
		}
		if next.phase = atKey; f.kind == inArray {
			next.phase = atValue
		}
		return next.with(filter(f.items, m.continues))
	case f.kind == inObject && f.phase != atValue:
		if b != '"' {
			return nil
		}
		var keys schema.Union
		for _, it := range f.items {
			for key := range m.keys(it) {
				keys = append(keys, key)
			}
		}
		next.phase = atKey
		return m.open(next, keys, b)
	}
	if strings.IndexByte(`"[{-0123456789tfn`, b) < 0 {
		return nil
	}
	next.phase = atValue
	return m.open(next, m.values(f.items), b)
}

// values returns the shapes that any of the items takes next, each once.
func (m machine) values(items []item) schema.Union {
	if len(items) == 1 {
		return m.value(items[0])
	}
	var values schema.Union
	seen := make([]bool, len(m.Shapes))
	for _, it := range items {
		for _, id := range m.value(it) {
			if !seen[id] {
				seen[id], values = true, append(values, id)
			}
		}
	}
	return values
}

// stepSpace fills a gap with one space, or with a newline and an indent.
func (m machine) stepSpace(f frame, b byte) *frame {
	switch {
	case f.space == 0 && b == ' ':
		f.space = gapFull
	case f.space == 0 && b == '\n', f.space > 0 && f.space <= maxIndent && b != '\n':
		f.space++
	default:
		return nil
	}
	if f.phase == afterValue { // A comma follows its value directly.
		return f.with(filter(f.items, m.closes))
	}
	return f.with(f.items)
}

// resume continues f after a key or value that turned out to have the finished shapes.
func (m machine) resume(f *frame, finished []item) *frame {
	if f.kind == inDocument {
		return &frame{kind: inDocument, phase: afterValue}
	}
	has := func(shape int32) bool {
		_, ok := slices.BinarySearchFunc(finished, shape, func(it item, id int32) int { return cmp.Compare(it.shape, id) })
		return ok
	}
	next := *f
	var items []item
	if f.phase == atKey {
		next.phase = atColon
		for _, it := range f.items {
			for key, pos := range m.keys(it) {
				if has(key) {
					items = append(items, it.counted(pos))
					break
				}
			}
		}
		return next.with(items)
	}
	next.phase = afterValue
	for _, it := range f.items {
		if !slices.ContainsFunc(m.value(it), has) {
			continue
		}
		if f.kind == inArray {
			it = it.counted(min(it.pos+1, int32(len(m.Shapes[it.shape].Members))))
		}
		items = append(items, it)
	}
	return next.with(items)
}

// value returns the shapes of an array's next item, or of the property whose key was just read.
func (m machine) value(it item) schema.Union {
	s := &m.Shapes[it.shape]
	member := int(it.pos)
	if s.Kind == schema.Object {
		member--
	} else if it.room == 0 {
		return nil
	}
	if member < len(s.Members) {
		return s.Members[member].Value
	}
	if s.Kind == schema.Object {
		return s.Extras[member-len(s.Members)].Value
	}
	return s.Rest
}

// keys yields the shape of each key that may come next in an object, and the pos after it.
func (m machine) keys(it item) iter.Seq2[int32, int32] {
	return func(yield func(key, pos int32) bool) {
		s := &m.Shapes[it.shape]
		if it.room == 0 {
			return
		}
		n := int32(len(s.Members))
		for i := it.pos; i < n; i++ {
			member := &s.Members[i]
			fits := member.Required || member.RequiredLeft < it.room
			enough := len(s.Extras) > 0 || it.need <= n-i
			if fits && enough && !yield(member.Key, i+1) || member.Required {
				return
			}
		}
		for i, extra := range s.Extras {
			if !yield(extra.Key, n+1+int32(i)) {
				return
			}
		}
	}
}

func (m machine) continues(it item) bool {
	if m.Shapes[it.shape].Kind == schema.Array {
		return it.room > 0
	}
	for range m.keys(it) {
		return true
	}
	return false
}

func (m machine) closes(it item) bool {
	members := m.Shapes[it.shape].Members
	return it.need == 0 && (int(it.pos) >= len(members) || members[it.pos].RequiredLeft == 0)
}
