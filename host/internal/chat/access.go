package chat

import (
	"strings"
	"unicode/utf8"

	"github.com/ardanlabs/jinja"
)

// Lists and dicts are immutable, as in transformers' sandbox, so results may
// share their storage. Only a namespace changes.

// elements returns what a loop over v would see.
func (r *renderer) elements(v value) []value {
	switch {
	case v.IsList():
		return v.AsList().Items
	case v.IsDict():
		return r.newStrings(v.AsDict().Keys)
	case v.IsString():
		if r.spend(utf8.RuneCountInString(r.text(v)), valueCost) {
			return r.newStrings(strings.Split(v.AsString(), ""))
		}
	case !v.IsUndefined():
		r.fail("cannot iterate over %s", typeName(v))
	}
	return nil
}

// walk is elements for a caller that visits every one.
func (r *renderer) walk(v value) []value {
	if items := r.elements(v); r.spend(len(items), valueCost) {
		return items
	}
	return nil
}

func (r *renderer) newStrings(texts []string) []value {
	if !r.spend(len(texts), valueCost) {
		return nil
	}
	items := make([]value, len(texts))
	for i, text := range texts {
		items[i] = jinja.NewString(text)
	}
	return items
}

// pairs returns a dict's items, as lists of a key and a value.
func (r *renderer) pairs(dict value) value {
	if !dict.IsDict() {
		return r.fail("cannot take the items of %s", typeName(dict))
	}
	var items []value
	for _, key := range r.elements(dict) {
		if r.spend(3, valueCost) {
			items = append(items, jinja.NewList([]value{key, dict.AsDict().Data[r.text(key)]}))
		}
	}
	return jinja.NewList(items)
}

func (r *renderer) unpack(v value, count int) value {
	items := r.elements(v)
	if len(items) != count {
		return r.fail("cannot unpack %d values into %d names", len(items), count)
	}
	return jinja.NewList(items)
}

// attribute is object.name: a method first, then a key.
func (r *renderer) attribute(object value, name string) value {
	if object.IsUndefined() {
		return r.fail("cannot read %.40q of an undefined value", name)
	}
	if method := r.method(object, name); method != nil {
		return r.function(method)
	}
	if object.IsDict() && r.spend(len(name), 1) {
		return object.AsDict().Data[name]
	}
	return jinja.Undefined()
}

// item is object[key]: a key first, then a method.
func (r *renderer) item(object, key value) value {
	if object.IsDict() && !key.IsUndefined() {
		if v, ok := object.AsDict().Get(r.str(key)); ok {
			return v
		}
	}
	if key.IsString() || object.IsUndefined() {
		return r.attribute(object, r.str(key))
	}
	index, ok := asInt(key)
	switch {
	case ok && object.IsList():
		if item, ok := elementAt(object.AsList().Items, index); ok {
			return item
		}
	case ok && object.IsString():
		if char, ok := elementAt(r.runes(object), index); ok {
			return jinja.NewString(string(char))
		}
	}
	return jinja.Undefined()
}

func (r *renderer) runes(v value) []rune { return []rune(r.text(v)) }

func elementAt[T any](items []T, index int64) (element T, ok bool) {
	if index < 0 {
		index += int64(len(items))
	}
	if index < 0 || index >= int64(len(items)) {
		return element, false
	}
	return items[index], true
}

func (r *renderer) slice(object, start, stop, step value) value {
	switch {
	case object.IsList():
		return jinja.NewList(sliceOf(r, object.AsList().Items, valueCost, start, stop, step))
	case object.IsString():
		return jinja.NewString(string(sliceOf(r, r.runes(object), 1, start, stop, step)))
	}
	return r.fail("cannot slice %s", typeName(object))
}

func sliceOf[T any](r *renderer, items []T, cost int, start, stop, step value) []T {
	n := len(items)
	stride := min(max(r.integer(step, 1), -n-1), n+1)
	if stride == 0 {
		r.fail("a slice's step is zero")
		return nil
	}
	first, last := 0, n
	if stride < 0 {
		first, last = n-1, -1
	}
	bound := func(v value, fallback int) int {
		i := r.integer(v, fallback)
		if given(v) && i < 0 {
			i += n
		}
		return min(max(i, min(first, last)), max(first, last))
	}
	from, to := bound(start, first), bound(stop, last)
	if stride == 1 {
		return items[from:max(from, to)]
	}
	var picked []T
	for i := from; (stride > 0 && i < to || stride < 0 && i > to) && r.spend(1, cost); i += stride {
		picked = append(picked, items[i])
	}
	return picked
}
