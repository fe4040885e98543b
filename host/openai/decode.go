package openai

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/http"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

// value is a part of a request's JSON. Its readers give a zero result if it is
// absent, null or wrong, and keep the request's first fault for [object.err].
//
// Decoding into structs would match keys in any case, read null in a list as
// zero, and allocate a list before its length could be refused.
type value struct {
	gjson.Result
	path string
	*document
}

// document is what the values of one request share.
type document struct {
	fault error
	// maxValues bounds values, which counts those of the body and of the JSON in its strings.
	values, maxValues int
}

// object is a value whose members can be looked up.
type object struct {
	value
	members map[string]gjson.Result
}

func parseBody(text string, maxValues int) (object, error) {
	text = strings.TrimPrefix(text, "\ufeff")
	d := &document{maxValues: maxValues}
	if err := d.check(text); err != nil {
		return object{}, newError(http.StatusBadRequest, "", "the request's body %v", err)
	}
	root := value{Result: gjson.Parse(text), document: d}
	if !root.IsObject() {
		return object{}, newError(http.StatusBadRequest, "", "the request's body must be a JSON object")
	}
	return root.object(), nil
}

// check counts a JSON text's values, and returns an error that completes a
// sentence about the text.
func (d *document) check(text string) error {
	depth, values := measure(text)
	d.values += values
	switch {
	case !utf8.ValidString(text):
		return errors.New("is not UTF-8")
	case depth > maxJSONDepth:
		return fmt.Errorf("nests more than %d levels deep", maxJSONDepth)
	case d.values > d.maxValues:
		return fmt.Errorf("passes the limit of %d JSON values in a request", d.maxValues)
	case gjson.Valid(text):
		return nil
	}
	if syntax, ok := errors.AsType[*json.SyntaxError](json.Unmarshal([]byte(text), new(struct{}))); ok {
		return fmt.Errorf("is not valid JSON: %w, at byte %d", syntax, syntax.Offset)
	}
	return errors.New("is not valid JSON")
}

// measure returns how deep a JSON text nests, and how many values it has. An
// empty array or object counts as if it held one.
func measure(text string) (deepest, values int) {
	depth, quoted := 0, false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '\\':
			i++
		case c == '"':
			quoted = !quoted
		case quoted:
		case c == ',':
			values++
		case c == '{' || c == '[':
			depth, values = depth+1, values+1
			deepest = max(deepest, depth)
		case c == '}' || c == ']':
			depth--
		}
	}
	return deepest, values + 1
}

func (o object) get(key string) value {
	return o.part(o.members[key], strings.TrimPrefix(o.path+"."+key, "."))
}

func (v value) part(r gjson.Result, path string) value {
	// After half of a surrogate pair, gjson drops the next escaped character.
	if strings.ContainsRune(r.Str, utf8.RuneError) {
		_ = json.Unmarshal([]byte(r.Raw), &r.Str) // The body is valid JSON.
	}
	return value{r, path, v.document}
}

// err returns the first fault found anywhere in the request.
func (o object) err() error { return o.fault }

func (v value) present() bool { return v.Type != gjson.Null }

// fail records a fault, in words that follow the value's name.
func (v value) fail(format string, args ...any) {
	if v.fault == nil {
		name := v.path
		if name == "" {
			name = "the request's body"
		}
		v.fault = newError(http.StatusBadRequest, v.path, "%s %s", name, fmt.Sprintf(format, args...))
	}
}

func (v value) mustBe(want string) {
	if v.present() {
		v.fail("is %s, but must be %s", excerpt(v.Raw), want)
	} else {
		v.fail("is missing: it must be %s", want)
	}
}

// is reports whether v is present and ok. One that is present must be ok.
func (v value) is(ok bool, want string) bool {
	if v.present() && !ok {
		v.mustBe(want)
	}
	return v.present() && ok
}

func (v value) text() string {
	v.is(v.Type == gjson.String, "a string")
	return v.Str
}

// name reads a short string, into memory that does not keep the body alive.
func (v value) name(limit int) string {
	if !v.is(len(v.text()) <= limit, fmt.Sprintf("at most %d bytes long", limit)) {
		return ""
	}
	return strings.Clone(v.Str)
}

func (v value) boolean(absent bool) bool {
	if !v.is(v.IsBool(), "true or false") {
		return absent
	}
	return v.Bool()
}

func (v value) number() *float64 {
	if !v.is(v.Type == gjson.Number, "a number") {
		return nil
	}
	return new(v.Num)
}

func (v value) int64() *int64 {
	n, ok := wholeNumber(v.Result)
	if !v.is(ok, "a whole number within 64 bits") {
		return nil
	}
	return &n
}

// integer saturates at 32 bits, which is beyond every count that a model can meet.
func (v value) integer() *int {
	n := v.int64()
	if n == nil {
		return nil
	}
	return new(int(min(max(*n, math.MinInt32), math.MaxInt32)))
}

// wholeNumber also takes 100.0 and 1e2, which Python clients send.
func wholeNumber(r gjson.Result) (int64, bool) {
	if n, err := strconv.ParseInt(r.Raw, 10, 64); err == nil {
		return n, true
	}
	return int64(r.Num), r.Type == gjson.Number && r.Num == math.Trunc(r.Num) && math.Abs(r.Num) <= 1<<53
}

// each visits the entries of an array or object, unless they are too many.
func (v value) each(limit int, visit func(key, entry gjson.Result)) {
	count := 0
	v.ForEach(func(key, entry gjson.Result) bool {
		if count++; count > limit {
			v.fail("has more than %d entries, which is the limit", limit)
		} else {
			visit(key, entry)
		}
		return v.fault == nil
	})
}

func (v value) list(limit int) (items []value) {
	if v.is(v.IsArray(), "an array") {
		v.each(limit, func(_, item gjson.Result) {
			items = append(items, v.part(item, v.path+"["+strconv.Itoa(len(items))+"]"))
		})
	}
	return items
}

func (v value) object() object {
	o := object{value: v}
	if v.is(v.IsObject(), "an object") {
		o.members = map[string]gjson.Result{}
		v.each(maxItems, func(key, member gjson.Result) { o.members[key.Str] = member })
	}
	return o
}

func (v value) tokens(limit int) (ids []int32) {
	if v.is(v.IsArray(), "an array of token ids") {
		v.each(limit, func(_, item gjson.Result) { ids = append(ids, v.token(item)) })
	}
	return ids
}

// token reads a token id within v. The engine checks it against the vocabulary.
func (v value) token(r gjson.Result) int32 {
	n, ok := wholeNumber(r)
	if !ok || n != int64(int32(n)) {
		v.fail("has %s, which is not a token id", excerpt(r.Raw))
	}
	return int32(n)
}

// or returns *p, or absent if p is nil.
func or[T any](p *T, absent T) T {
	if p == nil {
		return absent
	}
	return *p
}
