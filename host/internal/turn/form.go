package turn

import (
	"encoding/json"
	"errors"
	"regexp"
	"slices"

	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
)

// errNeedsJSON is the error of a schema that a form which lists the arguments one by one cannot enforce.
var errNeedsJSON = errors.New("has a schema that the model's form of calls cannot enforce. " +
	"It must list its properties, under plain names, with no keyword such as anyOf beside them, " +
	"and all strict tools together may have about 4,000. Simplify it, or remove strict")

const (
	// maxFormBytes bounds a form that lists arguments, each of which may repeat its tool's definitions.
	maxFormBytes = 4 * maxStrictBytes
	// argumentBytes is what an argument counts beside its schema. Its parts take far more memory than a small schema.
	argumentBytes = 1 << 10
)

var (
	// tagPattern matches what may be a special token in a dialect's markup.
	tagPattern = regexp.MustCompile(`<\|\w+\|>|<｜[^｜]+｜>|｜DSML｜|\[/?[A-Z_]+\]|</?[a-z_:]+>`)
	// namePattern matches the names that every dialect can write without escapes.
	namePattern = regexp.MustCompile(`^[\pL\pN_.:/$@-]+$`)
)

// former builds the form of calls, as a part of a constraint. The arguments of a
// strict tool obey its schema, and those of another are free. It keeps the first error.
type former struct {
	tools []Tool
	// many allows more than one call.
	many  bool
	bytes int
	err   error
	// culprit names the tool that err is about.
	culprit string
}

func (f *former) fail(t Tool, err error) {
	if f.err == nil {
		f.err, f.culprit = err, t.Name
	}
}

// anyTool allows a call of any of the tools.
func (f *former) anyTool(call func(Tool) host.Part) (p host.Part) {
	for _, t := range f.tools {
		p.AnyOf = append(p.AnyOf, call(t))
	}
	return p
}

// calls allows as many calls as the request does.
func (f *former) calls(call, separator host.Part) host.Part {
	if !f.many {
		return call
	}
	return sequence(call, zeroOrMore(separator, call))
}

// name is a tool's name as bare text.
func (f *former) name(t Tool) host.Part {
	if !namePattern.MatchString(t.Name) {
		f.fail(t, errors.New("has a name that the model's form of calls cannot hold: use letters, digits, _ and -"))
	}
	return literal(t.Name)
}

// object is a tool's arguments in JSON.
func (f *former) object(t Tool) host.Part {
	if !t.Strict {
		return host.Part{JSONSchema: json.RawMessage(`{"type":"object"}`)}
	}
	return host.Part{JSONSchema: relocate(gjson.Parse(t.Parameters), "#")}
}

// named is a call whose name and JSON arguments markup separates and follows.
func (f *former) named(between, after host.Part) host.Part {
	return sequence(f.anyTool(func(t Tool) host.Part { return sequence(f.name(t), between, f.object(t)) }), after)
}

// jsonCall is the form that [readJSONCall] reads.
func (f *former) jsonCall() host.Part {
	member := func(key host.Part) host.Part { return sequence(gap(), key, literal(":"), gap()) }
	rest := f.anyTool(func(t Tool) host.Part {
		return sequence(literal(`"`+escape(t.Name)+`",`), member(host.Part{Regex: `"(arguments|parameters)"`}), f.object(t))
	})
	return sequence(literal("{"), optional(member(literal(`"type"`)), literal(`"function",`)), member(literal(`"name"`)), rest, gap(), literal("}"))
}

// jsonList is a list of JSON calls.
func (f *former) jsonList() host.Part {
	return sequence(literal("["), gap(), f.calls(f.jsonCall(), sequence(literal(","), gap())), gap(), literal("]"))
}

// parameterForm is the markup round an argument that [parameters.value] reads.
type parameterForm struct {
	// head precedes the value, which is bare text or else JSON.
	head func(key host.Part, bare bool) host.Part
	tail host.Part
	// ends lists the tags that end bare text.
	ends []string
}

