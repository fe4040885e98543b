package anthropic

import (
	"cmp"
	"encoding/json"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/httpapi"
	"github.com/belay-engine/belay/host/internal/turn"
)

// request is a request to either route. Only its turn refers to the body.
type request struct {
	// generates is false for count_tokens.
	generates            bool
	turn                 turn.Request
	spellings            httpapi.Spellings
	stream, omitThinking bool
}

// decode adds the API's own fields to those that [SharedFields] has read.
func (r *request) decode(body httpapi.Object) {
	refuseUnsupported(body)
	r.stream = body.Get("stream").Boolean(false)

	p, maxTokens := &r.turn.Params, body.Get("max_tokens")
	// The field is required, so clients send what Claude could write, whatever the context.
	p.MaxTokens, p.FitContext = httpapi.Or(maxTokens.Integer(), 0), true
	if r.generates && p.MaxTokens < 1 {
		maxTokens.MustBe("at least 1")
	}
	if stops := body.Get("stop_sequences"); stops.Present() {
		body.Get("stop").Is(false, "absent when there are stop_sequences")
		p.Stop, r.spellings["stop"] = stops.Stops(), stops.Path
	}

	output := body.Get("output_config").Object()
	r.decodeFormat(output.Get("format").Object())
	r.decodeFormat(body.Get("output_format").Object()) // This was its place in the beta.
	r.decodeThinking(body.Get("thinking").Object(), output.Get("effort").Name(httpapi.MaxNameBytes))

	r.turn.ToolChoice = decodeToolChoice(body.Get("tool_choice").Object())
	c := conversation{tools: decodeTools(body.Get("tools"))}
	c.decode(body)
	c.tools.load(r.turn.ToolChoice.Name)
	r.turn.Messages, r.turn.Tools, r.turn.ContinueFinalMessage = c.messages, c.tools.shown(), c.prefilled
	r.turn.NoGenerationPrompt = c.prefilled
}

func refuseUnsupported(body httpapi.Object) {
	const hosted = "Belay runs no tools itself"
	for _, f := range []struct {
		field        httpapi.Value
		neutral, why string
	}{
		{body.Get("thread"), "", "send the whole conversation each time"},
		{body.Get("compaction"), "", "ask for a summary in a message"},
		{body.Get("container"), "", hosted},
		{body.Get("mcp_servers"), "[]", hosted},
		{body.Get("output_config").Object().Get("task_budget"), "", "bound each reply with max_tokens"},
		{body.Get("resumption").Object().Get("type"), `"disabled"`, "send the reply so far as the last message"},
	} {
		if f.field.Present() && !f.field.Equals(f.neutral) {
			f.field.Fail("is not supported: %s", f.why)
		}
	}
	for _, item := range body.Get("context_management").Object().Get("edits").List(httpapi.MaxItems) {
		edit := item.Object()
		// Claude Code always sends the one edit that changes nothing.
		if keep := edit.Get("keep"); edit.Get("type").Str != "clear_thinking_20251015" || !keep.Equals(`"all"`) && !keep.Equals(`{"type":"all"}`) {
			edit.Fail("is not supported: Belay never edits a conversation")
		}
	}
}

func (r *request) decodeFormat(format httpapi.Object) {
	if !format.Present() {
		return
	}
	if r.turn.Params.Constraint != nil {
		format.Fail("cannot be used with %s: a request may have one constraint", r.spellings[httpapi.ConstraintField])
	}
	kind, schema := format.Get("type"), format.Get("schema")
	if kind.Is(kind.Str == "json_schema", `"json_schema"`); !schema.IsObject() {
		schema.MustBe("a JSON schema")
	}
	r.turn.Params.Constraint, r.spellings[httpapi.ConstraintField] = &host.Constraint{JSONSchema: json.RawMessage(schema.Raw)}, format.Path
}

func (r *request) decodeThinking(thinking httpapi.Object, effort string) {
	switch kind := thinking.Get("type"); {
	case !thinking.Present():
	case kind.Str == "disabled":
		effort = "none"
	case kind.Str == "enabled":
		budget := thinking.Get("budget_tokens")
		tokens := httpapi.Or(budget.Integer(), 0)
		if tokens < 1 {
			budget.MustBe("at least 1")
		}
		r.turn.Params.ThinkingBudget, r.spellings["thinking_token_budget"] = &tokens, budget.Path
		effort = cmp.Or(effort, effortOf(tokens))
	case kind.Str == "adaptive":
		if _, set := r.turn.TemplateArgs["enable_thinking"]; !set {
			r.turn.TemplateArgs["enable_thinking"] = json.RawMessage("true")
		}
	default:
		kind.MustBe(`"enabled", "adaptive" or "disabled"`)
	}
	r.turn.ReasoningEffort, r.omitThinking = effort, thinking.Get("display").Text() == "omitted"
}

// effortOf tells the model of a thinking budget, in the only terms that chat templates know.
func effortOf(tokens int) string {
	const medium, high = 4096, 16384
	switch {
	case tokens >= high:
		return "high"
	case tokens >= medium:
		return "medium"
	}
	return "low"
}
