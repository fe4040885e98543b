package chat

import (
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/ardanlabs/jinja"
)

// filter applies one of jinja2's filters, as in v|name(a).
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
	case "tojson":
		return r.toJSON(v, a)
	case "string", "safe":
		return jinja.NewString(r.str(v))
	case "trim":
		return r.strip(r.str(v), a.get(0, "chars"), true, true)
	case "upper", "lower", "capitalize", "title":
		return changeCase(name, r.str(v), func(char rune) bool { return isSpace(char) || strings.ContainsRune("-({[<", char) })
	case "replace":
		return r.replace(r.str(v), r.str(a.get(0, "old")), r.str(a.get(1, "new")), r.integer(a.get(2, "count"), -1))
	case "indent":
		return r.indent(r.text(v), a)
	case "format":
		return r.percentFormat(r.str(v), jinja.NewList(a.positional))
	}
	return r.sequenceFilter(name, v, a)
}

func (r *renderer) sequenceFilter(name string, v value, a arguments) value {
	switch name {
	case "length", "count":
		if v.IsString() {
			return jinja.NewInt(int64(utf8.RuneCountInString(r.text(v))))
		}
		return jinja.NewInt(int64(len(r.elements(v))))
	case "list":
		return jinja.NewList(r.elements(v))
	case "first":
		return r.item(jinja.NewList(r.elements(v)), jinja.NewInt(0))
	case "last":
		return r.item(jinja.NewList(r.elements(v)), jinja.NewInt(-1))
	case "reverse":
		if !v.IsString() {
			v = jinja.NewList(r.elements(v))
		}
		return r.slice(v, jinja.None(), jinja.None(), jinja.NewInt(-1))
	case "items":
		if v.IsUndefined() {
			return jinja.NewList(nil)
		}
		return r.pairs(v)
	case "join":
		return r.join(r.walk(v), r.str(a.get(0, "d")), func(item value) string {
			return r.str(r.lookUp(item, a.get(1, "attribute")))
		})
	case "map":
		return r.mapFilter(v, a)
	case "select", "reject":
		return r.selectWhere(v, jinja.None(), a, name == "select")
	case "selectattr", "rejectattr":
		return r.selectWhere(v, a.at(0), a.from(1), name == "selectattr")
	case "unique":
		return r.unique(v, a)
	case "sort":
		return r.sort(v, a.get(2, "attribute"), a.get(1, "case_sensitive"), a.get(0, "reverse"))
	case "dictsort":
		column := jinja.NewBool(r.str(a.get(1, "by")) == "value")
		return r.sort(r.pairs(v), column, a.get(0, "case_sensitive"), a.get(2, "reverse"))
	case "min", "max":
		sorted := r.sort(v, a.get(1, "attribute"), a.get(0, "case_sensitive"), jinja.NewBool(name == "max"))
		return r.item(sorted, jinja.NewInt(0))
	}
	return r.fail("the filter %.40q is not supported", name)
}

// lookUp follows a filter's attribute argument, such as "function.name".
func (r *renderer) lookUp(v, path value) value {
	if !given(path) {
		return v
	}
	if !path.IsString() {
		return r.item(v, path)
	}
	for part := range strings.SplitSeq(r.text(path), ".") {
		key := jinja.NewString(part)
		if index, err := strconv.ParseInt(part, 10, 64); err == nil {
			key = jinja.NewInt(index)
		}
		if v = r.item(v, key); !r.spend(1, valueCost) {
			break
		}
	}
	return v
}

func (r *renderer) mapElements(v value, convert func(value) value) value {
	var items []value
	for _, item := range r.walk(v) {
		items = append(items, convert(item))
	}
	return jinja.NewList(items)
}

func (r *renderer) mapFilter(v value, a arguments) value {
	if !v.IsTruthy() {
		return jinja.NewList(nil)
	}
	if len(a.positional) > 0 {
		name := r.text(a.at(0))
		if name == "map" { // the one way for filters to recurse
			return r.fail("map cannot apply map")
		}
		return r.mapElements(v, func(item value) value { return r.filter(name, item, a.from(1)) })
	}
	return r.mapElements(v, func(item value) value {
		if found := r.lookUp(item, a.keyword["attribute"]); !found.IsUndefined() {
			return found
		}
		return a.keyword["default"]
	})
}

func (r *renderer) selectWhere(v, path value, test arguments, want bool) value {
	if !v.IsTruthy() {
		return jinja.NewList(nil)
	}
	var items []value
	for _, item := range r.walk(v) {
		subject := r.lookUp(item, path)
		passed := subject.IsTruthy()
		if len(test.positional) > 0 {
			passed = r.test(r.text(test.at(0)), subject, test.at(1))
		}
		if r.err != nil {
			break
		}
		if passed == want {
			items = append(items, item)
		}
	}
	return jinja.NewList(items)
}

func (r *renderer) sortKey(item, path, caseSensitive value) value {
	key := r.lookUp(item, path)
	if key.IsString() && !caseSensitive.IsTruthy() {
		return jinja.NewString(strings.ToLower(r.text(key)))
	}
	return key
}

func (r *renderer) sort(v, path, caseSensitive, descending value) value {
	items := slices.Clone(r.walk(v))
	slices.SortStableFunc(items, func(a, b value) int {
		if descending.IsTruthy() {
			a, b = b, a
		}
		return r.order(r.sortKey(a, path, caseSensitive), r.sortKey(b, path, caseSensitive))
	})
	return jinja.NewList(items)
}

func (r *renderer) unique(v value, a arguments) value {
	seen := map[string]bool{}
	return jinja.NewList(slices.DeleteFunc(slices.Clone(r.walk(v)), func(item value) bool {
		key := r.repr(r.sortKey(item, a.get(1, "attribute"), a.get(0, "case_sensitive")))
		repeated := seen[key]
		seen[key] = true
		return repeated
	}))
}

func (r *renderer) indent(s string, a arguments) value {
	margin := r.margin(a.get(0, "width"), 4)
	lines := r.splitLines(s + "\n")
	if !r.spend(len(lines), len(margin)) {
		return jinja.Undefined()
	}
	for i, line := range lines {
		if i == 0 && a.get(1, "first").IsTruthy() || i > 0 && (line != "" || a.get(2, "blank").IsTruthy()) {
			lines[i] = margin + line
		}
	}
	return jinja.NewString(strings.Join(lines, "\n"))
}

// margin reads an indentation, given as a string or as a number of spaces.
func (r *renderer) margin(v value, fallback int) string {
	if !v.IsString() {
		v = r.repeat(jinja.NewString(" "), jinja.NewInt(int64(r.integer(v, fallback))))
	}
	return r.text(v)
}
