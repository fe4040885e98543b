package chat

import (
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/ardanlabs/jinja"
	"golang.org/x/text/cases"
	"golang.org/x/text/language"
)

// method returns one of Python's methods bound to object, or nil.
func (r *renderer) method(object value, name string) func(arguments) value {
	switch {
	case object.IsString():
		return r.stringMethod(object, name)
	case object.IsDict() && !r.namespaces[object.AsDict()]:
		return r.dictMethod(object, name)
	}
	return nil
}

func (r *renderer) dictMethod(dict value, name string) func(arguments) value {
	switch name {
	case "items":
		return func(arguments) value { return r.pairs(dict) }
	case "keys":
		return func(arguments) value { return jinja.NewList(r.elements(dict)) }
	case "values":
		return func(arguments) value {
			return r.mapElements(dict, func(key value) value { return r.item(dict, key) })
		}
	case "get":
		return func(a arguments) value {
			if v, ok := dict.AsDict().Get(r.str(a.at(0))); ok {
				return v
			}
			if len(a.positional) > 1 {
				return a.at(1)
			}
			return jinja.None()
		}
	}
	return nil
}

func (r *renderer) stringMethod(s value, name string) func(arguments) value {
	switch name {
	case "strip", "lstrip", "rstrip":
		return func(a arguments) value { return r.strip(r.text(s), a.at(0), name != "rstrip", name != "lstrip") }
	case "split", "rsplit":
		return func(a arguments) value {
			return r.split(r.text(s), a.get(0, "sep"), r.integer(a.get(1, "maxsplit"), -1), name == "rsplit")
		}
	case "splitlines":
		return func(arguments) value { return jinja.NewList(r.newStrings(r.splitLines(r.text(s)))) }
	case "startswith":
		return func(a arguments) value { return r.hasAffix(s, a, strings.HasPrefix) }
	case "endswith":
		return func(a arguments) value { return r.hasAffix(s, a, strings.HasSuffix) }
	case "removeprefix":
		return func(a arguments) value { return jinja.NewString(strings.TrimPrefix(r.text(s), r.text(a.at(0)))) }
	case "removesuffix":
		return func(a arguments) value { return jinja.NewString(strings.TrimSuffix(r.text(s), r.text(a.at(0)))) }
	case "find":
		return func(a arguments) value { return r.find(s, a, strings.Index) }
	case "rfind":
		return func(a arguments) value { return r.find(s, a, strings.LastIndex) }
	case "count":
		return func(a arguments) value {
			return jinja.NewInt(int64(strings.Count(r.window(s, a), r.text(a.at(0)))))
		}
	case "replace":
		return func(a arguments) value {
			return r.replace(r.text(s), r.text(a.at(0)), r.text(a.at(1)), r.integer(a.at(2), -1))
		}
	case "upper", "lower", "capitalize", "title":
		return func(arguments) value { return changeCase(name, r.text(s), isUncased) }
	case "isdigit":
		return func(arguments) value {
			return jinja.NewBool(s.IsTruthy() && strings.TrimFunc(r.text(s), unicode.IsDigit) == "")
		}
	case "join":
		return func(a arguments) value { return r.join(r.walk(a.at(0)), r.text(s), r.text) }
	case "format":
		return func(a arguments) value { return r.braceFormat(r.text(s), a) }
	}
	return nil
}

func (r *renderer) strip(s string, chars value, left, right bool) value {
	drop := isSpace
	if given(chars) {
		set := map[rune]bool{}
		for _, char := range r.text(chars) {
			set[char] = true
		}
		drop = func(char rune) bool { return set[char] }
	}
	if left {
		s = strings.TrimLeftFunc(s, drop)
	}
	if right {
		s = strings.TrimRightFunc(s, drop)
	}
	return jinja.NewString(s)
}

