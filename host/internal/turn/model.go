package turn

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/belay-engine/belay/host"
)

// Config holds the server's settings for conversations. Errors name a field by its flag.
type Config struct {
	// ToolCallParser and ReasoningParser each name a dialect. By default it is the
	// one that the chat template is recognised by, if any.
	ToolCallParser, ReasoningParser string
	// TemplateArgs, if set, is a JSON object of default variables for the chat template.
	TemplateArgs string
}

// Validate returns the error that [NewModel] would, without needing an engine.
func (c Config) Validate() error {
	_, err := c.model("")
	return err
}

// model resolves the settings, given what the template makes of the probe.
func (c Config) model(probe string) (m *Model, err error) {
	m = &Model{}
	if m.calls, err = choose(callDialects(), "--tool-call-parser", c.ToolCallParser, probe); err != nil {
		return nil, err
	}
	if m.reasoning, err = choose(reasoningDialects(), "--reasoning-parser", c.ReasoningParser, probe); err != nil {
		return nil, err
	}
	if d := harmony(); m.calls.answerHeader != m.reasoning.answerHeader {
		// One reader tells its messages apart, so it serves for both or for neither.
		if m.calls.answerHeader == "" && c.ToolCallParser != "" || m.reasoning.answerHeader == "" && c.ReasoningParser != "" {
			return nil, errors.New("gpt-oss's parsers work only together: set --tool-call-parser and --reasoning-parser both to gpt-oss's, or both to others")
		}
		m.calls, m.reasoning = d, d
	}
	m.reasons = m.reasoning.thinksUnasked || m.reasoning.answerHeader != "" || m.reasoning.shownIn(probe)
	if c.TemplateArgs != "" && json.Unmarshal([]byte(c.TemplateArgs), &m.templateArgs) != nil {
		return nil, fmt.Errorf("--default-chat-template-kwargs must be a JSON object, not %s", c.TemplateArgs)
	}
	return m, nil
}

// Model is an engine's model, with the way in which it writes tool calls and
// reasoning. What the settings leave open, it learns by rendering small
// conversations. It is safe for concurrent use.
type Model struct {
	engine       *host.Engine
	templateArgs TemplateArgs
	// Either dialect is zero if the model has none.
	calls, reasoning dialect
	habits           habits
	// reasons means that the template, or the dialect itself, says that the model reasons.
	reasons bool
	// anyOrder means that the template shows system and user messages wherever they stand.
	anyOrder bool
}

// NewModel returns the model of an engine.
func NewModel(engine *host.Engine, cfg Config) (*Model, error) {
	habits := probeEngine(engine)
	m, err := cfg.model(habits.text)
	if err != nil {
		return nil, err
	}
	m.engine, m.habits, m.anyOrder = engine, habits, takesAnyOrder(engine)
	return m, nil
}

// ReadsReasoning reports whether the tags round the model's reasoning are known.
func (m *Model) ReadsReasoning() bool { return m.reasoning.close != "" }

// checkToolsShow fails if the template leaves the tools out of a conversation that
// begins as chat does. Some print them only within a system message.
func (m *Model) checkToolsShow(ctx context.Context, chat host.Chat) error {
	probe := host.Chat{Messages: []host.Message{{Role: User, Content: "?"}}, Tools: json.RawMessage(probeTools), TemplateArgs: chat.TemplateArgs}
	if len(chat.Messages) > 0 && chat.Messages[0].Role == System {
		probe.Messages = append([]host.Message{{Role: System, Content: "!"}}, probe.Messages...)
	}
	text, err := render(ctx, m.engine, probe)
	if text == "" || strings.Contains(text, "probe") {
		return err
	}
	return refuse("tools", `cannot be used with tool_choice "auto": the chat template does not show them to the model. `+
		"Force a call with tool_choice, or start the server with a --chat-template that prints tools")
}

// thinking says whether the reply to a conversation begins with reasoning.
func (m *Model) thinking(ctx context.Context, chat host.Chat) (thinking, error) {
	d := m.reasoning
	if d.readReasoning == nil || len(chat.Messages) == 0 {
		return doesNotThink, nil
	}
	if chat.ContinueFinalMessage {
		last := chat.Messages[len(chat.Messages)-1]
		begun := last.Content + Message{Content: last.Parts}.Text()
		if strings.LastIndex(begun, d.open) > strings.LastIndex(begun, d.close) {
			return thinks, nil
		}
		return doesNotThink, nil
	}
	opening, err := m.opening(ctx, chat)
	switch {
	case d.answerHeader != "": // Every reply says what it begins with.
	case strings.HasSuffix(opening, d.close):
		return doesNotThink, nil
	case strings.HasSuffix(opening, d.open):
		return thinks, err
	}
	return mayThink, err
}

// undecided says whether a reply begins with reasoning if the prompt leaves that open.
// A constraint cannot wait for the end of reasoning that may not have begun, and offers
// it only to a model that is known to reason.
func (m *Model) undecided(constrained bool) thinking {
	switch d := m.reasoning; {
	case d.thinksUnasked && !constrained:
		return thinks
	case constrained && !m.reasons:
		return doesNotThink
	}
	return mayThink
}

// opening returns a prompt that ends as chat's does. The conversation itself is
// left out: it may be far too long, which only the engine finds out cheaply.
func (m *Model) opening(ctx context.Context, chat host.Chat) (string, error) {
	text, err := render(ctx, m.engine, host.Chat{
		Messages:     []host.Message{{Role: User, Content: "?"}},
		TemplateArgs: chat.TemplateArgs, NoGenerationPrompt: chat.NoGenerationPrompt,
	})
	return strings.TrimSpace(text), err
}

// render returns "" if the template fails, which a real request then reports. Its
// errors are those of the request's context and budget.
func render(ctx context.Context, engine *host.Engine, chat host.Chat) (string, error) {
	text, err := engine.RenderChat(ctx, chat)
	if _, wrong := errors.AsType[*host.RequestError](err); wrong {
		return "", nil
	}
	return text, err
}
