// Package chat renders a checkpoint's Jinja chat template to the bytes that
// transformers' apply_chat_template gives.
//
// A template is not trusted, and the Jinja library has no limits and departs
// from jinja2 in whitespace, scoping and operators. So Parse rewrites the
// source: the library keeps control flow, variables and macros, and whatever
// reads or builds a value becomes a call to a renderer, which follows Python
// and pays for the work from a budget.
package chat

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/ardanlabs/jinja"
)

// ErrNoTemplate is wrapped by Load when a checkpoint has no chat template.
var ErrNoTemplate = errors.New("the model has no chat template")

// Template is a parsed chat template. It is safe for concurrent use.
type Template struct {
	standard      *jinja.Template // nil if the checkpoint has only toolUse
	toolUse       *jinja.Template // nil unless the checkpoint has one apart
	specialTokens map[string]string
	baseBudget    int
	now           func() time.Time
}

// Input is a conversation to render. The order of JSON keys is kept.
type Input struct {
	// Messages is an array of at least one object. As in transformers, a key
	// whose value is null is dropped, and "reasoning" or "thinking" also sets
	// "reasoning_content".
	Messages json.RawMessage
	// Tools is an array. Empty, null and [] all mean none.
	Tools json.RawMessage
	// Kwargs is an object of further variables, such as enable_thinking. It
	// cannot replace the other fields.
	Kwargs json.RawMessage
	// AddGenerationPrompt opens an assistant turn; ContinueFinalMessage instead
	// ends the prompt inside the last message.
	AddGenerationPrompt, ContinueFinalMessage bool
}

// Parse parses a template. It sees specialTokens, such as "bos_token", as variables.
func Parse(source string, specialTokens map[string]string) (*Template, error) {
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
	rewritten, err := rewrite(source)
	if err != nil {
		return nil, err
	}
	return jinja.Compile(rewritten)
}

// Render returns the prompt for a conversation. It fails if the input is
// malformed, if the template raises an exception, or if the template does far
// more work than an input of that size can need, or when ctx ends.
func (t *Template) Render(ctx context.Context, in Input) (string, error) {
	conversation, err := readConversation(in)
	if err != nil {
		return "", err
	}
	compiled := t.standard
	if t.toolUse != nil && !conversation.tools.IsNone() {
		compiled = t.toolUse
	}
	if compiled == nil {
		return "", errors.New("the model's only chat template is for tool use; send tools with the messages")
	}

	inputSize := len(in.Messages) + len(in.Tools) + len(in.Kwargs)
	r := &renderer{ctx: ctx, budget: t.baseBudget + budgetPerInputByte*inputSize, now: t.now}
	variables := r.globals()
	for name, token := range t.specialTokens {
		variables[name] = jinja.NewString(token)
	}
	conversation.bind(variables)
	r.bindPrimitives(variables)

	prompt, err := execute(compiled, variables)
	if err != nil {
		return "", fmt.Errorf("chat template: %w", err)
	}
	if in.ContinueFinalMessage {
		return conversation.cutAfterFinalMessage(prompt)
	}
	return prompt, nil
}

func execute(compiled *jinja.Template, variables map[string]value) (_ string, err error) {
	defer recoverAsError(&err)
	return compiled.RenderValues(variables)
}

func recoverAsError(err *error) {
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("the template engine failed: %v", cause)
	}
}
