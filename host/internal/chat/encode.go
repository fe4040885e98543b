package chat

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"

	"github.com/ardanlabs/jinja"
)

// encoder writes a value as Python's json.dumps does, or as its repr.
type encoder struct {
	r   *renderer
	out strings.Builder

	json                        bool
	itemSeparator, keySeparator string
	indented                    bool
	margin                      string
	sortKeys, ensureASCII       bool
}

// str is Python's str, with Undefined as nothing.
func (r *renderer) str(v value) string {
	switch {
	case v.IsString():
		return r.text(v)
	case v.IsUndefined():
		return ""
	}
	return r.repr(v)
}

func (r *renderer) repr(v value) string {
	e := encoder{r: r, itemSeparator: ", ", keySeparator: ": "}
	e.encode(v, 0)
	return e.out.String()
}

// toJSON is transformers' tojson, which unlike jinja2's keeps the order of keys
// and does not escape HTML.
func (r *renderer) toJSON(v value, a arguments) value {
	e := encoder{r: r, json: true, itemSeparator: ", ", keySeparator: ": "}
	e.ensureASCII, e.sortKeys = a.get(0, "ensure_ascii").IsTruthy(), a.get(3, "sort_keys").IsTruthy()
	if indent := a.get(1, "indent"); given(indent) {
		e.indented, e.margin, e.itemSeparator = true, r.margin(indent, 0), ","
	}
	if separators := a.get(2, "separators"); given(separators) {
		if pair := r.unpack(separators, 2); r.err == nil {
			e.itemSeparator, e.keySeparator = r.text(pair.AsList().Get(0)), r.text(pair.AsList().Get(1))
		}
	}
	e.encode(v, 0)
	return jinja.NewString(e.out.String())
}

func (e *encoder) write(s string) {
	if e.r.spend(len(s), 1) {
		e.out.WriteString(s)
	}
}

func (e *encoder) either(json, python string) string {
	if e.json {
		return json
	}
	return python
}

func (e *encoder) encode(v value, depth int) {
	switch {
	case !e.r.descend(depth):
	case v.IsString():
		e.quote(v.AsString())
	case v.IsList():
		items := v.AsList().Items
		e.container("[", "]", len(items), depth, func(i int) { e.encode(items[i], depth+1) })
	case v.IsDict():
		keys := v.AsDict().Keys
		if e.sortKeys {
			keys = slices.Sorted(slices.Values(keys))
		}
		e.container("{", "}", len(keys), depth, func(i int) {
			e.quote(keys[i])
			e.write(e.keySeparator)
			e.encode(v.AsDict().Data[keys[i]], depth+1)
		})
	case v.IsNone():
		e.write(e.either("null", "None"))
	case v.IsBool():
		e.write(e.either(strconv.FormatBool(v.AsBool()), v.String()))
	case v.IsFloat():
		e.write(e.float(v.AsFloat()))
	case isBigInt(v):
		e.write(v.AsCallable().Name)
	case e.json && !v.IsInt():
		e.r.fail("cannot write %s as JSON", typeName(v))
	default:
		e.write(v.String())
	}
}

func (e *encoder) container(opener, closer string, length, depth int, element func(i int)) {
	e.write(opener)
	for i := 0; i < length && e.r.err == nil; i++ {
		if i > 0 {
			e.write(e.itemSeparator)
		}
		e.newLine(depth + 1)
		element(i)
	}
	if length > 0 {
		e.newLine(depth)
	}
	e.write(closer)
}

func (e *encoder) newLine(depth int) {
	if e.indented {
		e.write("\n")
		for range depth {
			e.write(e.margin)
		}
	}
}

func (e *encoder) float(f float64) string {
	switch size := math.Abs(f); {
	case math.IsNaN(f):
		return e.either("NaN", "nan")
	case math.IsInf(f, 1):
		return e.either("Infinity", "inf")
	case math.IsInf(f, -1):
		return e.either("-Infinity", "-inf")
	case size >= 1e16 || size < 1e-4 && size != 0:
		return strconv.FormatFloat(f, 'e', -1, 64)
	case f == math.Trunc(f):
		return strconv.FormatFloat(f, 'f', 1, 64)
	}
	return strconv.FormatFloat(f, 'f', -1, 64)
}

func (e *encoder) quote(s string) {
	if !e.r.spend(len(s), 1) {
		return
	}
	mark := '\''
	if e.json || strings.Contains(s, "'") && !strings.Contains(s, `"`) {
		mark = '"'
	}
	e.out.WriteRune(mark)
	for _, char := range s {
		if escape := e.escape(char, mark); escape == "" {
			e.out.WriteRune(char)
		} else if e.write(escape); e.r.err != nil {
			return
		}
	}
	e.out.WriteRune(mark)
}

// escape returns the spelling of char inside quotes, or "" if it is literal.
func (e *encoder) escape(char, mark rune) string {
	switch {
	case char == mark, char == '\\':
		return `\` + string(char)
	case char >= ' ' && char <= '~':
		return ""
	case char == '\n', char == '\r', char == '\t', e.json && (char == '\b' || char == '\f'):
		return strings.Trim(strconv.QuoteRune(char), "'")
	case e.json && char > '~' && !e.ensureASCII, !e.json && unicode.IsPrint(char):
		return ""
	case e.json && char > 0xffff:
		high, low := utf16.EncodeRune(char)
		return fmt.Sprintf(`\u%04x\u%04x`, high, low)
	case char > 0xffff:
		return fmt.Sprintf(`\U%08x`, char)
	case e.json || char > 0xff:
		return fmt.Sprintf(`\u%04x`, char)
	}
	return fmt.Sprintf(`\x%02x`, char)
}
