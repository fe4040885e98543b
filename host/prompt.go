package host

import (
	"context"
	"encoding/json"
	"errors"
	"slices"

	"github.com/belay-engine/belay/host/internal/budget"
	"github.com/belay-engine/belay/host/internal/chat"
	"github.com/belay-engine/belay/host/internal/tokenizer"
)

// Prompt is what the model continues: a [Text], [RawText], [Tokens] or [Chat].
type Prompt interface {
	// encode returns the prompt's tokens. If limit is positive and there are
	// more than that, it may stop early and report that they are incomplete.
	encode(ctx context.Context, m *textModel, limit int) (tokens []int32, complete bool, err error)
}

// Text is a prompt to which the tokenizer adds its usual tokens, such as BOS.
type Text string

// RawText is a prompt that is tokenized with nothing added.
type RawText string

// Tokens is a prompt of token ids, used as they are.
type Tokens []int32

// Chat is a conversation, which the checkpoint's chat template turns into text.
// Only the template writes special tokens: where the conversation spells one, it
// stays text, unless [Config.AllowSpecialTokensInMessages] is set.
type Chat struct {
	Messages []Message
	// Tools is a JSON array of tool definitions, in OpenAI's form.
	Tools json.RawMessage
	// TemplateArgs is a JSON object of further variables for the template,
	// such as {"enable_thinking": false}.
	TemplateArgs json.RawMessage
	// NoGenerationPrompt leaves out the opening of the assistant's turn.
	NoGenerationPrompt bool
	// ContinueFinalMessage leaves the last message open for the model to go on
	// with, in place of a new turn.
	ContinueFinalMessage bool
	// AddSpecialTokens has the tokenizer add BOS and the like. Most templates
	// write those themselves.
	AddSpecialTokens bool
}

// Message is one turn of a [Chat].
type Message struct {
	// Role is "system", "user", "assistant" or "tool".
	Role    string
	Content string
	// Extra is a JSON object of the message's other members, such as
	// "tool_calls". The template sees them in this order.
	Extra json.RawMessage
}

// Tokenize returns the tokens that the model would see for a prompt, however long.
func (e *Engine) Tokenize(prompt Prompt) ([]int32, error) {
	return e.TokenizeContext(context.Background(), prompt)
}

// TokenizeContext is like [Engine.Tokenize], but returns the context's error as
// soon as ctx ends.
func (e *Engine) TokenizeContext(ctx context.Context, prompt Prompt) ([]int32, error) {
	if prompt == nil {
		return nil, badRequest("prompt", "the request has no prompt")
	}
	turn, err := budget.FromContext(ctx).Turn(ctx, budget.TextCost(promptBytes(prompt)))
	if err != nil {
		return nil, err
	}
	defer turn.End()
	tokens, _, err := prompt.encode(ctx, e.text, 0)
	return tokens, err
}

// RenderChat returns the text that the chat template makes of a conversation.
// The text does not show which spellings of special tokens came from the
// messages, so generate from the Chat itself, not from this text.
func (e *Engine) RenderChat(ctx context.Context, c Chat) (string, error) {
	text, _, err := c.render(ctx, e.text)
	return text, err
}

// Detokenize returns the text of tokens, special ones included.
func (e *Engine) Detokenize(tokens []int32) (string, error) {
	if err := e.checkTokens("tokens", tokens); err != nil {
		return "", err
	}
	return e.text.tokenizer.Decode(tokens, false), nil
}

// TokenBytes returns what a token adds in the middle of a text, which may be
// part of a character.
func (e *Engine) TokenBytes(token int32) []byte {
	return slices.Clone(e.text.tokenizer.TokenBytes(token))
}

func (t Text) encode(ctx context.Context, m *textModel, limit int) ([]int32, bool, error) {
	return m.encode(ctx, string(t), tokenizer.EncodeOptions{AddSpecial: true, MaxTokens: limit})
}

func (t RawText) encode(ctx context.Context, m *textModel, limit int) ([]int32, bool, error) {
	return m.encode(ctx, string(t), tokenizer.EncodeOptions{MaxTokens: limit})
}

func (t Tokens) encode(context.Context, *textModel, int) ([]int32, bool, error) {
	return slices.Clone([]int32(t)), true, nil
}

func (c Chat) encode(ctx context.Context, m *textModel, limit int) ([]int32, bool, error) {
	text, spans, err := c.render(ctx, m)
	if err != nil {
		return nil, false, err
	}
	return m.encode(ctx, text, tokenizer.EncodeOptions{AddSpecial: c.AddSpecialTokens, MaxTokens: limit, Literal: spans})
}

// errTextTooLong is the error of a text that passes [maxTextBytes].
var errTextTooLong = errors.New("the text is too long")

// maxTextBytes bounds a text that may have limit tokens. Counting tokens does not
// bound the work: megabytes of spaces are few tokens, and take seconds to merge.
func maxTextBytes(limit int) int { return max(1<<20, 8*limit) }

// encode tokenizes a prompt's text, until ctx ends.
func (m *textModel) encode(ctx context.Context, text string, options tokenizer.EncodeOptions) ([]int32, bool, error) {
	if options.MaxTokens > 0 && len(text) > maxTextBytes(options.MaxTokens) {
		return nil, false, errTextTooLong
	}
	options.Stop = ctx.Done()
	tokens, complete := m.tokenizer.EncodeLimit(text, options)
	return tokens, complete, ctx.Err()
}

// render returns the chat's text, and the spans of it that must not become
// special tokens.
func (c Chat) render(ctx context.Context, m *textModel) (string, []tokenizer.Span, error) {
	if m.template == nil {
		return "", nil, badRequest("messages", "this model cannot chat: %v", m.templateErr)
	}
	marker := m.guard.NewMarker()
	messages := make([]chat.Message, len(c.Messages))
	for i, message := range c.Messages {
		messages[i] = chat.Message{Role: message.Role, Content: message.Content, Extra: message.Extra}
	}
	text, err := m.template.Render(ctx, chat.Input{
		Messages: messages, Tools: c.Tools, Kwargs: c.TemplateArgs, Marker: marker,
		AddGenerationPrompt:  !c.NoGenerationPrompt && !c.ContinueFinalMessage,
		ContinueFinalMessage: c.ContinueFinalMessage,
	})
	if ctx.Err() != nil {
		return "", nil, ctx.Err()
	}
	if err != nil {
		return "", nil, badRequest("messages", "%v", err)
	}
	text, spans := marker.Unmark(text)
	return text, spans, nil
}
