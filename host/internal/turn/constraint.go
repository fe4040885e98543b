package turn

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/budget"
)

// maxStrictBytes bounds the parameters of the tools whose calls are constrained. With
// their white space removed, each must also fit the limit on a schema.
const maxStrictBytes = 1 << 20

// constrain returns the constraint on a whole reply, or nil, and has s read such replies.
// tools lists those that may be called.
func (s *syntax) constrain(ctx context.Context, r Request, tools []Tool) (*host.Constraint, error) {
	size, strict, format := 0, false, r.Params.Constraint
	for _, t := range tools {
		if t.Strict {
			size, strict = size+len(t.Parameters), true
		}
	}
	switch {
	case !strict && (format == nil || len(tools) == 0 && s.thinking == doesNotThink):
		return format, nil
	case size > maxStrictBytes && r.ToolChoice.Mode == Required:
		return nil, refuse("tool_choice", "forces a call of tools whose parameters pass the limit of %d MiB", maxStrictBytes>>20)
	case size > maxStrictBytes:
		return nil, refuse("tools", "that are strict have parameters that pass the limit of %d MiB", maxStrictBytes>>20)
	}
	work, err := budget.FromContext(ctx).Turn(ctx, budget.TextCost(size))
	if err != nil {
		return nil, err
	}
	defer work.End()
	reply, err := s.replyForm(r, tools)
	return &host.Constraint{Parts: []host.Part{reply}}, err
}

// replyForm returns the form of a reply: any reasoning, and then calls or an answer.
func (s *syntax) replyForm(r Request, tools []Tool) (host.Part, error) {
	format, forced, header := r.Params.Constraint, r.ToolChoice.Mode == Required, s.reasoning.answerHeader
	if r.ContinueFinalMessage {
		header = ""
	}
	var calls, body []host.Part
	if len(tools) > 0 {
		form, err := s.callForm(tools, r.ToolChoice)
		if err != nil {
			return form, err
		}
		calls = []host.Part{form}
	}
	switch {
	case forced:
		body = calls
	case format != nil:
		body = append([]host.Part{sequence(markup(header), partOf(format))}, calls...)
	case header != "":
		body = append([]host.Part{sequence(markup(header), host.Part{Without: s.reasoning.tags})}, calls...)
	default:
		prose := host.Part{Without: s.triggers(tools)}
		body = []host.Part{sequence(prose, zeroOrMore(calls[0], prose))}
	}
	reply := anyOf(body...)
	if s.thinking != doesNotThink {
		// An object at the very start is an answer, even where the prompt has opened the
		// reasoning. A budget would take it for reasoning, and close that within it.
		s.objectAnswers = s.thinking == thinks && !forced && r.Params.ThinkingBudget == nil &&
			format != nil && gjson.GetBytes(format.JSONSchema, "type").Str == "object"
		if reply = s.afterReasoning(reply, calls); s.objectAnswers {
			reply = anyOf(reply, partOf(format))
		}
	}
	return reply, nil
}

// callForm returns the form of the calls. A forced call whose schema does not fit the
// model's form is bare JSON, which any model can be made to write.
func (s *syntax) callForm(tools []Tool, choice ToolChoice) (host.Part, error) {
	f := former{tools: tools, many: choice.Name == "" && !choice.Single}
	form := s.calls.form(&f)
	if errors.Is(f.err, errNeedsJSON) && choice.Mode == Required {
		s.calls = bareJSON()
		return s.callForm(tools, choice)
	} else if f.err != nil {
		return form, refuse("tools", "has the function %.80q, which %v", f.culprit, f.err)
	}
	s.enforced = map[string]bool{}
	for _, t := range tools {
		s.enforced[strings.Clone(t.Name)] = t.Strict
	}
	return form, nil
}

// triggers returns the texts that a reply may hold only as a part of a call.
func (s *syntax) triggers(tools []Tool) []string {
	if s.calls.untagged == nil {
		return s.calls.openers
	}
	return slices.Concat(s.calls.openers, s.calls.untagged(tools))
}

// afterReasoning returns a reply of free reasoning and then body. Unless the prompt has
// opened the reasoning, the model may leave it out, and it may always end it with calls.
func (s *syntax) afterReasoning(body host.Part, calls []host.Part) host.Part {
	d := s.reasoning
	var padding host.Part
	if d.padding != "" {
		padding.Regex = "[" + d.padding + "]{0,2}"
	}
	thought := sequence(host.Part{Without: []string{d.close}}, markup(d.close), padding)
	var begun host.Part
	switch open := markup(d.open); {
	case s.thinking == mayThink:
		begun = optional(padding, open, thought)
	case s.objectAnswers:
		begun = anyOf(sequence(anyOf(open, host.Part{Regex: `[^{<]`}), thought), sequence(markup(d.close), padding))
	default:
		begun = sequence(optional(open), thought)
	}
	if len(calls) == 0 || len(s.calls.openers) == 0 || s.calls.untagged != nil {
		return sequence(begun, body)
	}
	var start host.Part
	if s.thinking == mayThink {
		start = markup(d.open)
	} else if s.objectAnswers {
		start.Regex = `[^{<]`
	}
	unclosed := sequence(start, host.Part{Without: append([]string{d.close}, s.calls.openers...)}, calls[0])
	return anyOf(sequence(begun, body), unclosed)
}

// partOf returns a constraint as a part of another.
func partOf(c *host.Constraint) host.Part {
	return host.Part{JSONSchema: c.JSONSchema, Regex: c.Regex, Grammar: c.Grammar, AnyOf: choices(c.Choices).AnyOf, Sequence: c.Parts}
}
