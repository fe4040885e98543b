package openai

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"regexp"
	"strings"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/openai/internal/reply"
)

// probeTools is a tool whose name no template prints by itself.
const probeTools = `[{"type":"function","function":{"name":"probe","description":"A probe.",` +
	`"parameters":{"type":"object","properties":{"depth":{"type":"integer","description":"How deep."}},"required":["depth"]}}}]`

// dialect is how a model writes its tool calls and its reasoning. What the
// settings leave open, it learns by rendering small conversations.
type dialect struct {
	engine    *host.Engine
	calls     reply.CallFormat
	reasoning string
	// hybrid means that the template can switch thinking off, so that the model
	// thinks unless it has.
	hybrid bool
}

func newDialect(engine *host.Engine, cfg Config) dialect {
	d := dialect{engine: engine, calls: toolCallParsers()[cfg.ToolCallParser], reasoning: cfg.ReasoningParser}
	if d.calls == reply.NoCalls {
		d.calls = d.detectCalls()
	}
	// With no deadline and no budget, rendering gives no error.
	opening, _ := d.opening(context.Background(), host.Chat{TemplateArgs: json.RawMessage(`{"enable_thinking":false}`)})
	d.hybrid = strings.HasSuffix(opening, reply.ThinkClose)
	return d
}

func (d dialect) detectCalls() reply.CallFormat {
	text, _ := d.render(context.Background(), host.Chat{
		Tools: json.RawMessage(probeTools),
		Messages: []host.Message{
			{Role: "user", Content: "?"},
			{Role: "assistant", Extra: json.RawMessage(`{"tool_calls":[{"id":"123456789","type":"function","function":{"name":"probe","arguments":{"depth":1}}}]}`)},
			{Role: "tool", Content: "!", Extra: json.RawMessage(`{"tool_call_id":"123456789"}`)},
		},
	})
	switch {
	case regexp.MustCompile(`<tool_call>\s*\{`).MatchString(text):
		return reply.Tagged
	case regexp.MustCompile(`"name":\s*"probe",\s*"parameters":\s*\{\s*"depth"`).MatchString(text):
		return reply.Bare
	}
	return reply.NoCalls
}

// inspect learns what the template will do with a request. It refuses tools that
// the model would never see, and says whether the reply begins with reasoning.
func (d dialect) inspect(ctx context.Context, r *chatRequest) (reply.Thinking, error) {
	if r.auto {
		if err := d.checkToolsShow(ctx, r.chat); err != nil {
			return 0, err
		}
	}
	return d.thinking(ctx, r.chat)
}

// checkToolsShow fails if the template leaves the tools out of a conversation that
// begins as chat does. Some print them only within a system message.
func (d dialect) checkToolsShow(ctx context.Context, chat host.Chat) error {
	probe := host.Chat{Messages: []host.Message{{Role: "user", Content: "?"}}, Tools: json.RawMessage(probeTools), TemplateArgs: chat.TemplateArgs}
	if chat.Messages[0].Role == "system" {
		probe.Messages = append([]host.Message{{Role: "system", Content: "!"}}, probe.Messages...)
	}
	text, err := d.render(ctx, probe)
	if text == "" || strings.Contains(text, "probe") {
		return err
	}
	return newError(http.StatusBadRequest, "tools", `tools cannot be used with tool_choice "auto": the chat template does not show them to the model. `+
		"Force a call with tool_choice, or start the server with a --chat-template that prints tools")
}

// thinking says whether the reply to a conversation begins with reasoning.
func (d dialect) thinking(ctx context.Context, chat host.Chat) (reply.Thinking, error) {
	if d.reasoning == "" {
		return reply.DoesNotThink, nil
	}
	if chat.ContinueFinalMessage {
		begun := chat.Messages[len(chat.Messages)-1].Content
		if strings.LastIndex(begun, reply.ThinkOpen) > strings.LastIndex(begun, reply.ThinkClose) {
			return reply.Thinks, nil
		}
		return reply.DoesNotThink, nil
	}
	opening, err := d.opening(ctx, chat)
	switch {
	case strings.HasSuffix(opening, reply.ThinkClose):
		return reply.DoesNotThink, nil
	case strings.HasSuffix(opening, reply.ThinkOpen), d.reasoning == deepSeekR1:
		return reply.Thinks, err
	}
	return reply.MayThink, err
}

// forConstraint decides beforehand what a constraint cannot leave to the model. One
// that waited for thinking that never came would never apply.
func (d dialect) forConstraint(thinking reply.Thinking) reply.Thinking {
	switch {
	case thinking != reply.MayThink:
		return thinking
	case d.hybrid:
		return reply.Thinks
	}
	return reply.DoesNotThink
}

// opening returns a prompt that ends as chat's does. The conversation itself is
// left out: it may be far too long, which only the engine finds out cheaply.
func (d dialect) opening(ctx context.Context, chat host.Chat) (string, error) {
	text, err := d.render(ctx, host.Chat{
		Messages:     []host.Message{{Role: "user", Content: "?"}},
		TemplateArgs: chat.TemplateArgs, NoGenerationPrompt: chat.NoGenerationPrompt,
	})
	return strings.TrimSpace(text), err
}

// render returns "" if the template fails, which a real request then reports. Its
// errors are those of the request's context and budget.
func (d dialect) render(ctx context.Context, chat host.Chat) (string, error) {
	text, err := d.engine.RenderChat(ctx, chat)
	if _, wrong := errors.AsType[*host.RequestError](err); wrong {
		return "", nil
	}
	return text, err
}
