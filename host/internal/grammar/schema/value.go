package schema

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/big"
	"net/url"
	"strconv"
	"strings"
)

// maxDigits bounds the length and the exponent of a number in a schema. It covers float64.
const maxDigits = 400

// value is a JSON value that keeps the order of its members and knows where it is.
type value struct {
	// token is nil, a bool, a json.Number, a string, or the opening json.Delim.
	token   json.Token
	members []*value
	byName  map[string]*value
	parent  *value
	name    string // or index, in the parent
}

func decode(data []byte) (*value, error) {
	if len(data) > maxBytes {
		return nil, fmt.Errorf("%d bytes pass the limit of %d", len(data), maxBytes)
	}
	if err := json.Unmarshal(data, new(json.RawMessage)); err != nil {
		return nil, fmt.Errorf("not valid JSON: %w", err)
	}
	d := json.NewDecoder(bytes.NewReader(data))
	d.UseNumber()
	root := &value{}
	return root, root.read(d, 0)
}

func (v *value) read(d *json.Decoder, depth int) (err error) {
	if depth > maxDepth {
		return fmt.Errorf("nesting passes the limit of %d levels", maxDepth)
	}
	if v.token, err = d.Token(); err != nil || !v.isArray() && !v.isObject() {
		return err
	}
	v.byName = map[string]*value{}
	for d.More() {
		member := &value{parent: v, name: strconv.Itoa(len(v.members))}
		if v.isObject() {
			name, err := d.Token()
			if err != nil {
				return err
			}
			if member.name, _ = name.(string); v.byName[member.name] != nil {
				return member.errorf("appears twice")
			}
		}
		v.members, v.byName[member.name] = append(v.members, member), member
		if err := member.read(d, depth+1); err != nil {
			return err
		}
	}
	_, err = d.Token()
	return err
}

func (v *value) isArray() bool  { return v.token == json.Delim('[') }
func (v *value) isObject() bool { return v.token == json.Delim('{') }

// pointer returns the place of v as a URI fragment, which holds no line break.
func (v *value) pointer() string {
	if v.parent == nil {
		return "#"
	}
	name := strings.NewReplacer("~", "~0", "/", "~1").Replace(v.name)
	return v.parent.pointer() + "/" + url.PathEscape(name)
}

// errorf returns an error about the keyword whose value is v.
func (v *value) errorf(format string, args ...any) error {
	if v.parent == nil {
		return fmt.Errorf("the root "+format, args...)
	}
	return fmt.Errorf("%q at %s %w", v.name, v.parent.pointer(), fmt.Errorf(format, args...))
}

func (v *value) text() (string, error) {
	s, ok := v.token.(string)
	if !ok {
		return "", v.errorf("must be a string")
	}
	return s, nil
}

func (v *value) names() ([]string, error) {
	if !v.isArray() {
		return nil, v.errorf("must be an array of names")
	}
	names := make([]string, len(v.members))
	for i, member := range v.members {
		var err error
		if names[i], err = member.text(); err != nil {
			return nil, err
		}
	}
	return names, nil
}

func (v *value) number() (*big.Rat, error) {
	n, ok := v.token.(json.Number)
	if !ok {
		return nil, v.errorf("must be a number")
	}
	_, exponent, _ := strings.Cut(strings.ToLower(n.String()), "e")
	// Atoi gives 0 for no exponent, and saturates on a huge one.
	if e, _ := strconv.Atoi(exponent); len(n) > maxDigits || e > maxDigits || e < -maxDigits {
		return nil, v.errorf("passes the limit of %d digits", maxDigits)
	}
	r, _ := new(big.Rat).SetString(n.String())
	return r, nil
}

// count returns a bound on a length. No output is as long as Unbounded.
func (v *value) count() (int32, error) {
	r, err := v.number()
	switch {
	case err != nil:
		return 0, err
	case !r.IsInt() || r.Sign() < 0:
		return 0, v.errorf("must be a whole number, at least 0")
	case r.Cmp(big.NewRat(Unbounded, 1)) >= 0:
		return Unbounded, nil
	}
	return int32(r.Num().Int64()), nil
}

// resolve returns the target of the $ref whose value is v.
func (v *value) resolve() (*value, error) {
	ref, err := v.text()
	if err != nil {
		return nil, err
	}
	pointer, err := url.PathUnescape(ref)
	if err != nil || pointer != "#" && !strings.HasPrefix(pointer, "#/") {
		return nil, v.errorf("is %.80q, but only a JSON pointer into this schema (#/...) is supported", ref)
	}
	target := v.parent
	for target.parent != nil && !target.isResource() {
		target = target.parent
	}
	unescape := strings.NewReplacer("~1", "/", "~0", "~")
	for _, name := range strings.Split(pointer, "/")[1:] {
		if target = target.byName[unescape.Replace(name)]; target == nil {
			return nil, v.errorf("is %.80q, which does not exist", ref)
		}
	}
	return target, nil
}

// isResource reports whether the pointers inside v start from it.
func (v *value) isResource() bool {
	id := v.byName["$id"]
	if id == nil {
		return false
	}
	uri, _ := id.token.(string)
	return uri != "" && uri[0] != '#'
}
