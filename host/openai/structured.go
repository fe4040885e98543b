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
	case kind.Str == "structural_tag":
		o.constrain(format.Value, tagConstraint(format.Value))
	default:
		kind.MustBe(`"text", "json_object", "json_schema" or "structural_tag"`)
	}

	structured := body.Get("structured_outputs").Object()
	for _, kind := range []struct {
		decode func(httpapi.Value) host.Constraint
		// The fields are vLLM's, its former one, and any of llama.cpp's or SGLang's.
		fields []httpapi.Value
	}{
		{schemaConstraint, []httpapi.Value{structured.Get("json"), body.Get("guided_json"), body.Get("json_schema")}},
		{regexConstraint, []httpapi.Value{structured.Get("regex"), body.Get("guided_regex"), unlessEmpty(body.Get("regex"))}},
		{choiceConstraint, []httpapi.Value{structured.Get("choice"), body.Get("guided_choice")}},
		{grammarConstraint, []httpapi.Value{structured.Get("grammar"), body.Get("guided_grammar"), unlessEmpty(body.Get("grammar")), unlessEmpty(body.Get("ebnf"))}},
		{tagConstraint, []httpapi.Value{structured.Get("structural_tag"), body.Get("structural_tag")}},
	} {
		for _, field := range kind.fields {
			if field.Present() {
				o.constrain(field, kind.decode(field))
			}
		}
	}
	if field := structured.Get("json_object"); field.Boolean(false) {
		o.constrain(field, host.Constraint{JSONSchema: json.RawMessage(anyObject)})
	}
	for _, key := range []string{"whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"} {
		if field := structured.Get(key); field.Present() && field.Type != gjson.False {
			field.Fail("is not supported: Belay has one way to write JSON")
		}
	}
	if len(structured.Members) > 0 && o.params.Constraint == nil {
		structured.MustBe("an object with one of json, json_object, regex, choice, grammar and structural_tag")
	}
}

// unlessEmpty makes an empty string absent, which other servers' clients send for no constraint.
func unlessEmpty(v httpapi.Value) httpapi.Value {
	if v.Equals(`""`) {
		v.Result = gjson.Result{}
	}
	return v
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

func grammarConstraint(v httpapi.Value) host.Constraint {
	v.Is(v.Str != "", "a grammar")
	return host.Constraint{Grammar: v.Str}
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
