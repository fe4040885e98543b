package chat

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"

	"github.com/ardanlabs/jinja"
)

// bigIntPrefix, a Unicode noncharacter, starts a string that stands for an integer
// beyond int64, such as a tool schema's maximum of 2^64-1. It can only be printed.
const bigIntPrefix = "\U0005FFFF"

var (
	bigIntPattern  = regexp.MustCompile(`["']` + bigIntPrefix + `(-?\d+)["']`)
	percentPattern = regexp.MustCompile(`(?s)%-?.?`)
	wordPattern    = regexp.MustCompile(`[^-\s({\[<]+`) // for the title filter
	bracePattern   = regexp.MustCompile(`\{\{|\}\}|\{[^{}]*\}`)
)

func isBigInt(v value) bool { return v.IsString() && strings.HasPrefix(v.AsString(), bigIntPrefix) }

// isSpace is Python's str.isspace.
func isSpace(r rune) bool { return unicode.IsSpace(r) || r >= 0x1c && r <= 0x1f }

func (r *renderer) newString(s string) value {
	r.spend(len(s), 1)
	return jinja.NewString(s)
}

// read pays for a pass over s, and returns it, or "" after a failure.
func (r *renderer) read(s string) string {
	if !r.spend(len(s)/readDiscount+1, 1) {
		return ""
	}
	return s
}

// text reads a value that must be a string.
func (r *renderer) text(v value) string {
	if !v.IsString() {
		r.fail("expected a string, got %s", typeName(v))
		return ""
	}
	return r.read(v.AsString())
}

// plain reads a string without its marks, to compare it.
func (r *renderer) plain(v value) string { return r.marker.Plain(r.text(v)) }

// str is Python's str, with Undefined as nothing.
func (r *renderer) str(v value) string {
	if v.IsString() {
		return strings.TrimPrefix(r.text(v), bigIntPrefix)
	} else if r.weigh(v, 0); v.IsUndefined() || r.err != nil {
		return ""
	}
	return r.escape(v.String(), false, func(char rune) bool { return !unicode.IsPrint(char) })
}

func (r *renderer) strOr(v value, fallback string) string {
	if !given(v) {
		return fallback
	}
	return r.str(v)
}

// toJSON is transformers' tojson.
func (r *renderer) toJSON(v value, a arguments) value {
	if v.IsUndefined() || v.IsCallable() || v.IsList() && v.AsList() == r.generator {
		return r.fail("cannot write an undefined value, a function or the result of map as JSON")
	}
	indent, separators := a.get(1, "indent"), a.get(2, "separators")
	levels := r.weigh(v, 0)
	if width := r.width(indent); r.spend(levels, width) {
		if r.indentation += levels * width; r.indentation > maxIndentation {
			return r.fail("its JSON's indentation passes the limit of %d MiB: the tools or arguments nest too deeply", maxIndentation>>20)
		}
	}
	r.spend(levels, len(r.strOr(separators, "")))
	text := r.library("a|tojson(false, b, c or none, d)", v, indent, separators, a.get(3, "sort_keys"))
	ascii := a.get(0, "ensure_ascii").IsTruthy()
	return jinja.NewString(r.escape(r.str(text), true, func(rune) bool { return ascii }))
}

// escape finishes the library's JSON or repr. It unquotes big integers, and
// escapes the characters past ASCII that need it, seeing through their marks.
func (r *renderer) escape(s string, json bool, needed func(rune) bool) string {
	if strings.Contains(s, bigIntPrefix) {
		s = bigIntPattern.ReplaceAllString(s, "$1")
	}
	var out strings.Builder
	for char, spelling := range r.marker.Characters(s) {
		switch high, low := utf16.EncodeRune(char); {
		case char < unicode.MaxASCII || !needed(char):
			out.WriteString(spelling)
		case char > 0xffff && json:
			fmt.Fprintf(&out, `\u%04x\u%04x`, high, low)
		case char > 0xffff:
			fmt.Fprintf(&out, `\U%08x`, char)
		case char > 0xff || json:
			fmt.Fprintf(&out, `\u%04x`, char)
		default:
			fmt.Fprintf(&out, `\x%02x`, char)
		}
	}
	return r.newString(out.String()).AsString()
}

// expand replaces each match of pattern in format with what field returns for it.
func (r *renderer) expand(format string, pattern *regexp.Regexp, field func(match string) (value, bool)) value {
	r.spend(len(format), tokenCost)
	return jinja.NewString(pattern.ReplaceAllStringFunc(r.read(format), func(match string) string {
		if match == "%%" || match == "{{" || match == "}}" {
			return match[:1]
		}
		v, ok := field(match)
		if !ok {
			r.fail("the format %.40q has no argument or is not supported", match)
		}
		return r.newString(r.marker.Splice(r.str(v))).AsString()
	}))
}

// percentFormat is Python's format % operand, for %s, %r, %d and %c.
func (r *renderer) percentFormat(format string, operand value) value {
	a, next := arguments{positional: []value{operand}}, -1
	if operand.IsList() {
		a.positional = operand.AsList().Items
	}
	return r.expand(format, percentPattern, func(match string) (value, bool) {
		next++
		switch v := a.at(next); {
		case next >= len(a.positional):
		case match == "%s", match == "%d" && v.IsInt():
			return v, true
		case match == "%r":
			return r.library("a[1:-1]", jinja.NewString(r.str(jinja.NewList([]value{v})))), true
		case match == "%c": // Templates use it to decode the request's JSON escapes.
			return jinja.NewString(r.marker.Marked(string(rune(r.integer(v))))), true
		}
		return jinja.Undefined(), false
	})
}

// braceFormat is Python's str.format, for {}, {0} and {name}.
func (r *renderer) braceFormat(format string, a arguments) value {
	next := -1
	return r.expand(format, bracePattern, func(match string) (value, bool) {
		name := match[1 : len(match)-1]
		if name == "" {
			next++
			name = strconv.Itoa(next)
		}
		if i, err := strconv.Atoi(name); err == nil && i >= 0 {
			return a.at(i), i < len(a.positional)
		}
		v, ok := a.keyword[name]
		return v, ok
	})
}

// strftime formats the local time in the C locale.
func (r *renderer) strftime(format string) value {
	now, layouts := r.now(), map[string]string{
		"%Y": "2006", "%y": "06", "%m": "01", "%-m": "1", "%B": "January", "%b": "Jan", "%d": "02", "%-d": "2", "%e": "_2",
		"%j": "002", "%A": "Monday", "%a": "Mon", "%H": "15", "%I": "03", "%-I": "3", "%M": "04", "%S": "05", "%p": "PM",
		"%F": "2006-01-02", "%T": "15:04:05", "%X": "15:04:05", "%R": "15:04", "%D": "01/02/06", "%x": "01/02/06",
		"%c": "Mon Jan _2 15:04:05 2006", "%Z": "", "%z": "", // Transformers' time has no zone.
	}
	return r.expand(format, percentPattern, func(match string) (value, bool) {
		layout, ok := layouts[match]
		return jinja.NewString(now.Format(layout)), ok
	})
}
