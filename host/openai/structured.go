package openai

import (
	"encoding/json"

	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/httpapi"
)

const anyObject = `{"type":"object"}`

// decodeConstraint reads the fields that constrain the output, of which a
// request may have one.
func (o *options) decodeConstraint(body httpapi.Object) {
	format := body.Get("response_format").Object()
	switch kind := format.Get("type"); {
	case !format.Present():
	case kind.Str == "text":
		format.Get("schema").Is(false, `absent, or the type must be "json_schema"`)
	case (kind.Str == "json_object" || kind.Str == "json_schema") && !format.Get("json_schema").Present() && format.Get("schema").Present():
		// llama.cpp's clients put the schema beside the type.
		o.constrain(format.Value, schemaConstraint(format.Get("schema")))
	case kind.Str == "json_object" && !format.Get("json_schema").Present():
		o.constrain(format.Value, host.Constraint{JSONSchema: json.RawMessage(anyObject)})
	case kind.Str == "json_object", kind.Str == "json_schema":
		o.constrain(format.Value, schemaConstraint(format.Get("json_schema").Object().Get("schema")))
	default:
		kind.MustBe(`"text", "json_object" or "json_schema"`)
	}

	if field := body.Get("json_schema"); field.Present() { // This is llama.cpp's too.
		o.constrain(field, schemaConstraint(field))
	}

	structured := body.Get("structured_outputs").Object()
	for _, kind := range []struct {
		key    string
		decode func(httpapi.Value) host.Constraint
	}{{"json", schemaConstraint}, {"regex", regexConstraint}, {"choice", choiceConstraint}} {
		for _, field := range []httpapi.Value{structured.Get(kind.key), body.Get("guided_" + kind.key)} {
			if field.Present() {
				o.constrain(field, kind.decode(field))
			}
		}
	}
	if field := structured.Get("json_object"); field.Boolean(false) {
		o.constrain(field, host.Constraint{JSONSchema: json.RawMessage(anyObject)})
	}
	for _, key := range []string{"grammar", "structural_tag", "whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"} {
		if field := structured.Get(key); field.Present() && field.Type != gjson.False {
			field.Fail("is not supported: Belay takes json, json_object, regex or choice")
		}
	}
	if len(structured.Members) > 0 && o.params.Constraint == nil {
		structured.MustBe("an object with one of json, json_object, regex and choice")
	}
}

func (o *options) constrain(field httpapi.Value, c host.Constraint) {
	if o.params.Constraint != nil {
		field.Fail("cannot be used with %s: a request may have one constraint", o.spellings[httpapi.ConstraintField])
	}
	o.checkConstrainable(field)
	o.params.Constraint, o.spellings[httpapi.ConstraintField] = &c, field.Path
}

// checkConstrainable fails a field that constrains the output, if the other options forbid that.
func (o *options) checkConstrainable(field httpapi.Value) {
	if o.params.MinTokens > 0 && len(o.params.StopTokens) > 0 {
		field.Fail("cannot be used with both min_tokens and stop_token_ids, which could bar every token that it allows")
	}
}

func schemaConstraint(v httpapi.Value) host.Constraint {
	schema := v.EmbeddedObject()
	if !schema.Present() {
		schema.MustBe("a JSON schema")
	}
	return host.Constraint{JSONSchema: json.RawMessage(schema.Raw)}
}

func regexConstraint(v httpapi.Value) host.Constraint {
	v.Is(v.Str != "", "a regular expression")
	return host.Constraint{Regex: v.Str}
}

func choiceConstraint(v httpapi.Value) (c host.Constraint) {
	for _, item := range v.List(httpapi.MaxItems) {
		if item.Type != gjson.String {
			item.MustBe("a string")
		}
		c.Choices = append(c.Choices, item.Str)
	}
	v.Is(len(c.Choices) > 0, "an array of at least one string")
	return c
}
