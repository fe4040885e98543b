package openai

import (
	"encoding/json"

	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
)

const (
	// constraintField is the engine's name for a constraint in its errors.
	constraintField = "structured_outputs"
	anyObject       = `{"type":"object"}`
)

// decodeConstraint reads the fields that constrain the output, of which a
// request may have one.
func (o *options) decodeConstraint(body object) {
	format := body.get("response_format").object()
	switch kind := format.get("type"); {
	case !format.present():
	case kind.Str == "text":
		format.get("schema").is(false, `absent, or the type must be "json_schema"`)
	case (kind.Str == "json_object" || kind.Str == "json_schema") && !format.get("json_schema").present() && format.get("schema").present():
		// llama.cpp's clients put the schema beside the type.
		o.constrain(format.value, schemaConstraint(format.get("schema")))
	case kind.Str == "json_object" && !format.get("json_schema").present():
		o.constrain(format.value, host.Constraint{JSONSchema: json.RawMessage(anyObject)})
	case kind.Str == "json_object", kind.Str == "json_schema":
		o.constrain(format.value, schemaConstraint(format.get("json_schema").object().get("schema")))
	default:
		kind.mustBe(`"text", "json_object" or "json_schema"`)
	}

	if field := body.get("json_schema"); field.present() { // This is llama.cpp's too.
		o.constrain(field, schemaConstraint(field))
	}

	structured := body.get("structured_outputs").object()
	for _, kind := range []struct {
		key    string
		decode func(value) host.Constraint
	}{{"json", schemaConstraint}, {"regex", regexConstraint}, {"choice", choiceConstraint}} {
		for _, field := range []value{structured.get(kind.key), body.get("guided_" + kind.key)} {
			if field.present() {
				o.constrain(field, kind.decode(field))
			}
		}
	}
	if field := structured.get("json_object"); field.boolean(false) {
		o.constrain(field, host.Constraint{JSONSchema: json.RawMessage(anyObject)})
	}
	for _, key := range []string{"grammar", "structural_tag", "whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"} {
		if field := structured.get(key); field.present() && field.Type != gjson.False {
			field.fail("is not supported: Belay takes json, json_object, regex or choice")
		}
	}
	if len(structured.members) > 0 && o.params.Constraint == nil {
		structured.mustBe("an object with one of json, json_object, regex and choice")
	}
}

func (o *options) constrain(field value, c host.Constraint) {
	if o.params.Constraint != nil {
		field.fail("cannot be used with %s: a request may have one constraint", o.spellings[constraintField])
	}
	o.setConstraint(field, c, field.path)
}

// setConstraint has the engine's errors call c by the given name.
func (o *options) setConstraint(field value, c host.Constraint, name string) {
	if o.params.MinTokens > 0 && len(o.params.StopTokens) > 0 {
		field.fail("cannot be used with both min_tokens and stop_token_ids, which could bar every token that it allows")
	}
	o.params.Constraint, o.spellings[constraintField] = &c, name
}

func schemaConstraint(v value) host.Constraint {
	schema := v.embeddedObject()
	if !schema.present() {
		schema.mustBe("a JSON schema")
	}
	return host.Constraint{JSONSchema: json.RawMessage(schema.Raw)}
}

func regexConstraint(v value) host.Constraint {
	v.is(v.Str != "", "a regular expression")
	return host.Constraint{Regex: v.Str}
}

func choiceConstraint(v value) (c host.Constraint) {
	for _, item := range v.list(maxItems) {
		if item.Type != gjson.String {
			item.mustBe("a string")
		}
		c.Choices = append(c.Choices, item.Str)
	}
	v.is(len(c.Choices) > 0, "an array of at least one string")
	return c
}
