package turn

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// noParameters is the schema of a function that declares none.
const noParameters = `{"type":"object","properties":{},"additionalProperties":false}`

// relocate returns a tool's parameters as the schema of an object that stands at
// location within another schema, so that its references still reach its own parts.
func relocate(parameters gjson.Result, location string) json.RawMessage {
	if !parameters.IsObject() {
		return json.RawMessage(noParameters)
	}
	r := relocator{location: location, out: []byte("{")}
	if !parameters.Get("type").Exists() && !parameters.Get(gjson.Escape("$ref")).Exists() {
		r.out = append(r.out, `"type":"object"`...)
	}
	parameters.ForEach(func(key, member gjson.Result) bool {
		// These two would make the schema a document of its own.
		if key.Str != "$id" && key.Str != "$schema" {
			r.key(key)
			r.keyword(key.Str, member)
		}
		return true
	})
	return append(r.out, '}')
}

// relocateWithin returns a part of a tool's parameters as a schema of its own. root is
// the whole of them, relocated to #/$defs/tool.
func relocateWithin(part gjson.Result, root json.RawMessage) json.RawMessage {
	if !strings.Contains(part.Raw, `"$ref"`) {
		return json.RawMessage(part.Raw)
	}
	r := relocator{location: "#/$defs/tool", out: slices.Concat([]byte(`{"$ref":"#/$defs/part","$defs":{"tool":`), root, []byte(`,"part":`))}
	r.schema(part)
	return append(r.out, "}}"...)
}

// relocator copies a schema in order, and moves its local references.
type relocator struct {
	location string
	out      []byte
}

func (r *relocator) schema(s gjson.Result) { r.entries(s, r.keyword) }

func (r *relocator) keyword(name string, v gjson.Result) {
	subschema := func(_ string, s gjson.Result) { r.schema(s) }
	switch name {
	case "const", "enum", "default", "examples":
		r.out = append(r.out, v.Raw...) // data, whatever it looks like
	case "properties", "patternProperties", "dependencies", "dependentSchemas", "$defs", "definitions":
		r.entries(v, subschema)
	case "$ref":
		if v.Str == "#" || strings.HasPrefix(v.Str, "#/") {
			r.out = gjson.AppendJSONString(r.out, r.location+v.Str[1:])
		} else {
			r.out = append(r.out, v.Raw...)
		}
	default:
		if v.IsArray() {
			r.entries(v, subschema)
		} else {
			r.schema(v)
		}
	}
}

// entries copies v, and leaves the values in an array or object to copyValue.
func (r *relocator) entries(v gjson.Result, copyValue func(key string, entry gjson.Result)) {
	if v.Type != gjson.JSON {
		r.out = append(r.out, v.Raw...)
		return
	}
	r.out = append(r.out, v.Raw[0])
	v.ForEach(func(key, entry gjson.Result) bool {
		r.key(key)
		copyValue(key.Str, entry)
		return true
	})
	r.out = append(r.out, v.Raw[len(v.Raw)-1])
}

// key begins an entry. The keys of an array are numbers, and are not written.
func (r *relocator) key(key gjson.Result) {
	if last := r.out[len(r.out)-1]; last != '{' && last != '[' {
		r.out = append(r.out, ',')
	}
	if key.Type == gjson.String {
		r.out = append(append(r.out, key.Raw...), ':')
	}
}
