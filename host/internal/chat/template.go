// Package chat renders a checkpoint's Jinja chat template to the text that
// transformers' apply_chat_template gives.
//
// The Jinja library parses and runs the template. A template is not trusted, and
// the library has no limits, so Parse first replaces the tokens of operators, calls
// and filters with calls to hooks. A hook checks the types as Python would, pays
// for the work from a budget, and then leaves what it can to the library.
package chat

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/ardanlabs/jinja"

	"github.com/belay-engine/belay/host/internal/literal"
)

// ErrNoTemplate is wrapped by Load when a checkpoint has no chat template.
var ErrNoTemplate = errors.New("the model has no chat template")

// Template is a parsed chat template. It is safe for concurrent use.
type Template struct {
	standard      *jinja.Template // nil if the checkpoint has only toolUse
	toolUse       *jinja.Template // nil unless the checkpoint has one apart
	expressions   sync.Map        // of the small templates that hooks have compiled, by source
	specialTokens map[string]string
	baseBudget    int
	now           func() time.Time
}

// Message is one turn of a conversation. Extra is a JSON object of its other
// members. As in transformers, a member whose value is null is dropped, and
// "reasoning" or "thinking" also sets "reasoning_content".
type Message struct {
	Role, Content string
	// Parts, if there are any, are the content instead. The template gets them as a list.
	Parts []Part
	Extra json.RawMessage
}

// Part is a text, or else the place of an image.
type Part struct {
	Text  string
	Image bool
}

// Input is a conversation to render. The order of JSON keys is kept.
type Input struct {
	Messages []Message
	// Tools is an array; empty, null and [] all mean none. Kwargs is an object of
	// further variables, which cannot replace the other fields.
	Tools, Kwargs json.RawMessage
	// AddGenerationPrompt opens an assistant turn; ContinueFinalMessage instead
	// ends the prompt inside the last message.
	AddGenerationPrompt, ContinueFinalMessage bool
	// Marker, if set, marks all the text above. The caller unmarks the result.
	Marker *literal.Marker
	// Slow, if set, is called before the work passes [QuickBudget]. An error ends the render.
	Slow func() error
}

// Parse parses a template. It sees specialTokens, such as "bos_token", as variables.
func Parse(source string, specialTokens map[string]string) (*Template, error) {
	if source == DeepSeekV32 {
		source = deepSeekV32Source
	}
	t := newTemplate(specialTokens)
	var err error
	if t.standard, err = compile(source); err != nil {
		return nil, fmt.Errorf("chat template: %w", err)
	}
	return t, nil
}

func newTemplate(specialTokens map[string]string) *Template {
	return &Template{specialTokens: maps.Clone(specialTokens), baseBudget: baseBudget, now: time.Now}
}

func compile(source string) (_ *jinja.Template, err error) {
	defer recoverAsError(&err)
	if source, err = instrument(source); err != nil {
		return nil, err
	}
	return jinja.Compile(source)
}

// Render returns the prompt for a conversation. It fails if the input is
// malformed, if the template raises an exception, if the template does far more
// work than an input of that size can need, or when ctx ends.
func (t *Template) Render(ctx context.Context, in Input) (prompt string, err error) {
	defer recoverAsError(&err)
	r := &renderer{
		Template: t, ctx: ctx, marker: in.Marker, slow: in.Slow, budget: t.baseBudget,
		namespaces: map[*jinja.Dict]bool{}, keys: map[dictKey]value{}, textTails: map[int]*strings.Builder{}, listTails: map[*value]int{},
	}
	variables, compiled, finalText := r.readConversation(in), t.standard, ""
	r.budget = min(r.budget+budgetPerMessage*len(in.Messages), maxBudget)
	if t.toolUse != nil && !variables["tools"].IsNone() {
		compiled = t.toolUse
	} else if compiled == nil {
		r.fail("the model's only chat template is for tool use; send tools with the messages")
	}
	if in.ContinueFinalMessage && r.err == nil {
		finalText = r.tagFinalMessage(variables["messages"].AsList().Get(len(in.Messages) - 1).AsDict())
	}
	if r.err != nil {
		return "", r.err
	}
	maps.Copy(variables, r.hooks())
	if prompt, err = compiled.RenderValues(variables); err != nil {
		return "", fmt.Errorf("chat template: %w", err)
	} else if in.ContinueFinalMessage {
		return r.cutAfterFinalMessage(prompt, finalText)
	}
	return prompt, nil
}

// NeedsParts reports whether the template shows texts that are given as Parts, where
// it would drop or refuse the same given as Content.
func (t *Template) NeedsParts() bool {
	const text = "probe of the content"
	shown := func(m Message) (n int) {
		for _, roles := range [][]string{{"user"}, {"system", "user", "assistant", "user"}} {
			var in Input
			for _, m.Role = range roles {
				in.Messages = append(in.Messages, m)
			}
			prompt, _ := t.Render(context.Background(), in) // A failure shows nothing.
			n += strings.Count(prompt, text)
		}
		return n
	}
	return shown(Message{Parts: []Part{{Text: text}}}) > shown(Message{Content: text})
}

func recoverAsError(err *error) {
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("the template engine failed: %v", cause)
	}
}
