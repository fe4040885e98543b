package openai

import (
	"slices"
	"strings"

	"github.com/belay-engine/belay/host/internal/httpapi"
	"github.com/belay-engine/belay/host/internal/turn"
)

// functionName is the name of a function, which may be in a namespace.
type functionName struct{ namespace, name string }

// flat returns the name that the model sees, which is vLLM's.
func (n functionName) flat() string {
	if n.namespace == "" {
		return n.name
	}
	return n.namespace + "__" + n.name
}

// decodeFlatName reads the function that a call or a tool choice names.
func decodeFlatName(o httpapi.Object) string {
	return functionName{o.Get("namespace").Name(httpapi.MaxNameBytes), decodeFunctionName(o)}.flat()
}

func (r *responseRequest) decodeTools(v httpapi.Value) {
	r.namespaced = map[string]functionName{}
	for _, item := range v.List(httpapi.MaxTools) {
		switch tool := item.Object(); {
		case tool.Get("type").Str == "namespace":
			namespace := decodeFunctionName(tool)
			for _, member := range tool.Get("tools").List(httpapi.MaxTools) {
				r.addFunction(member.Object(), namespace)
			}
		case tool.Get("type").Str == "web_search" && tool.Get("external_web_access").Equals("false"):
			// Codex always offers this search of the provider's own copy of the web. Belay's is empty.
		default:
			r.addFunction(tool, "")
		}
		if len(r.turn.Tools) > httpapi.MaxTools {
			v.Fail("has more than %d functions, which is the limit", httpapi.MaxTools)
			return
		}
	}
}

func (r *responseRequest) addFunction(definition httpapi.Object, namespace string) {
	if kind := definition.Get("type"); kind.Str != "function" {
		kind.MustBe(`"function": Belay runs no tools itself, and the model calls only functions`)
	}
	name := functionName{namespace, decodeFunctionName(definition)}
	tool := turn.Tool{Name: name.flat(), Description: definition.Get("description").Text(), Strict: definition.Get("strict").Boolean(false)}
	if parameters := definition.Get("parameters"); parameters.Is(parameters.IsObject(), "a JSON schema") {
		tool.Parameters = parameters.Raw
	}
	if slices.ContainsFunc(r.turn.Tools, func(t turn.Tool) bool { return t.Name == tool.Name }) {
		definition.Fail("has the name %q, as an earlier function does", httpapi.Excerpt(tool.Name))
	}
	if namespace != "" {
		r.namespaced[strings.Clone(tool.Name)] = name
	}
	r.turn.Tools = append(r.turn.Tools, tool)
}

func (r *responseRequest) decodeToolChoice(body httpapi.Object) {
	choice, mode := &r.turn.ToolChoice, body.Get("tool_choice")
	choice.Single = !body.Get("parallel_tool_calls").Boolean(true)
	if mode.IsObject() {
		field := mode.Object()
		switch kind := field.Get("type"); kind.Str {
		case "function":
			choice.Mode, choice.Name = turn.Required, decodeFlatName(field)
			return
		case "allowed_tools":
			r.allowTools(field.Get("tools"))
			mode = field.Get("mode")
		default:
			kind.MustBe(`"function" or "allowed_tools"`)
		}
	}
	switch {
	case !mode.Present() || mode.Str == "auto":
	case mode.Str == "none":
		choice.Mode = turn.None
	case mode.Str == "required":
		choice.Mode = turn.Required
	default:
		mode.MustBe(`"auto", "none", "required" or an object that names functions`)
	}
}

// allowTools leaves the model only the tools in a list.
func (r *responseRequest) allowTools(list httpapi.Value) {
	choice := &r.turn.ToolChoice
	for _, item := range list.List(httpapi.MaxTools) {
		name := decodeFlatName(item.Object())
		if !slices.ContainsFunc(r.turn.Tools, func(t turn.Tool) bool { return t.Name == name }) {
			item.Fail("names a function that is not in tools")
		}
		choice.Allowed = append(choice.Allowed, name)
	}
	if len(choice.Allowed) == 0 {
		r.turn.Tools = nil
	}
}
