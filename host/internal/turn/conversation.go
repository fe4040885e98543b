// Package turn runs one turn of a conversation, whatever API it came through. A
// [Request] goes in, and the model's reply comes out as [Event]s.
//
// The package knows nothing of HTTP. A request that cannot be served gives a
// [host.RequestError], which names the field as the chat completions API does.
package turn

import (
	"context"
	"encoding/json"
	"encoding/json/jsontext"
	jsonv2 "encoding/json/v2"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/budget"
)

// Conversation is what the chat template sees.
type Conversation struct {
	Messages []Message
	Tools    []Tool
	// ReasoningEffort, if set, also switches thinking on, or off if it is "none".
	ReasoningEffort string
	// TemplateArgs takes precedence over ReasoningEffort and the server's defaults.
	TemplateArgs TemplateArgs
	// These three are those of [host.Chat].
	NoGenerationPrompt, ContinueFinalMessage, AddSpecialTokens bool
	// answerSchema, if set, is told to the model. [Request.Shown] sets it.
	answerSchema json.RawMessage
}

// TemplateArgs holds variables for the chat template.
type TemplateArgs map[string]json.RawMessage

// The roles that every template knows.
const (
	System     = "system"
	User       = "user"
	Assistant  = "assistant"
	ToolResult = "tool"
)

// Message is one message of a conversation.
type Message struct {
	Role, Name string
	Content    []Part
	// Reasoning and Calls belong to an assistant's message.
	Reasoning string
	Calls     []Call
	// CallID names the call that a tool's result answers.
	CallID string
}

// Part is a part of a message's content. The template sees a newline between two texts.
type Part = host.ContentPart

// IsEmpty reports whether a part is a text with nothing in it.
func IsEmpty(p Part) bool { return p.Text == "" && p.Image == nil }

func isImage(p Part) bool { return p.Image != nil }

// Call is a call of a tool.
type Call struct {
	ID, Name string
	// Arguments is a JSON object, unless the call is broken. In a conversation, ""
	// stands for an empty one.
	Arguments string
}

// Tool is a function that the model may call.
type Tool struct {
	Name, Description string
	// Parameters is the JSON schema of the arguments, or "" if there are none.
	Parameters string
	// Strict holds the arguments to Parameters even when the model is free to call or not.
	Strict bool
	// Definition, if set, is the tool in OpenAI's form as the client wrote it. The
	// template then sees its keys in their order, with any that are unknown here.
	Definition string
}

// Chat returns the prompt of a conversation, for the engine to tokenize or continue.
func (m *Model) Chat(ctx context.Context, c Conversation) (host.Chat, error) {
	account := budget.FromContext(ctx)
	text, structure := c.size()
	// Empty parts take several times the memory of their JSON, and may wait long for a turn.
	if err := account.Hold(int64(structure), "its messages"); err != nil {
		return host.Chat{}, err
	}
	defer account.Release(int64(structure))
	work, err := account.Turn(ctx, budget.TextCost(text+structure/8))
	if err != nil {
		return host.Chat{}, err
	}
	defer work.End()
	c = m.adapt(c)
	chat := host.Chat{
		Messages:           make([]host.Message, len(c.Messages)),
		NoGenerationPrompt: c.NoGenerationPrompt, ContinueFinalMessage: c.ContinueFinalMessage, AddSpecialTokens: c.AddSpecialTokens,
	}
	for i, message := range c.Messages {
		if chat.Messages[i], err = message.forTemplate(m.habits.arguments); err != nil {
			return host.Chat{}, err
		}
	}
	if chat.Tools, err = toolsForTemplate(c.Tools); err != nil {
		return host.Chat{}, err
	}
	chat.TemplateArgs, err = m.argsFor(c)
	return chat, err
}

// adapt returns a conversation as the model and its template expect it.
func (m *Model) adapt(c Conversation) Conversation {
	if c.answerSchema != nil {
		c.Messages = withSchema(c.Messages, c.answerSchema)
	}
	if m.calls.callID != nil {
		c.Messages = renumberCalls(c.Messages, m.calls.callID)
	} else if m.habits.shortIDs {
		c.Messages = renumberCalls(c.Messages, nineCharacters)
	}
	if m.habits.hidesCalls && m.calls.spellCalls != nil {
		c.Messages = callsAsContent(c.Messages, m.calls.spellCalls)
	}
	if m.calls.adapt != nil {
		return m.calls.adapt(c)
	}
	return c
}