// split cuts s at most limit times, or everywhere if limit is negative.
func (r *renderer) split(s string, separator value, limit int, fromRight bool) value {
	if fromRight {
		if given(separator) {
			separator = jinja.NewString(reverse(r.text(separator)))
		}
		parts := r.elements(r.split(reverse(s), separator, limit, false))
		for i, part := range parts {
			parts[i] = jinja.NewString(reverse(part.AsString()))
		}
		slices.Reverse(parts)
		return jinja.NewList(parts)
	}
	if given(separator) && r.text(separator) == "" {
		return r.fail("cannot split at an empty separator")
	}
	var parts []value
	for r.spend(1, valueCost) {
		var at, width int
		if given(separator) {
			at, width = strings.Index(s, separator.AsString()), len(separator.AsString())
		} else if s = strings.TrimLeftFunc(s, isSpace); s == "" {
			break
		} else {
			at = strings.IndexFunc(s, isSpace)
		}
		if at < 0 || len(parts) == limit {
			parts = append(parts, jinja.NewString(s))
			break
		}
		parts, s = append(parts, jinja.NewString(s[:at])), s[at+width:]
	}
	return jinja.NewList(parts)
}

func reverse(s string) string {
	runes := []rune(s)
	slices.Reverse(runes)
	return string(runes)
}

func (r *renderer) splitLines(s string) []string {
	var lines []string
	for s != "" && r.spend(1, valueCost) {
		at := strings.IndexAny(s, "\n\r\v\f\x1c\x1d\x1e\u0085\u2028\u2029")
		if at < 0 {
			return append(lines, s)
		}
		_, width := utf8.DecodeRuneInString(s[at:])
		if strings.HasPrefix(s[at:], "\r\n") {
			width = 2
		}
		lines, s = append(lines, s[:at]), s[at+width:]
	}
	return lines
}

// window applies the optional start and end that follow a search's first argument.
func (r *renderer) window(s value, a arguments) string {
	if len(a.positional) > 1 {
		s = r.slice(s, a.at(1), a.at(2), jinja.None())
	}
	return r.text(s)
}

func (r *renderer) hasAffix(s value, a arguments, has func(s, affix string) bool) value {
	affixes := []value{a.at(0)}
	if a.at(0).IsList() {
		affixes = r.walk(a.at(0))
	}
	text := r.window(s, a)
	return jinja.NewBool(slices.ContainsFunc(affixes, func(affix value) bool { return has(text, r.text(affix)) }))
}

func (r *renderer) find(s value, a arguments, index func(s, part string) int) value {
	text := r.window(s, a)
	at := index(text, r.text(a.at(0)))
	if at < 0 {
		return jinja.NewInt(-1)
	}
	if given(a.at(1)) {
		skipped := r.text(r.slice(s, jinja.None(), a.at(1), jinja.None()))
		text, at = skipped+text, len(skipped)+at
	}
	return jinja.NewInt(int64(utf8.RuneCountInString(text[:at])))
}

func (r *renderer) replace(s, old, replacement string, limit int) value {
	count := strings.Count(s, old)
	if limit >= 0 {
		count = min(count, limit)
	}
	if !r.spend(count, len(replacement)) {
		return jinja.Undefined()
	}
	return jinja.NewString(strings.Replace(s, old, replacement, count))
}

func (r *renderer) join(items []value, separator string, text func(value) string) value {
	parts := make([]string, len(items))
	for i, item := range items {
		parts[i] = text(item)
	}
	if !r.spend(len(items), len(separator)) {
		return jinja.Undefined()
	}
	return jinja.NewString(strings.Join(parts, separator))
}

func isUncased(char rune) bool { return !unicode.IsUpper(char) && !unicode.IsLower(char) }

// changeCase applies upper, lower, capitalize or title, for which a word starts
// after a character that satisfies endsWord.
func changeCase(how, s string, endsWord func(rune) bool) value {
	switch how {
	case "upper":
		return jinja.NewString(cases.Upper(language.Und).String(s))
	case "lower":
		return jinja.NewString(cases.Lower(language.Und).String(s))
	}
	atStart := true
	return jinja.NewString(strings.Map(func(char rune) rune {
		convert := unicode.ToLower
		if atStart {
			convert = unicode.ToTitle
		}
		atStart = how == "title" && endsWord(char)
		return convert(char)
	}, s))
}