// parameters is a tool's arguments, one by one in the order of its schema.
func (f *former) parameters(t Tool, form parameterForm) host.Part {
	free := host.Part{Without: form.ends}
	arguments, open := f.arguments(t)
	if open {
		key := host.Part{Regex: `[^<>"\n]+`}
		return zeroOrMore(anyOf(form.head(key, true), form.head(key, false)), free, form.tail)
	}
	var all host.Part
	for _, a := range arguments {
		value := sequence(form.head(literal(a.key), false), a.value)
		if a.bare {
			text := choices(a.texts)
			if a.free {
				text = free
			}
			if value = sequence(form.head(literal(a.key), true), text); a.null {
				value = anyOf(value, sequence(form.head(literal(a.key), false), literal("null")))
			}
		}
		all.Sequence = append(all.Sequence, host.Part{Optional: !a.required, Sequence: []host.Part{value, form.tail}})
	}
	return all
}

// argument is a property of a strict tool's schema.
type argument struct {
	key      string
	required bool
	// value is its form in JSON. If it is bare, it can also be written as text.
	value host.Part
	bareText
}

// arguments returns a tool's arguments, or open if it may have any.
func (f *former) arguments(t Tool) (arguments []argument, open bool) {
	if !t.Strict {
		return nil, true
	}
	schema, required := newToolSchema(t.Parameters), map[string]bool{}
	for _, key := range schema.root.Get("required").Array() {
		required[key.Str] = true
	}
	root := relocate(gjson.Parse(t.Parameters), "#/$defs/tool")
	for key, property := range schema.root.Get("properties").ForEach {
		value := relocateWithin(property, root)
		if f.bytes += argumentBytes + len(value); f.bytes > maxFormBytes || !namePattern.MatchString(key.Str) {
			f.fail(t, errNeedsJSON)
			return nil, false
		}
		a := argument{key.Str, required[key.Str], host.Part{JSONSchema: value}, schema.bareText(property)}
		if property.Get("type").Str == "boolean" && !property.Get("const").Exists() && !property.Get("enum").Exists() {
			a.value = anyOf(a.value, literal("True"), literal("False")) // Some templates write Python's.
		}
		arguments = append(arguments, a)
		delete(required, key.Str)
	}
	others := schema.root.Get("additionalProperties")
	joint := func(keyword string) bool { return schema.root.Get(keyword).Exists() }
	if len(required) > 0 || len(arguments) == 0 && others.IsObject() || slices.ContainsFunc([]string{
		"$ref", "allOf", "anyOf", "oneOf", "not", "if", "const", "enum", "minProperties", "maxProperties", "patternProperties",
		"propertyNames", "dependencies", "dependentRequired", "dependentSchemas",
	}, joint) {
		f.fail(t, errNeedsJSON)
	}
	return arguments, t.Parameters != "" && !joint("properties") && others.Type != gjson.False
}

// markup is a dialect's own text, in which tags are special tokens if the model has them.
func markup(text string) (p host.Part) {
	at := 0
	for _, tag := range tagPattern.FindAllStringIndex(text, -1) {
		p.Sequence, at = append(p.Sequence, literal(text[at:tag[0]]), host.Part{Tag: text[tag[0]:tag[1]]}), tag[1]
	}
	p.Sequence = append(p.Sequence, literal(text[at:]))
	return p
}

// gap is white space. It is bounded, or a model could write it without end.
func gap() host.Part { return host.Part{Regex: `[ \n]{0,12}`} }

func literal(text string) host.Part         { return host.Part{Text: text} }
func sequence(parts ...host.Part) host.Part { return host.Part{Sequence: parts} }
func anyOf(parts ...host.Part) host.Part    { return host.Part{AnyOf: parts} }
func optional(parts ...host.Part) host.Part { return host.Part{Optional: true, Sequence: parts} }

func zeroOrMore(parts ...host.Part) host.Part {
	return host.Part{Optional: true, Repeated: true, Sequence: parts}
}

func choices(texts []string) (p host.Part) {
	for _, text := range texts {
		p.AnyOf = append(p.AnyOf, literal(text))
	}
	return p
}
