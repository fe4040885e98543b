package turn

import (
	"context"
	"slices"
	"strings"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/budget"
)

const (
	// maxForcedToolBytes bounds the parameters of the tools that a call is forced to.
	// With their white space removed, they must also fit the limit on a schema.
	maxForcedToolBytes = 1 << 20
	// parserBytes is the memory of one sample's parser, which is mostly its stack.
	parserBytes = 8 << 10
)

// Request asks for the next turn of a conversation.
type Request struct {
	Conversation
	ToolChoice ToolChoice
	// Params says how to sample. Its Constraint is the format of the answer, which
	// leaves the reasoning free. A forced call takes its place.
	Params host.Params
}

// ToolChoice says which calls the model may make. The zero value leaves it free.
type ToolChoice struct {
	Mode ToolMode
	// Name, with [Required], is the one tool to call, once.
	Name string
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
	chat, err := m.Chat(ctx, r.Conversation)
	if err != nil {
		return host.Request{}, nil, err
	}
	s, params := syntax{reasoning: m.reasoning}, r.Params
	switch {
	case r.ToolChoice.Mode == Required:
		s.calls, params.Constraint, err = m.forceCalls(ctx, r)
	case r.ToolChoice.Mode == Auto && len(r.Tools) > 0:
		s.calls, err = m.allowCalls(ctx, chat, params.Constraint != nil)
	}
	if err != nil {
		return host.Request{}, nil, err
	}
	if s.thinking, err = m.thinking(ctx, chat); err != nil {
		return host.Request{}, nil, err
	}
	if params.Constraint != nil {
		if s.thinking = m.forConstraint(s.thinking); s.thinking == thinks {
			params.Constraint = new(*params.Constraint)
			params.Constraint.After = m.reasoning.close
		}
	}
	params.KeepTags, params.StopOutside = s.markup(), s.besideContent()
	if r.ToolChoice.Mode == Required {
		params.StopOutside = []host.Span{{}} // The reply has no content.
	}

	samples := max(params.N, 1)
	if err := s.keep(budget.FromContext(ctx), r.Tools, samples); err != nil {
		return host.Request{}, nil, err
	}
	return host.Request{Prompt: chat, Params: params}, newReply(s, samples, r.ToolChoice.Single), nil
}

// allowCalls returns the dialect of the calls that the model may choose to make.
// Under a constraint it can make none.
func (m *Model) allowCalls(ctx context.Context, chat host.Chat, constrained bool) (dialect, error) {
	if constrained {
		return dialect{}, m.checkToolsShow(ctx, chat)
	}
	if m.calls.readCalls == nil {
		return dialect{}, refuse("tools", `cannot be used with tool_choice "auto": the model's chat template writes no tool calls in a form that Belay reads. `+
			"If the model does, start the server with --tool-call-parser")
	}
	return m.calls, m.checkToolsShow(ctx, chat)
}

// forceCalls returns a constraint that allows only calls, and the dialect that reads them.
func (m *Model) forceCalls(ctx context.Context, r Request) (dialect, *host.Constraint, error) {
	tools, choice := r.Tools, r.ToolChoice
	if choice.Name != "" {
		i := slices.IndexFunc(tools, func(t Tool) bool { return t.Name == choice.Name })
		if i < 0 {
			return dialect{}, nil, refuse("tool_choice", "names the function %.80q, which is not in tools", choice.Name)
		}
		tools = tools[i : i+1]
	}
	size := 0
	for _, t := range tools {
		size += len(t.Parameters)
	}
	switch {
	case len(tools) == 0:
		return dialect{}, nil, refuse("tool_choice", `is "required", but the request has no tools`)
	case size > maxForcedToolBytes:
		return dialect{}, nil, refuse("tool_choice", "forces a call of tools whose parameters pass the limit of %d MiB", maxForcedToolBytes>>20)
	}
	work, err := budget.FromContext(ctx).Turn(ctx, budget.TextCost(size))
	if err != nil {
		return dialect{}, nil, err
	}
	defer work.End()
	d := m.calls
	if d.forceCalls == nil {
		d = llama3JSON() // Any model can be made to write bare JSON.
	}
	constraint, err := d.forceCalls(tools, choice.Name == "" && !choice.Single)
	return d, &constraint, err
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