// size returns the bytes of a conversation's texts, and about those of the lists that hold them.
func (c Conversation) size() (text, structure int) {
	const itemBytes, partBytes = 128, 24
	text, structure = len(c.answerSchema), itemBytes*(len(c.Messages)+len(c.Tools))
	for _, m := range c.Messages {
		text += len(m.Name) + len(m.Reasoning) + len(m.CallID)
		structure += partBytes*cap(m.Content) + itemBytes*len(m.Calls)
		for _, part := range m.Content {
			text += len(part.Text)
		}
		for _, call := range m.Calls {
			text += len(call.ID) + len(call.Name) + len(call.Arguments)
		}
	}
	for _, t := range c.Tools {
		text += max(len(t.Definition), len(t.Description)+len(t.Parameters))
	}
	for name, value := range c.TemplateArgs {
		text += len(name) + len(value)
	}
	return text, structure
}

func (m *Model) argsFor(c Conversation) (json.RawMessage, error) {
	effort := TemplateArgs{}
	if c.ReasoningEffort != "" {
		effort["reasoning_effort"], _ = json.Marshal(c.ReasoningEffort) // Every string has a JSON form.
		effort["enable_thinking"] = strconv.AppendBool(nil, c.ReasoningEffort != "none")
	}
	args := TemplateArgs{}
	for _, layer := range []TemplateArgs{m.templateArgs, effort, c.TemplateArgs} {
		if on, set := layer["enable_thinking"]; set && m.habits.ownSwitch {
			args["thinking"] = on
		}
		maps.Copy(args, layer)
	}
	if len(args) == 0 {
		return nil, nil
	}
	return marshal("chat_template_kwargs", args)
}

// function is a tool or a call of one, as templates expect it.
type function struct {
	ID       string `json:"id,omitempty"`
	Type     string `json:"type"`
	Function struct {
		Name        string          `json:"name"`
		Description string          `json:"description,omitempty"`
		Parameters  json.RawMessage `json:"parameters,omitempty"`
		Arguments   json.RawMessage `json:"arguments,omitempty"`
	} `json:"function"`
}

// Text returns the message's content without its images.
func (m Message) Text() string {
	texts := make([]string, 0, len(m.Content))
	for _, part := range m.Content {
		if !isImage(part) {
			texts = append(texts, part.Text)
		}
	}
	return strings.Join(texts, "\n")
}

func (m Message) forTemplate(form argumentForm) (_ host.Message, err error) {
	calls := make([]function, len(m.Calls))
	for i, call := range m.Calls {
		calls[i] = function{ID: call.ID, Type: "function"}
		calls[i].Function.Name = call.Name
		if calls[i].Function.Arguments, err = form.encode(call.Arguments); err != nil {
			return host.Message{}, err
		}
	}
	extra, err := marshal("messages", struct {
		Name      string     `json:"name,omitempty"`
		CallID    string     `json:"tool_call_id,omitempty"`
		Reasoning string     `json:"reasoning_content,omitempty"`
		Calls     []function `json:"tool_calls,omitempty"`
	}{m.Name, m.CallID, m.Reasoning, calls})
	if slices.ContainsFunc(m.Content, isImage) {
		return host.Message{Role: m.Role, Parts: m.Content, Extra: extra}, err
	}
	return host.Message{Role: m.Role, Content: m.Text(), Extra: extra}, err
}

func toolsForTemplate(tools []Tool) (json.RawMessage, error) {
	if len(tools) == 0 {
		return nil, nil
	}
	list := json.RawMessage("[")
	for _, t := range tools {
		if list = append(list, t.Definition...); t.Definition == "" {
			f := function{Type: "function"}
			f.Function.Name, f.Function.Description, f.Function.Parameters = t.Name, t.Description, json.RawMessage(t.Parameters)
			built, err := marshal("tools", f)
			if err != nil {
				return nil, err
			}
			list = append(list, built...)
		}
		list = append(list, ',')
	}
	list[len(list)-1] = ']'
	return list, nil
}

// marshal returns the JSON of something that was built from a request's field.
func marshal(field string, built any) (json.RawMessage, error) {
	// Escaping HTML would make a text of "<" six times as long.
	data, err := jsonv2.Marshal(built, json.DefaultOptionsV1(), jsontext.EscapeForHTML(false))
	if err != nil {
		return nil, refuse(field, "is not valid: %v", err)
	}
	return data, nil
}

// refuse returns a request's error, in words that follow the field's name.
func refuse(field, format string, args ...any) error {
	return &host.RequestError{Field: field, Message: field + " " + fmt.Sprintf(format, args...)}
}
