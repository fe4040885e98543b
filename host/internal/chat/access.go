package chat

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/ardanlabs/jinja"
)

// Lists and dicts are immutable, as in transformers' sandbox: the library's
// methods that change them are out of a template's reach.

type dictKey struct {
	dict *jinja.Dict
	text string
}

// newDict makes a dict of keys and values in turn.
func (r *renderer) newDict(items []value) value {
	dict := jinja.NewDict()
	for i := 0; r.spend(1, dictCost) && i+1 < len(items); i += 2 {
		text := r.str(items[i])
		if dict.AsDict().Set(text, items[i+1]); !items[i].IsString() {
			r.keys[dictKey{dict.AsDict(), text}] = items[i]
		}
	}
	return dict
}

// copyDict is Python's dict().
func (r *renderer) copyDict(a arguments) value {
	source := a.at(0)
	if source.IsDict() {
		source = r.pairs(source)
	}
	var items []value
	for _, pair := range r.iterate(source, 2).AsList().Items {
		items = append(items, pair.AsList().Items...)
	}
	for _, key := range slices.Sorted(maps.Keys(a.keyword)) {
		items = append(items, jinja.NewString(key), a.keyword[key])
	}
	return r.newDict(items)
}

// assign takes a value and the object of which it is to become an attribute.
func (r *renderer) assign(a arguments) value {
	if object := a.at(1); !object.IsDict() || !r.namespaces[object.AsDict()] {
		return r.fail("cannot set an attribute of %s, which is not a namespace", typeName(object))
	}
	return a.at(0)
}

// elements returns what a loop over v would see.
func (r *renderer) elements(v value) (items []value) {
	switch {
	case v.IsList():
		return v.AsList().Items
	case v.IsDict() && r.spend(v.AsDict().Len(), valueCost):
		for _, text := range v.AsDict().Keys {
			key, ok := r.keys[dictKey{v.AsDict(), text}]
			if r.read(text); !ok {
				key = jinja.NewString(text)
			}
			items = append(items, key)
		}
	case v.IsString() && r.spend(utf8.RuneCountInString(v.AsString()), 2*valueCost):
		items = make([]value, 0, utf8.RuneCountInString(v.AsString()))
		for char := range strings.SplitSeq(v.AsString(), "") {
			items = append(items, jinja.NewString(char))
		}
	case !v.IsUndefined():
		r.fail("cannot iterate over %s", typeName(v))
	}
	return items
}

// iterate returns the list for a loop that unpacks each element into some names.
func (r *renderer) iterate(v value, names int) value {
	items := r.elements(v)
	misfits := func(item value) bool { return !item.IsList() || item.AsList().Len() != names }
	if names > 1 && r.spend(len(items), valueCost) && slices.ContainsFunc(items, misfits) {
		r.fail("cannot unpack an element into %d names", names)
	}
	if r.err != nil {
		items = nil
	}
	return jinja.NewList(items)
}

func (r *renderer) mapElements(v value, convert func(value) value) value {
	var items []value
	for _, item := range r.elements(v) {
		if !r.spend(2, valueCost) {
			break
		}
		items = append(items, convert(item))
	}
	return jinja.NewList(items)
}

// pairs returns a dict's items, as lists of a key and a value.
func (r *renderer) pairs(dict value) value {
	if !dict.IsDict() && !dict.IsUndefined() {
		dict = r.fail("cannot take the items of %s", typeName(dict))
	}
	return r.mapElements(dict, func(key value) value { return jinja.NewList([]value{key, r.item(dict, key)}) })
}

// lookUp finds a key in a dict, whichever of them came from the request.
func (r *renderer) lookUp(dict value, key string) (value, bool) {
	if v, ok := dict.AsDict().Get(r.read(key)); ok {
		return v, true
	} else if v, ok := dict.AsDict().Get(r.marker.Plain(key)); ok {
		return v, true
	}
	return dict.AsDict().Get(r.marker.Marked(key))
}

// attribute is object.name: a method first, then a key.
func (r *renderer) attribute(object value, name string) value {
	var method func(arguments) value
	r.lastAttribute = name
	switch isDict := object.IsDict() && !r.namespaces[object.AsDict()]; {
	case object.IsUndefined():
		return r.fail("cannot read %.40q of an undefined value", name)
	case object.IsString() && isStringMethod(name):
		method = func(a arguments) value { return r.stringMethod(object.AsString(), name, a) }
	case isDict && name == "items":
		method = func(arguments) value { return r.pairs(object) }
	case isDict && name == "keys":
		method = func(arguments) value { return jinja.NewList(r.elements(object)) }
	case isDict && name == "values":
		method = func(arguments) value {
			return r.mapElements(object, func(key value) value { return r.item(object, key) })
		}
	case isDict && name == "get":
		method = func(a arguments) value {
			if v, ok := r.lookUp(object, r.str(a.at(0))); ok {
				return v
			}
			if len(a.positional) > 1 {
				return a.at(1)
			}
			return jinja.None()
		}
	case object.IsDict():
		v, _ := r.lookUp(object, name)
		return v
	}
	if method != nil {
		return r.function(name, method)
	} else if index, err := strconv.ParseInt(name, 10, 64); err == nil {
		return r.item(object, jinja.NewInt(index))
	}
	return jinja.Undefined()
}

// item is object[key].
func (r *renderer) item(object, key value) (v value) {
	switch {
	case object.IsUndefined():
		r.fail("cannot read %.40q of an undefined value", r.str(key))
	case object.IsDict() && !key.IsUndefined():
		v, _ = r.lookUp(object, r.str(key))
	case object.IsList() && key.IsInt() && key.AsInt() >= 0 && key.AsInt() < int64(object.AsList().Len()):
		v = object.AsList().Get(int(key.AsInt()))
	case object.IsString() && r.spend(len(object.AsString()), 1), object.IsList():
		v = r.library("a[b]", object, key)
	}
	return v
}

// subscript takes an object and a key, or an object and the parts of a slice.
func (r *renderer) subscript(a arguments) value {
	object := a.at(0)
	switch {
	case len(a.positional) == 2:
		return r.item(object, a.at(1))
	case object.IsString():
		r.spend(len(object.AsString()), 1)
	case !object.IsList():
		return r.fail("cannot slice %s", typeName(object))
	}
	return r.library("a[b:c:d]", object, r.bound(a.at(1)), r.bound(a.at(2)), r.bound(a.at(3)))
}

// bound returns an optional index as an integer or None.
func (r *renderer) bound(v value) value {
	if !given(v) {
		return jinja.None()
	}
	return jinja.FromGoValue(min(max(r.integer(v), -maxBudget), maxBudget)) // A huge step overflows in the library.
}
