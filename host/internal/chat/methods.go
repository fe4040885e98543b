package chat

import (
	"slices"
	"strings"
	"unicode"

	"github.com/ardanlabs/jinja"
	"golang.org/x/text/cases"
	"golang.org/x/text/language"
)

// stringMethod calls one of Python's methods of s. Those that search s must see
// through its marks, and those that return parts of it must keep them.
func (r *renderer) stringMethod(s, name string, a arguments) value {
	switch s = r.read(s); name {
	case "strip", "lstrip", "rstrip":
		chars := a.get(0, "chars")
		if !given(chars) {
			return r.library("a."+name+"()", jinja.NewString(s))
		}
		set := r.plain(chars)
		r.spend(len(s)/readDiscount, len(set)/readDiscount)
		return r.library("a."+name+"(b)", jinja.NewString(s), jinja.NewString(set+r.marker.Marked(set)))
	case "split", "rsplit":
		return r.split(s, a.get(0, "sep"), a.get(1, "maxsplit"), name == "rsplit")
	case "replace":
		old, replacement := r.marker.Within(s, r.str(a.get(0, "old"))), r.marker.Splice(r.str(a.get(1, "new")))
		if count := r.limit(strings.Count(s, old), a.get(2, "count")); count > 0 && r.spend(count, len(replacement)+1) {
			return r.newString(strings.Replace(s, old, replacement, count))
		}
		return jinja.NewString(s)
	case "startswith", "endswith":
		if len(a.positional) > 1 {
			s = r.text(r.subscript(arguments{positional: []value{jinja.NewString(s), a.at(1), a.at(2)}}))
		}
		affixes, plain := a.positional[:min(1, len(a.positional))], r.marker.Plain(s)
		if a.at(0).IsList() {
			affixes = a.at(0).AsList().Items
		}
		return jinja.NewBool(slices.ContainsFunc(affixes, func(affix value) bool {
			return name == "startswith" && strings.HasPrefix(plain, r.plain(affix)) || name == "endswith" && strings.HasSuffix(plain, r.plain(affix))
		}))
	case "removeprefix":
		return jinja.NewString(strings.TrimPrefix(s, r.marker.Within(s, r.text(a.at(0)))))
	case "removesuffix":
		return jinja.NewString(strings.TrimSuffix(s, r.marker.Within(s, r.text(a.at(0)))))
	case "find", "count":
		return r.library("a."+name+"(b, c, d)", r.newString(r.marker.Plain(s)),
			jinja.NewString(r.plain(a.at(0))), r.bound(a.at(1)), r.bound(a.at(2)))
	case "upper":
		return r.newString(cases.Upper(language.Und).String(s))
	case "lower":
		return r.newString(cases.Lower(language.Und).String(s))
	case "capitalize", "title":
		return r.library("a."+name+"()", jinja.NewString(s))
	case "isdigit":
		return jinja.NewBool(s != "" && strings.TrimFunc(s, unicode.IsDigit) == "")
	case "join":
		return r.join(a.at(0), s)
	case "format":
		return r.braceFormat(s, a)
	}
	return r.fail("the string method %.40q is not supported", name)
}

// isStringMethod tells a method from a key, which a template may try on a string.
func isStringMethod(name string) bool {
	switch name {
	case "strip", "lstrip", "rstrip", "split", "rsplit", "replace", "startswith", "endswith", "removeprefix", "removesuffix",
		"find", "count", "upper", "lower", "capitalize", "title", "isdigit", "join", "format":
		return true
	}
	return false
}

// limit applies an argument such as maxsplit, where a negative one means none.
func (r *renderer) limit(n int, most value) int {
	if given(most) && r.integer(most) >= 0 {
		return min(n, r.integer(most))
	}
	return n
}

func (r *renderer) split(s string, separator, maxSplit value, fromRight bool) value {
	if !given(separator) {
		if r.spend(r.limit(len(s)/2, maxSplit), valueCost); fromRight && given(maxSplit) {
			return r.fail("rsplit with maxsplit needs a separator")
		}
		return r.library("a.split(none, b)", jinja.NewString(s), jinja.FromGoValue(r.limit(len(s), maxSplit)))
	}
	text := r.marker.Within(s, r.text(separator))
	count := strings.Count(s, text)
	cuts, kept := r.limit(count, maxSplit), 0
	for range count - cuts {
		if fromRight { // The first part keeps the separators that are not cut.
			kept += strings.Index(s[kept:], text) + len(text)
		}
	}
	r.spend(cuts, valueCost)
	parts := r.library("a.split(b, c)", jinja.NewString(s[kept:]), jinja.NewString(text), jinja.FromGoValue(cuts))
	if r.err == nil {
		first := &parts.AsList().Items[0]
		*first = jinja.NewString(s[:kept+len(first.AsString())])
	}
	return parts
}

func (r *renderer) join(items value, separator string) value {
	var parts []string
	for _, item := range r.elements(items) {
		part := r.marker.Splice(r.str(item))
		if parts = append(parts, part); !r.spend(len(part)+len(separator)+valueCost, 1) {
			return jinja.Undefined()
		}
	}
	return jinja.NewString(strings.Join(parts, separator))
}
