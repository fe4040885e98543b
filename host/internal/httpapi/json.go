package httpapi

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/http"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"
	"github.com/tidwall/pretty"
)

// Value is a part of a request's JSON. Its readers give a zero result if it is
// absent, null or wrong, and keep the request's first fault for [Object.Err].
//
// Decoding into structs would match keys in any case, read null in a list as
// zero, and allocate a list before its length could be refused.
type Value struct {
	gjson.Result
	// Path names the value in errors, as in "messages[0].role".
	Path string
	*document
}

// document is what the values of one request share.
type document struct {
	fault error
	// maxValues bounds values, which counts those of the body and of the JSON in its strings.
	values, maxValues int
}

// Object is a value whose members can be looked up.
type Object struct {
	Value
	Members map[string]gjson.Result
}

// ParseBody returns the JSON object in text, which may have at most maxValues values.
func ParseBody(text string, maxValues int) (Object, error) {
	text = strings.TrimPrefix(text, "\ufeff")
	d := &document{maxValues: maxValues}
	if err := d.check(text); err != nil {
		return Object{}, Errorf(http.StatusBadRequest, "", "the request's body %v", err)
	}
	root := Value{Result: gjson.Parse(text), document: d}
	if !root.IsObject() {
		return Object{}, Errorf(http.StatusBadRequest, "", "the request's body must be a JSON object")
	}
	return root.Object(), nil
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

// Get returns a member, which may be absent.
func (o Object) Get(key string) Value {
	return o.part(o.Members[key], strings.TrimPrefix(o.Path+"."+key, "."))
}

func (v Value) part(r gjson.Result, path string) Value {
	// After half of a surrogate pair, gjson drops the next escaped character.
	if strings.ContainsRune(r.Str, utf8.RuneError) {
		_ = json.Unmarshal([]byte(r.Raw), &r.Str) // The body is valid JSON.
	}
	return Value{r, path, v.document}
}

// Err returns the first fault found anywhere in the request.
func (o Object) Err() error { return o.fault }

// Present reports whether v is neither absent nor null.
func (v Value) Present() bool { return v.Type != gjson.Null }

// Fail records a fault, in words that follow the value's name.
func (v Value) Fail(format string, args ...any) {
	if v.fault == nil {
		name := v.Path
		if name == "" {
			name = "the request's body"
		}
		v.fault = Errorf(http.StatusBadRequest, v.Path, "%s %s", name, fmt.Sprintf(format, args...))
	}
}

// MustBe records that v is not what is wanted, such as "a string".
func (v Value) MustBe(want string) {
	if v.Present() {
		v.Fail("is %s, but must be %s", Excerpt(v.Raw), want)
	} else {
		v.Fail("is missing: it must be %s", want)
	}
}

// Is reports whether v is present and ok. One that is present must be ok.
func (v Value) Is(ok bool, want string) bool {
	if v.Present() && !ok {
		v.MustBe(want)
	}
	return v.Present() && ok
}

// Text reads a string, which is a part of the body's memory.
func (v Value) Text() string {
	v.Is(v.Type == gjson.String, "a string")
	return v.Str
}

// Name reads a short string, into memory that does not keep the body alive.
func (v Value) Name(limit int) string {
	if !v.Is(len(v.Text()) <= limit, fmt.Sprintf("at most %d bytes long", limit)) {
		return ""
	}
	return strings.Clone(v.Str)
}

// Boolean reads true or false, or 1 or 0.
func (v Value) Boolean(absent bool) bool {
	r := unquoted(v.Result)
	if !v.Is(r.IsBool() || r.Type == gjson.Number && (r.Num == 0 || r.Num == 1), "true or false") {
		return absent
	}
	return r.Bool()
}

// Number reads a number.
func (v Value) Number() *float64 {
	r := unquoted(v.Result)
	if !v.Is(r.Type == gjson.Number, "a number") {
		return nil
	}
	return new(r.Num)
}

// unquoted returns the number or boolean that a string spells, and any other value
// as it is. vLLM takes such strings, and clients that read their settings from the
// environment send them.
func unquoted(r gjson.Result) gjson.Result {
	const longest = 64
	if r.Type != gjson.String || len(r.Str) > longest {
		return r
	}
	text := strings.ToLower(strings.TrimSpace(r.Str))
	if inner := gjson.Parse(text); gjson.Valid(text) && (inner.Type == gjson.Number || inner.IsBool()) {
		return inner
	}
	return r
}

// Int64 reads a whole number.
func (v Value) Int64() *int64 {
	n, ok := wholeNumber(v.Result)
	if !v.Is(ok, "a whole number within 64 bits") {
		return nil
	}
	return &n
}

// Integer reads a whole number. It saturates at 32 bits, which is beyond every count that a model can meet.
func (v Value) Integer() *int {
	n := v.Int64()
	if n == nil {
		return nil
	}
	return new(int(min(max(*n, math.MinInt32), math.MaxInt32)))
}

// wholeNumber also takes 100.0 and 1e2, which Python clients send.
func wholeNumber(r gjson.Result) (int64, bool) {
	r = unquoted(r)
	if n, err := strconv.ParseInt(r.Raw, 10, 64); err == nil {
		return n, true
	}
	return int64(r.Num), r.Type == gjson.Number && r.Num == math.Trunc(r.Num) && math.Abs(r.Num) <= 1<<53
}

// Each visits the entries of an array or object, unless they are too many.
func (v Value) Each(limit int, visit func(key, entry gjson.Result)) {
	count := 0
	v.ForEach(func(key, entry gjson.Result) bool {
		if count++; count > limit {
			v.Fail("has more than %d entries, which is the limit", limit)
		} else {
			visit(key, entry)
		}
		return v.fault == nil
	})
}

// List reads an array of at most limit items.
func (v Value) List(limit int) (items []Value) {
	if v.Is(v.IsArray(), "an array") {
		v.Each(limit, func(_, item gjson.Result) {
			items = append(items, v.part(item, v.Path+"["+strconv.Itoa(len(items))+"]"))
		})
	}
	return items
}

// Object reads an object of at most [MaxItems] members.
func (v Value) Object() Object {
	o := Object{Value: v}
	if v.Is(v.IsObject(), "an object") {
		o.Members = map[string]gjson.Result{}
		v.Each(MaxItems, func(key, member gjson.Result) { o.Members[key.Str] = member })
	}
	return o
}

// Tokens reads an array of at most limit token ids.
func (v Value) Tokens(limit int) (ids []int32) {
	if v.Is(v.IsArray(), "an array of token ids") {
		v.Each(limit, func(_, item gjson.Result) { ids = append(ids, v.token(item)) })
	}
	return ids
}

// token reads a token id within v. The engine checks it against the vocabulary.
func (v Value) token(r gjson.Result) int32 {
	n, ok := wholeNumber(r)
	if !ok || n != int64(int32(n)) {
		v.Fail("has %s, which is not a token id", Excerpt(r.Raw))
	}
	return int32(n)
}

// Stops reads a stop string or an array of them, into memory that does not keep the body alive.
func (v Value) Stops() []string {
	if v.Type == gjson.String {
		return phrases([]Value{v})
	}
	v.Is(v.IsArray(), "a string or an array of strings")
	return v.Phrases(maxStops)
}

// Phrases reads an array of at most limit short strings, into memory that does not keep the body alive.
func (v Value) Phrases(limit int) []string { return phrases(v.List(limit)) }

func phrases(items []Value) (texts []string) {
	for _, item := range items {
		if item.Str == "" || len(item.Str) > maxPhraseBytes {
			item.MustBe(fmt.Sprintf("a string of 1 to %d bytes", maxPhraseBytes))
		}
		texts = append(texts, strings.Clone(item.Str))
	}
	return texts
}

// Biases reads an object of at most limit token ids, each with a number.
func (v Value) Biases(limit int) map[int32]float64 {
	if !v.Is(v.IsObject(), "an object of token ids and biases") {
		return nil
	}
	biases := map[int32]float64{}
	v.Each(limit, func(key, bias gjson.Result) {
		if bias = unquoted(bias); bias.Type != gjson.Number {
			v.Fail("has the bias %s, which is not a number", Excerpt(bias.Raw))
		}
		biases[v.token(key)] = bias.Num
	})
	return biases
}

// Or returns *p, or absent if p is nil.
func Or[T any](p *T, absent T) T {
	if p == nil {
		return absent
	}
	return *p
}

// EmbeddedObject reads an object that may come written out in a string. An empty
// string is absent.
func (v Value) EmbeddedObject() Value {
	if v.Type == gjson.String {
		v = v.Parse(cmp.Or(strings.TrimSpace(v.Str), "null"))
	}
	if !v.Is(v.IsObject(), "a JSON object") {
		v.Result = gjson.Result{}
	}
	return v
}

// Parse reads a JSON text that v stands for. It has v's path, and its values count as the request's.
func (v Value) Parse(text string) Value {
	if err := v.check(text); err != nil {
		v.Fail("%v", err)
		text = "null"
	}
	v.Result = gjson.Parse(text)
	return v
}

// CallArguments reads the arguments of a past call. They are what a model wrote, so a
// string need not hold JSON.
func (v Value) CallArguments() string {
	if text := strings.TrimSpace(v.Str); v.Type == gjson.String && text != "null" && (!strings.HasPrefix(text, "{") || !json.Valid([]byte(text))) {
		return text
	}
	return v.EmbeddedObject().Raw
}

// Equals reports whether v is the value that a compact JSON text spells.
func (v Value) Equals(text string) bool {
	r := unquoted(v.Result)
	if other := gjson.Parse(text); r.Type == gjson.Number {
		return other.Type == gjson.Number && r.Num == other.Num
	}
	return string(pretty.Ugly([]byte(r.Raw))) == text
}
