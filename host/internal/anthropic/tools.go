package anthropic

import (
	"github.com/belay-engine/belay/host/internal/httpapi"
	"github.com/belay-engine/belay/host/internal/turn"
)

// toolset holds a request's tools. A template has one list of them, so it sees those
// that are loaded at the end of the conversation.
type toolset struct {
	names  []string
	byName map[string]turn.Tool
	loaded map[string]bool
}

func decodeTools(v httpapi.Value) *toolset {
	s := &toolset{byName: map[string]turn.Tool{}, loaded: map[string]bool{}}
	for _, item := range v.List(httpapi.MaxTools) {
		definition := item.Object()
		s.loaded[s.define(definition)] = !definition.Get("defer_loading").Boolean(false)
	}
	return s
}

// define adds or replaces a tool, and returns its name.
func (s *toolset) define(definition httpapi.Object) string {
	kind, schema := definition.Get("type"), definition.Get("input_schema")
	kind.Is(kind.Str == "custom", `"custom" or absent: Belay has none of Anthropic's own tools`)
	tool := turn.Tool{Name: decodeName(definition.Get("name")), Description: definition.Get("description").Text(), Parameters: schema.Raw}
	tool.Strict = definition.Get("strict").Boolean(false)
	if !schema.IsObject() {
		schema.MustBe("a JSON schema")
	}
	if examples := definition.Get("input_examples"); examples.Is(examples.IsArray(), "an array") {
		tool.Description += "\nExamples of input: " + turn.Unescape(examples.Raw)
	}
	if _, known := s.byName[tool.Name]; !known {
		if s.names = append(s.names, tool.Name); len(s.names) > httpapi.MaxTools {
			definition.Fail("passes the limit of %d tools", httpapi.MaxTools)
		}
	}
	s.byName[tool.Name] = tool
	return tool.Name
}

func (s *toolset) load(name string) { s.loaded[name] = true }

// change applies a tool_addition or a tool_removal block.
func (s *toolset) change(tool httpapi.Object, load bool) {
	switch kind := tool.Get("type"); {
	case kind.Str == "tool_definition" && load:
		s.load(s.define(tool.Get("definition").Object()))
	case kind.Str == "tool_reference":
		name := decodeName(tool.Get("name"))
		if _, known := s.byName[name]; !known {
			tool.Get("name").MustBe("the name of one of the tools")
		}
		s.loaded[name] = load
	default:
		kind.MustBe(`"tool_reference", or in a tool_addition "tool_definition"`)
	}
}

func (s *toolset) shown() (tools []turn.Tool) {
	for _, name := range s.names {
		if s.loaded[name] {
			tools = append(tools, s.byName[name])
		}
	}
	return tools
}

func decodeName(v httpapi.Value) string {
	name := v.Name(httpapi.MaxNameBytes)
	if name == "" {
		v.MustBe("a tool's name")
	}
	return name
}

func decodeToolChoice(field httpapi.Object) turn.ToolChoice {
	choice := turn.ToolChoice{Single: field.Get("disable_parallel_tool_use").Boolean(false)}
	switch kind := field.Get("type"); {
	case !field.Present() || kind.Str == "auto":
	case kind.Str == "none":
		choice.Mode = turn.None
	case kind.Str == "any":
		choice.Mode = turn.Required
	case kind.Str == "tool":
		choice.Mode, choice.Name = turn.Required, decodeName(field.Get("name"))
	default:
		kind.MustBe(`"auto", "any", "tool" or "none"`)
	}
	return choice
}
