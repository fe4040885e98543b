package host

import (
	"context"
	"encoding/json"
	"strings"

	"github.com/belay-engine/belay/host/internal/chat"
	"github.com/belay-engine/belay/host/internal/media"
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
	// Parts is more content, which follows Content. The template sees a newline
	// between two texts.
	Parts []ContentPart
	// Extra is a JSON object of the message's other members, such as
	// "tool_calls". The template sees them in this order.
	Extra json.RawMessage
}

// ContentPart is a text or an image in a [Message]. If both are set, the image comes first.
type ContentPart struct {
	Text  string
	Image *Image
}

// MaxImageBytes bounds the file of an [Image].
const MaxImageBytes = media.MaxBytes

// Image is a PNG, JPEG, WebP or GIF file. Only one of its fields is set.
type Image struct {
	// Data is the file itself. It must not change during the call that takes it.
	Data []byte
	// URL is a data URL, or an http, https or file URL that [ImageConfig] allows.
	URL string
}

// forTemplate gives the content as a list if it has an image, or if the template needs one.
func (m Message) forTemplate(needsParts bool) chat.Message {
	var parts []chat.Part
	var texts []string
	endText := func() {
		if len(texts) > 0 {
			parts, texts = append(parts, chat.Part{Text: strings.Join(texts, "\n")}), nil
		}
	}
	if m.Content != "" || len(m.Parts) == 0 {
		texts = []string{m.Content}
	}
	for _, part := range m.Parts {
		if part.Image != nil {
			endText()
			parts = append(parts, chat.Part{Image: true})
		}
		if part.Image == nil || part.Text != "" {
			texts = append(texts, part.Text)
		}
	}
	if len(parts) == 0 && !needsParts {
		return chat.Message{Role: m.Role, Content: strings.Join(texts, "\n"), Extra: m.Extra}
	}
	endText()
	return chat.Message{Role: m.Role, Parts: parts, Extra: m.Extra}
}

func (t Text) size() int    { return len(t) }
func (t RawText) size() int { return len(t) }
func (t Tokens) size() int  { return len(t) / 4 }

func (c Chat) size() int {
	const messageBytes = 128 // A template's work on an empty message is like this much text.
	n := len(c.Tools) + len(c.TemplateArgs)
	for _, m := range c.Messages {
		n += messageBytes + len(m.Content) + len(m.Extra)
		for _, part := range m.Parts {
			n += messageBytes + len(part.Text)
		}
	}
	return n
}
