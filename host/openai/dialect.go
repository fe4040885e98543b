package openai

import (
	"encoding/json"
	"regexp"
	"strings"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/openai/internal/reply"
)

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
	d.hybrid = strings.HasSuffix(d.opening(host.Chat{TemplateArgs: json.RawMessage(`{"enable_thinking":false}`)}), reply.ThinkClose)
	return d
}

func (d dialect) detectCalls() reply.CallFormat {
	text := d.render(host.Chat{
		Tools: json.RawMessage(`[{"type":"function","function":{"name":"probe","description":"A probe.",` +
			`"parameters":{"type":"object","properties":{"depth":{"type":"integer","description":"How deep."}},"required":["depth"]}}}]`),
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

// thinking says whether the reply to a conversation begins with reasoning.
func (d dialect) thinking(chat host.Chat) reply.Thinking {
	if d.reasoning == "" {
		return reply.DoesNotThink
	}
	if chat.ContinueFinalMessage {
		begun := chat.Messages[len(chat.Messages)-1].Content
		if strings.LastIndex(begun, reply.ThinkOpen) > strings.LastIndex(begun, reply.ThinkClose) {
			return reply.Thinks
		}
		return reply.DoesNotThink
	}
	switch opening := d.opening(chat); {
	case strings.HasSuffix(opening, reply.ThinkClose):
		return reply.DoesNotThink
	case strings.HasSuffix(opening, reply.ThinkOpen), d.reasoning == deepSeekR1:
		return reply.Thinks
	}
	return reply.MayThink
}

// settle decides beforehand what a constraint cannot leave to the model. One
// that waited for thinking that never came would never apply.
func (d dialect) settle(thinking reply.Thinking) reply.Thinking {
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
func (d dialect) opening(chat host.Chat) string {
	return strings.TrimSpace(d.render(host.Chat{
		Messages:     []host.Message{{Role: "user", Content: "?"}},
		TemplateArgs: chat.TemplateArgs, NoGenerationPrompt: chat.NoGenerationPrompt,
	}))
}

// render returns "" if the template fails, which a real request then reports.
func (d dialect) render(chat host.Chat) string {
	tokens, err := d.engine.Tokenize(chat)
	if err != nil {
		return ""
	}
	text, _ := d.engine.Detokenize(tokens)
	return text
}
