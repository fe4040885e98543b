package openai

import (
	"github.com/belay-engine/belay/host/internal/httpapi"
	"github.com/belay-engine/belay/host/internal/turn"
)

func decodeTools(v httpapi.Value) (tools []turn.Tool) {
	for _, item := range v.List(httpapi.MaxTools) {
		definition := item.Object()
		definition.Get("type").Is(definition.Get("type").Str == "function", `"function"`)
		function := definition.Get("function").Object()
		tool := turn.Tool{Description: function.Get("description").Str, Strict: function.Get("strict").Boolean(false), Definition: item.Raw}
		if parameters := function.Get("parameters"); parameters.Is(parameters.IsObject(), "a JSON schema") {
			tool.Parameters = parameters.Raw
		}
		tool.Name = decodeFunctionName(function)
		tools = append(tools, tool)
	}
	return tools
}

func decodeFunctionName(function httpapi.Object) string {
	name := function.Get("name").Name(httpapi.MaxNameBytes)
	if name == "" {
		function.Get("name").MustBe("a function's name")
	}
	return name
}

func decodeToolChoice(body httpapi.Object) turn.ToolChoice {
	choice := turn.ToolChoice{Single: !body.Get("parallel_tool_calls").Boolean(true)}
	switch field := body.Get("tool_choice"); {
	case !field.Present() || field.Str == "auto":
	case field.Str == "none":
		choice.Mode = turn.None
	case field.Str == "required":
		choice.Mode = turn.Required
	case field.Get("type").Str == "allowed_tools":
		decodeAllowedTools(field.Object().Get("allowed_tools").Object(), &choice)
	case field.IsObject():
		named := field.Object()
		named.Get("type").Is(named.Get("type").Str == "function", `"function" or "allowed_tools"`)
		choice.Mode, choice.Name = turn.Required, decodeFunctionName(named.Get("function").Object())
	default:
		field.MustBe(`"auto", "none", "required" or a named function`)
	}
	return choice
}

func decodeAllowedTools(o httpapi.Object, choice *turn.ToolChoice) {
	if mode := o.Get("mode"); mode.Str == "required" {
		choice.Mode = turn.Required
	} else if mode.Str != "auto" {
		mode.MustBe(`"auto" or "required"`)
	}
	for _, item := range o.Get("tools").List(httpapi.MaxTools) {
		choice.Allowed = append(choice.Allowed, decodeFunctionName(item.Object().Get("function").Object()))
	}
	if len(choice.Allowed) == 0 {
		o.Get("tools").MustBe("an array of at least one function")
	}
}
