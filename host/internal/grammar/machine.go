package grammar

import (
	"cmp"
	"encoding/binary"
	"slices"
	"unsafe"

	"github.com/belay-engine/belay/host/internal/grammar/schema"
)

// machine moves frames over bytes. Its methods return nil for a byte that is not allowed.
type machine struct {
	// Either the shapes or the network is set.
	*schema.Table
	network *network
	// check, if it is set, has step enforce uniqueItems.
	check *setCheck
}

func (m machine) bytes() int64 {
	if m.network != nil {
		return m.network.bytes()
	}
	return m.Bytes()
}

type frameKind uint8

const (
	inDocument frameKind = iota // around the root value
	inText                      // the whole output of a regex or of choices
	inBare
	inString
	inArray
	inObject
	inRules // the whole output of a network
	// Only a frame that a walker has cut off from its parent ends in one of these.
	endedHere   // with the last byte
	endedBefore // before the last byte, as a number does
)

// frame is the immutable state of one unfinished value.
type frame struct {
	parent *frame
	// items are the shapes that the value may still have, sorted. Each can be completed.
	items []item
	sets  *sets  // within an array with uniqueItems
	parse *parse // instead of items, in a frame of kind inRules
	kind  frameKind
	phase phase
	space uint8 // whitespace so far in this gap
	char  partialChar
}

// bytes returns the memory of f and the frames around it, apart from a parse.
func (f *frame) bytes() (n int) {
	if f != nil && f.sets != nil {
		n = f.sets.bytes + len(f.sets.path) + cap(f.sets.rivals)*int(unsafe.Sizeof(rival{}))
	}
	for ; f != nil; f = f.parent {
		n += int(unsafe.Sizeof(*f)) + cap(f.items)*int(unsafe.Sizeof(item{}))
	}
	return n
}

// item is the progress of one shape.
type item struct {
	shape int32
	// pos is the state of a text's automaton, or the count of members passed. In an object, the
	// extras count as members after the declared ones.
	pos int32
	// need and room are the least and the most characters, items or properties to come.
	need, room int32
}

// counted returns the item at pos, with one more character, item or property behind it.
func (it item) counted(pos int32) item {
	if it.room != schema.Unbounded {
		it.room--
	}
	return item{it.shape, pos, max(it.need-1, 0), it.room}
}

func (m machine) step(f *frame, b byte) *frame {
	if m.check != nil && f.kind != inRules {
		return m.stepDistinct(f, b)
	}
	switch f.kind {
	case inDocument:
		return m.stepDocument(f, b)
	case inText:
		return m.stepUTF8(f, b)
	case inBare:
		return m.stepBare(f, b)
	case inString:
		return m.stepString(f, b)
	case inRules:
		return m.stepRules(f, b)
	default:
		return m.stepContainer(f, b)
	}
}

func (m machine) accepting(f *frame) bool {
	switch f.kind {
	case inDocument:
		return f.phase == afterValue
	case inText:
		return f.char == partialChar{} && slices.ContainsFunc(f.items, m.textEnds)
	case inBare:
		return f.parent.kind == inDocument && slices.ContainsFunc(f.items, m.textEnds)
	case inRules:
		return m.network.closed(f.parse).accepts
	}
	return false
}

// width returns the count of alternatives that a step from f tries.
func (m machine) width(f *frame) int {
	n := len(f.items)
	if f.kind == inRules {
		for _, t := range m.network.closed(f.parse).readers {
			if t.leaf != nil {
				n += 1 + len(t.leaf.items)
			}
		}
	}
	return n
}

// with returns f with other items, or nil if there are none.
func (f frame) with(items []item) *frame {
	if len(items) == 0 {
		return nil
	}
	next := f // Only a frame that is kept goes to the heap.
	next.items = items
	return &next
}

func filter(items []item, keep func(item) bool) []item {
	var kept []item
	for _, it := range items {
		if keep(it) {
			kept = append(kept, it)
		}
	}
	return kept
}

// open starts, under parent, a value that has one of the shapes and begins with b.
func (m machine) open(parent frame, shapes schema.Union, b byte) *frame {
	kind, want := inBare, schema.Bare
	switch b {
	case '"':
		kind, want = inString, schema.String
	case '[':
		kind, want = inArray, schema.Array
	case '{':
		kind, want = inObject, schema.Object
	}
	var items []item
	for _, id := range shapes {
		if s := &m.Shapes[id]; s.Kind == want && (want != schema.Bare || len(s.Text.Edges(0, rune(b), rune(b))) > 0) {
			items = append(items, item{shape: id, need: s.Min, room: s.Max})
		}
	}
	if len(items) == 0 {
		return nil
	}
	slices.SortFunc(items, func(a, b item) int { return cmp.Compare(a.shape, b.shape) })
	parent.space, parent.sets = 0, nil
	f := &frame{parent: new(parent), kind: kind, items: slices.Compact(items)}
	if kind == inBare {
		return m.stepChar(f, rune(b))
	}
	return f
}

// finish ends f's value with the items that can end here.
func (m machine) finish(f *frame, ends func(item) bool, how frameKind) *frame {
	finished := filter(f.items, ends)
	if len(finished) == 0 {
		return nil
	}
	if f.parent != nil {
		return m.resume(f.parent, finished)
	}
	for i, it := range finished {
		finished[i] = item{shape: it.shape}
	}
	return &frame{kind: how, items: finished}
}

// appendKey encodes all of f, but not its parent, that can matter to the next reach bytes.
// Counters that are further than that from taking effect encode alike.
func (m machine) appendKey(key []byte, f *frame, reach int32) []byte {
	if f.kind == inRules {
		return m.network.appendKey(key, f.parse, reach)
	}
	key = append(key, byte(f.kind), byte(f.phase), f.space, byte(f.char.form), f.char.left)
	key = binary.AppendUvarint(key, uint64(f.char.bits))
	key = binary.AppendUvarint(key, uint64(len(f.items)))
	for _, it := range f.items {
		s := &m.Shapes[it.shape]
		far := reach + 2 + int32(len(s.Members))
		if s.Text != nil {
			far += s.Text.Horizon()
		}
		for _, n := range [...]int32{it.shape, it.pos, min(it.need, far), min(it.room, far)} {
			key = binary.AppendUvarint(key, uint64(n))
		}
	}
	return key
}
