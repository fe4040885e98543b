// Package schema compiles a JSON Schema into shapes: plain descriptions of values, with every
// reference and combinator resolved. A value that fits a shape validates under the schema, and
// every shape in use has some value that fits it.
package schema

import (
	"math"
	"slices"
	"unsafe"

	"github.com/belay-engine/belay/host/internal/grammar/dfa"
)

// Unbounded is the Max of a shape that has none.
const Unbounded = math.MaxInt32

// Kind is the form of a value.
type Kind uint8

// The kinds of shape. A Bare value is a number, true, false or null.
const (
	Bare Kind = iota
	String
	Array
	Object
)

// Union lists, by index, the shapes that a value may have.
type Union []int32

// Shape describes values of one kind.
type Shape struct {
	Kind Kind
	// Min and Max bound the count of characters, items or properties.
	Min, Max int32
	// Text accepts the spelling of a Bare value, or the decoded content of a String.
	Text *dfa.Text
	// Free marks a String whose content is bound by its length alone.
	Free bool
	// Members are the leading items of an Array, or the declared properties of an Object.
	Members []Member
	// Rest describes an Array's items after the members.
	Rest Union
	// Extras are the properties that may follow an Object's members, in any order and number.
	Extras []Member
	// Unique marks an Array whose items must differ, which is for the reader of shapes to enforce.
	Unique bool
}

// Member is an item or a property.
type Member struct {
	Value Union
	// Key is the String shape of a property's name.
	Key      int32
	Required bool
	// RequiredLeft counts the required properties from this one on.
	RequiredLeft int32
}

// Table holds the shapes of one schema.
type Table struct {
	Shapes []Shape
	Root   Union
}

// Bytes returns the memory that t holds. Unions that are shared count once for each use.
func (t *Table) Bytes() int64 {
	n := int64(cap(t.Shapes)) * int64(unsafe.Sizeof(Shape{}))
	counted := map[*dfa.Text]bool{nil: true}
	for _, s := range t.Shapes {
		if !counted[s.Text] {
			counted[s.Text] = true
			n += s.Text.Bytes()
		}
		n += int64(cap(s.Members)+cap(s.Extras))*int64(unsafe.Sizeof(Member{})) + 4*int64(cap(s.Rest))
		for _, m := range slices.Concat(s.Members, s.Extras) {
			n += 4 * int64(cap(m.Value))
		}
	}
	return n
}
