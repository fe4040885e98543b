package chat

import (
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/ardanlabs/jinja"
)

// filter applies a filter, as in v|name(a). Most are the library's, once paid for.
func (r *renderer) filter(name string, v value, a arguments) value {
	switch name {
	case "default", "d":
		if !v.IsUndefined() && (v.IsTruthy() || !a.get(1, "boolean").IsTruthy()) {
			return v
		}
		if _, named := a.keyword["default_value"]; !named && len(a.positional) == 0 {
			return jinja.NewString("")
		}
		return a.get(0, "default_value")
	case "string", "safe":
		return jinja.NewString(r.str(v))
	case "trim", "replace", "upper", "lower", "capitalize":
		return r.stringMethod(r.str(v), strings.Replace(name, "trim", "strip", 1), a)
	case "format":
		return r.percentFormat(r.str(v), jinja.NewList(a.positional))
	case "length", "count":
		if v.IsString() {
			return jinja.FromGoValue(utf8.RuneCountInString(r.plain(v)))
		}
		return jinja.FromGoValue(len(r.elements(v)))
	case "list":
		return jinja.NewList(r.elements(v))
	case "first", "last":
		return r.library("a|"+name, jinja.NewList(r.elements(v)))
	case "items":
		return r.pairs(v)
	case "join":
		return r.join(r.mapElements(v, func(item value) value { return r.follow(item, a.get(1, "attribute")) }), r.str(a.get(0, "d")))
	case "map":
		v = r.mapFilter(v, a)
		r.generator = v.AsList()
		return v
	case "select", "reject":
		return r.selectWhere(v, jinja.None(), a, name == "select")
	case "selectattr", "rejectattr":
		return r.selectWhere(v, a.at(0), a.from(1), name == "selectattr")
	case "sort":
		return r.sort(v, a.get(2, "attribute"), a.get(1, "case_sensitive"), a.get(0, "reverse"))
	case "dictsort":
		return r.sort(r.pairs(v), jinja.NewBool(r.str(a.get(1, "by")) == "value"), a.get(0, "case_sensitive"), a.get(2, "reverse"))
	case "tojson":
		return r.toJSON(v, a)
	case "e", "escape":
		return r.newString(r.marker.Marked(r.str(r.library("a|escape", r.newString(r.marker.Plain(r.str(v)))))))
	case "title":
		return r.newString(r.marker.Marked(wordPattern.ReplaceAllStringFunc(r.marker.Plain(r.str(v)), func(word string) string {
			return r.str(r.stringMethod(word, "capitalize", a))
		})))
	case "indent":
		r.spend(len(r.text(v))+1, r.width(a.get(0, "width"))) // Each byte may end a line.
	case "batch":
		r.spend(r.integer(a.get(0, "linecount")), valueCost)
		v = jinja.NewList(r.elements(v))
	case "unique", "min", "max", "sum":
		v = jinja.NewList(r.elements(v))
		before := r.budget
		r.weigh(r.copyDict(arguments{keyword: a.keyword}), 0)
		if r.weigh(jinja.NewList(a.positional), 0); name == "unique" { // It compares every pair.
			r.weigh(v, 0)
		}
		r.spend(v.AsList().Len(), (before-r.budget)/readDiscount)
	case "reverse":
		if !v.IsString() {
			return r.library("a|reverse", jinja.NewList(r.elements(v)))
		}
	case "round":
		if v.IsInt() && len(a.positional)+len(a.keyword) == 0 {
			return v
		}
	case "abs", "float", "int", "wordcount":
	default:
		return r.fail("the filter %.40q is not supported", name)
	}
	keyword := r.copyDict(arguments{keyword: a.keyword})
	operands := append([]value{v, keyword}, a.positional...)
	r.weigh(jinja.NewList(operands), 0)
	return r.library("a|"+name+"("+"c,d,e,"[:2*min(len(a.positional), 3)]+"**b)", operands...)
}

// width returns the size of an indentation, given as a string or a number of spaces.
func (r *renderer) width(v value) int {
	if v.IsString() {
		return len(v.AsString())
	}
	return max(r.integer(v), 0)
}

// follow follows a filter's attribute argument, such as "function.name".
func (r *renderer) follow(v, path value) value {
	if given(path) && !path.IsString() {
		return r.item(v, path)
	}
	for name := range strings.SplitSeq(r.strOr(path, ""), ".") {
		if v.IsDict() && name != "" {
			v = r.item(v, jinja.NewString(name))
		} else if name != "" {
			v = r.attribute(v, name)
		}
	}
	return v
}

func (r *renderer) mapFilter(v value, a arguments) value {
	if !v.IsTruthy() {
		return jinja.NewList(nil)
	}
	return r.mapElements(v, func(item value) value {
		if name := r.str(a.at(0)); name == "map" {
			return r.fail("map cannot apply map") // Filters have no other way to recurse.
		} else if name != "" {
			return r.filter(name, item, a.from(1))
		} else if found := r.follow(item, a.keyword["attribute"]); !found.IsUndefined() {
			return found
		}
		return a.keyword["default"]
	})
}

func (r *renderer) selectWhere(v, path value, test arguments, want bool) value {
	if !v.IsTruthy() {
		return jinja.NewList(nil)
	}
	items := r.mapElements(v, func(item value) value { return item }).AsList().Items
	return jinja.NewList(slices.DeleteFunc(items, func(item value) bool {
		if item = r.follow(item, path); len(test.positional) == 0 {
			return item.IsTruthy() != want
		}
		return r.err != nil || r.test(r.text(test.at(0)), item, test.at(1)) != want
	}))
}

// sort replaces the library's, which never ignores case.
func (r *renderer) sort(v, path, caseSensitive, descending value) value {
	keyed := r.mapElements(v, func(item value) value {
		key := r.follow(item, path)
		if key.IsString() && !caseSensitive.IsTruthy() {
			key = r.newString(strings.ToLower(r.plain(key)))
		}
		return jinja.NewList([]value{key, item})
	})
	slices.SortStableFunc(keyed.AsList().Items, func(a, b value) int {
		if descending.IsTruthy() {
			a, b = b, a
		}
		if x, y := a.AsList().Get(0), b.AsList().Get(0); r.err != nil || r.equal(x, y) {
			return 0
		} else if r.binary(x, "<", y).IsTruthy() {
			return -1
		}
		return 1
	})
	return r.mapElements(keyed, func(pair value) value { return pair.AsList().Get(1) })
}
