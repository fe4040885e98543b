package turn

import (
	"encoding/json"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
)

// noParameters is the schema of a function that declares none.
const noParameters = `{"type":"object","properties":{},"additionalProperties":false}`

// callSchema returns the JSON schema of a call of one of the tools, or with many
// of a list of such calls. Each tool's parameters become an entry of $defs.
func callSchema(tools []Tool, many bool) map[string]any {
	definitions := map[string]json.RawMessage{}
	calls := make([]any, len(tools))
	for i, t := range tools {
		key := "tool" + strconv.Itoa(i)
		location := "#/$defs/" + key
		definitions[key] = relocate(gjson.Parse(t.Parameters), location)
		calls[i] = map[string]any{
			"type": "object",
			// A struct keeps the name first, where the model must write it.
			"properties": struct {
				Name      any `json:"name"`
				Arguments any `json:"arguments"`
			}{map[string]string{"const": t.Name}, map[string]string{"$ref": location}},
			"required":             []string{"name", "arguments"},
			"additionalProperties": false,
		}
	}
	schema := map[string]any{"anyOf": calls}
	if many {
		schema = map[string]any{"type": "array", "minItems": 1, "items": schema}
	}
	schema["$defs"] = definitions
	return schema
}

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
	case "properties", "patternProperties", "dependentSchemas", "$defs", "definitions":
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
