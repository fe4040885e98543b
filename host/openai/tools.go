package openai

import (
	"slices"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/openai/internal/reply"
)

type tool struct {
	name string
	// parameters is a JSON schema, or absent.
	parameters value
}

// toolChoice says how to find the tool calls in a reply.
type toolChoice struct {
	calls    reply.CallFormat
	parallel bool
	// named means that the request chose the tool. OpenAI then gives "stop" as
	// the finish reason.
	named bool
	// auto means that the request has tools and leaves the choice to the model.
	auto bool
}

func decodeTools(v value) (tools []tool) {
	for _, item := range v.list(maxTools) {
		definition := item.object()
		definition.get("type").is(definition.get("type").Str == "function", `"function"`)
		function := definition.get("function").object()
		parameters := function.get("parameters")
		parameters.is(parameters.IsObject(), "a JSON schema")
		tools = append(tools, tool{decodeFunctionName(function), parameters})
	}
	return tools
}

func decodeFunctionName(function object) string {
	name := function.get("name").name(maxNameBytes)
	if name == "" {
		function.get("name").mustBe("a function's name")
	}
	return name
}

func (r *chatRequest) decodeToolChoice(body object, tools []tool, native reply.CallFormat) {
	r.parallel = body.get("parallel_tool_calls").boolean(true)
	field := body.get("tool_choice")
	switch {
	case field.Str == "none":
	case !field.present() || field.Str == "auto":
		if r.auto = len(tools) > 0; !r.auto || r.params.Constraint != nil {
			return
		}
		if native == reply.NoCalls {
			body.get("tools").fail(`cannot be used with tool_choice "auto": the model's chat template writes no tool calls in a form that Belay reads. ` +
				"If the model does, start the server with --tool-call-parser")
		}
		r.calls = native
		// Some tokenizers mark the tags as special.
		r.params.KeepSpecialTokens = r.params.KeepSpecialTokens || native == reply.Tagged
	case field.Str == "required":
		if len(tools) == 0 {
			field.fail(`is "required", but the request has no tools`)
		}
		r.forceCalls(field, tools, r.parallel)
	case field.IsObject():
		choice := field.object()
		choice.get("type").is(choice.get("type").Str == "function", `"function"`)
		name := decodeFunctionName(choice.get("function").object())
		i := slices.IndexFunc(tools, func(t tool) bool { return t.name == name })
		if i < 0 {
			field.fail("names the function %q, which is not in tools", excerpt(name))
			return
		}
		r.named = true
		r.forceCalls(field, tools[i:i+1], false)
	default:
		field.mustBe(`"auto", "none", "required" or a named function`)
	}
}

// forceCalls constrains the output to calls of the given tools, in place of any
// response format.
func (r *chatRequest) forceCalls(field value, tools []tool, many bool) {
	size := 0
	for _, t := range tools {
		size += len(t.parameters.Raw)
	}
	if size > maxForcedToolBytes {
		field.fail("forces a call of tools whose parameters pass the limit of %d MiB", maxForcedToolBytes>>20)
		return
	}
	r.calls = reply.Bare
	r.setConstraint(field, host.Constraint{JSONSchema: field.marshal(callSchema(tools, many))}, "tools")
}
