package turn

import (
	"context"
	"slices"
	"strings"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/budget"
)

// parserBytes is the memory of one sample's parser, which is mostly its stack.
const parserBytes = 8 << 10

// Request asks for the next turn of a conversation.
type Request struct {
	Conversation
	ToolChoice ToolChoice
	// Params says how to sample. Its Constraint is the format of the answer, which
	// leaves the reasoning and the calls free. A forced call takes its place.
	Params host.Params
}

// ToolChoice says which calls the model may make. The zero value leaves it free.
type ToolChoice struct {
	Mode ToolMode
	// Name, with [Required], is the one tool to call, once.
	Name string
	// Allowed, unless empty, names the only tools that may be called. With [Auto] no
	// constraint can enforce that, so the template sees only those, and a call of
	// another is dropped.
	Allowed []string
	// Single keeps only the first call of a reply.
	Single bool
}

// ToolMode says whether the model calls tools.
type ToolMode int

// The modes. The template sees the tools in all of them.
const (
	Auto ToolMode = iota
	None
	Required
)

// Begin returns what to ask of the engine, and the reader of its outputs, which
// must be closed. The reader refers to none of the request's memory.
func (m *Model) Begin(ctx context.Context, r Request) (host.Request, *Reply, error) {
	allowed, err := r.ToolChoice.allowedTools(r.Tools)
	if err != nil {
		return host.Request{}, nil, err
	}
	if r.ToolChoice.Mode == Auto {
		r.Tools = allowed
	}
	chat, err := m.Chat(ctx, r.Shown())
	if r.Tools = allowed; err == nil {
		err = m.checkRolesShow(ctx, chat)
	}
	if err != nil {
		return host.Request{}, nil, err
	}
	s, params, forced := syntax{reasoning: m.reasoning}, r.Params, r.ToolChoice.Mode == Required
	tools, err := r.callable()
	if err == nil && len(tools) > 0 {
		s.calls, err = m.callDialect(ctx, chat, r)
	}
	if err == nil {
		s.thinking, err = m.thinking(ctx, chat)
	}
	if err != nil {
		return host.Request{}, nil, err
	}
	if s.thinking == mayThink {
		s.thinking = m.undecided(forced || params.Constraint != nil)
	}
	if params.Constraint, err = s.constrain(ctx, r, tools); err != nil {
		return host.Request{}, nil, err
	}
	params.KeepTags, params.StopOutside, params.ThinkingSpans = s.markup(), s.besideContent(), s.thoughts()
	if forced {
		params.StopOutside = []host.Span{{}} // The reply has no content.
	}

	samples := max(params.N, 1)
	if err := s.keep(budget.FromContext(ctx), r.Tools, samples); err != nil {
		return host.Request{}, nil, err
	}
	reply := newReply(s, samples, r.ToolChoice.Single)
	reply.knownOnly = len(r.ToolChoice.Allowed) > 0
	return host.Request{Prompt: chat, Params: params}, reply, nil
}

// Shown returns the conversation as the model sees it. A model that may either call a
// tool or answer in JSON is told the schema, after the last message's text. Otherwise it
// favours a sentence, which is barred, and of the rest often a call that it has just made.
func (r Request) Shown() Conversation {
	c, format := r.Conversation, r.Params.Constraint
	if format != nil && r.ToolChoice.Mode == Auto && len(c.Tools) > 0 {
		c.answerSchema = format.JSONSchema
	}
	return c
}

// withSchema returns the messages with a line that asks for an answer in a schema.
func withSchema(messages []Message, schema []byte) []Message {
	messages = slices.Clone(messages)
	if n := len(messages); n > 0 && messages[n-1].Role != Assistant {
		line := "\nGive your final answer as only JSON that follows this schema: " + Unescape(string(schema))
		messages[n-1].Content = append(slices.Clip(messages[n-1].Content), Part{Text: line})
	}
	return messages
}

// callable returns the tools that the model may call. Those that it must choose from are strict.
func (r Request) callable() ([]Tool, error) {
	switch choice := r.ToolChoice; {
	case choice.Mode == None:
		return nil, nil
	case choice.Mode == Auto:
		return r.Tools, nil
	case choice.Name != "":
		i := slices.IndexFunc(r.Tools, func(t Tool) bool { return t.Name == choice.Name })
		if i < 0 {
			return nil, refuse("tool_choice", "names the function %.80q, which is not in tools", choice.Name)
		}
		r.Tools = r.Tools[i : i+1]
	case len(r.Tools) == 0:
		return nil, refuse("tool_choice", `is "required", but the request has no tools`)
	}
	tools := slices.Clone(r.Tools)
	for i := range tools {
		tools[i].Strict = true
	}
	return tools, nil
}

// callDialect returns the dialect of a request's calls. A model without one can make
// them only under a constraint.
func (m *Model) callDialect(ctx context.Context, chat host.Chat, r Request) (dialect, error) {
	d, forced := m.calls, r.ToolChoice.Mode == Required
	if d.readCalls == nil {
		if d = bareJSON(); !forced && r.Params.Constraint == nil {
			return d, refuse("tools", `cannot be used with tool_choice "auto": the model's chat template writes no tool calls in a form that Belay reads. `+
				"If the model does, start the server with --tool-call-parser")
		}
	}
	if forced {
		return d, nil
	}
	return d, m.checkToolsShow(ctx, chat)
}

// keep copies what the parsers need of the tools, and counts their memory.
func (s *syntax) keep(account *budget.Account, tools []Tool, samples int) error {
	if !s.scanned() {
		return nil
	}
	bytes := samples * parserBytes
	if s.calls.readCalls != nil {
		s.tools, s.types = make(map[string]string, len(tools)), map[string]map[string]types{}
		for _, t := range tools {
			s.tools[strings.Clone(t.Name)] = strings.Clone(t.Parameters)
			bytes += len(t.Name) + len(t.Parameters)
		}
	}
	return account.Hold(int64(bytes), "the parsers of its replies")
}
