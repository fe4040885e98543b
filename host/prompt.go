package host

import (
	"context"
	"encoding/json"
)

// Prompt is what the model continues: a [Text], [RawText], [Tokens] or [Chat].
type Prompt interface {
	// encode returns the prompt's tokens. If there are more than the encoding
	// allows, it may stop early and report that they are incomplete.
	encode(ctx context.Context, e encoding) (tokens []int32, complete bool, err error)
	// size returns the bytes of a text that is about as much work to encode.
	size() int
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
	// Role is "system", "user", "assistant", "tool", or another that the template takes.
	Role    string
	Content string
	// Extra is a JSON object of the message's other members, such as
	// "tool_calls". The template sees them in this order.
	Extra json.RawMessage
}

func (t Text) size() int    { return len(t) }
func (t RawText) size() int { return len(t) }
func (t Tokens) size() int  { return len(t) / 4 }

func (c Chat) size() int {
	const messageBytes = 128 // A template's work on an empty message is like this much text.
	n := len(c.Tools) + len(c.TemplateArgs)
	for _, m := range c.Messages {
		n += messageBytes + len(m.Content) + len(m.Extra)
	}
	return n
}
