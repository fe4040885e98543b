package host

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/belay-engine/belay/host/internal/budget"
	"github.com/belay-engine/belay/host/internal/chat"
	"github.com/belay-engine/belay/host/internal/tokenizer"
)

const (
	// maxTokenizeBytes bounds a text that is only tokenized, unless a prompt may be longer.
	maxTokenizeBytes = 5 << 20
	// slowRender is about how long a render takes that is not a quick one.
	slowRender = 500 * time.Millisecond
)

// errTextTooLong is the error of a text that has more bytes than its encoding allows.
var errTextTooLong = errors.New("the text is too long")

func errNoPrompt() error { return badRequest("prompt", "the request has no prompt") }

// Tokenize returns the tokens that the model would see for a prompt, however long.
// Of an image it reads only the header.
func (e *Engine) Tokenize(prompt Prompt) ([]int32, error) {
	return e.tokenize(context.Background(), prompt, 0)
}

// TokenizeContext is like [Engine.Tokenize], but for a server: it returns the
// context's error as soon as ctx ends, and refuses a text that is longer than both
// 5 MiB and any that the model could take.
func (e *Engine) TokenizeContext(ctx context.Context, prompt Prompt) ([]int32, error) {
	return e.tokenize(ctx, prompt, max(maxTokenizeBytes, e.maxTextBytes()))
}

func (e *Engine) tokenize(ctx context.Context, prompt Prompt, maxBytes int) ([]int32, error) {
	if prompt == nil {
		return nil, errNoPrompt()
	}
	pictures, err := e.features.vision.open(ctx, prompt)
	if err != nil {
		return nil, err
	}
	turn, err := budget.FromContext(ctx).Turn(ctx, budget.TextCost(prompt.size()))
	if err != nil {
		return nil, err
	}
	defer turn.End()
	tokens, _, err := prompt.encode(ctx, encoding{textModel: e.text, turn: turn, pictures: pictures, maxBytes: maxBytes})
	if errors.Is(err, errTextTooLong) {
		return nil, badRequest("prompt", "the prompt's text passes the limit of %d bytes", maxBytes)
	}
	return tokens, err
}

// RenderChat returns the text that the chat template makes of a conversation.
// The text does not show which spellings of special tokens came from the
// messages, so generate from the Chat itself, not from this text.
func (e *Engine) RenderChat(ctx context.Context, c Chat) (string, error) {
	turn, err := budget.FromContext(ctx).Turn(ctx, budget.TextCost(c.size()))
	if err != nil {
		return "", err
	}
	defer turn.End()
	text, _, err := c.render(ctx, encoding{textModel: e.text, turn: turn})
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

// maxTextBytes bounds a prompt's text. Counting tokens does not bound the work:
// megabytes of spaces are few tokens, and take seconds to merge.
func (e *Engine) maxTextBytes() int { return max(1<<20, 16*e.info.Config.MaxModelLen) }

// encodePrompt returns the tokens of a prompt that leaves room for one more, and those
// of its pictures that are among them.
func (e *Engine) encodePrompt(ctx context.Context, turn *budget.Turn, prompt Prompt, pictures []picture, p Params) ([]int32, []picture, error) {
	field := "prompt"
	if _, ok := prompt.(Chat); ok {
		field = "messages"
	}
	contextLen := e.info.Config.MaxModelLen
	// Twice the context is cheap to count, and lets most errors give the length.
	limits := encoding{textModel: e.text, turn: turn, pictures: pictures, maxTokens: 2 * contextLen, maxBytes: e.maxTextBytes()}
	if p.TruncatePrompt != 0 {
		limits.maxTokens = 0
	}
	tokens, complete, err := prompt.encode(ctx, limits)
	if err == nil {
		tokens, pictures, err = p.truncate(tokens, pictures, contextLen)
	}
	switch {
	case errors.Is(err, errTextTooLong):
		err = tooLong(field, contextLen, "the prompt's text passes the limit of %d bytes for it. Shorten the prompt", e.maxTextBytes())
	case err != nil:
	case !complete:
		err = tooLong(field, contextLen, "the prompt has more than %d. Shorten the prompt", 2*contextLen)
	case len(tokens) >= contextLen && len(pictures) > 0:
		err = tooLong(field, contextLen, "the prompt has %d, of which images take %d, and the output needs at least 1. "+
			"Shorten the prompt, or have images scaled down with --mm-processor-kwargs", len(tokens), imageTokens(pictures))
	case len(tokens) >= contextLen:
		err = tooLong(field, contextLen, "the prompt has %d and the output needs at least 1. Shorten the prompt", len(tokens))
	case len(tokens) == 0:
		err = badRequest(field, "the prompt is empty, and this model's tokenizer adds no token to begin with")
	default:
		return tokens, pictures, e.checkTokens(field, tokens)
	}
	return nil, nil, err
}

// truncate returns the tokens that TruncatePrompt keeps, in memory that does not hold the
// rest, and the pictures among them.
func (p Params) truncate(tokens []int32, pictures []picture, contextLen int) ([]int32, []picture, error) {
	first, keep := 0, p.TruncatePrompt
	if keep < 0 {
		keep = max(contextLen-max(p.MaxTokens, 1), 1)
	}
	if keep == 0 || len(tokens) <= keep {
		return tokens, pictures, nil
	}
	if !p.TruncateRight {
		first = len(tokens) - keep
	}
	pictures, err := keepPictures(pictures, first, first+keep)
	return slices.Clone(tokens[first : first+keep]), pictures, err
}

// encoding is the work of turning one prompt into tokens. A limit of zero is none.
type encoding struct {
	*textModel
	turn                *budget.Turn
	maxTokens, maxBytes int
	// pictures are the prompt's images. Encoding a chat notes their places.
	pictures []picture
}

func (e encoding) text(ctx context.Context, text string, options tokenizer.EncodeOptions) ([]int32, bool, error) {
	if e.maxBytes > 0 && len(text) > e.maxBytes {
		return nil, false, errTextTooLong
	}
	// A template may have made far more text than the turn was taken for.
	if err := e.turn.Lengthen(ctx, budget.TextCost(len(text)), int64(len(text))); err != nil {
		return nil, false, err
	}
	options.MaxTokens, options.Stop = e.maxTokens, ctx.Done()
	tokens, complete := e.tokenizer.EncodeLimit(text, options)
	return tokens, complete, ctx.Err()
}

func (t Text) encode(ctx context.Context, e encoding) ([]int32, bool, error) {
	return e.text(ctx, string(t), tokenizer.EncodeOptions{AddSpecial: true})
}

func (t RawText) encode(ctx context.Context, e encoding) ([]int32, bool, error) {
	return e.text(ctx, string(t), tokenizer.EncodeOptions{})
}

func (t Tokens) encode(context.Context, encoding) ([]int32, bool, error) {
	return slices.Clone([]int32(t)), true, nil
}

func (c Chat) encode(ctx context.Context, e encoding) ([]int32, bool, error) {
	text, spans, err := c.render(ctx, e)
	if err != nil {
		return nil, false, err
	}
	tokens, complete, err := e.text(ctx, text, tokenizer.EncodeOptions{AddSpecial: c.AddSpecialTokens, Literal: spans})
	if err != nil || !complete {
		return nil, false, err
	}
	tokens, err = e.expand(tokens)
	return tokens, true, err
}

// render returns the chat's text, and the spans of it that must not become
// special tokens.
func (c Chat) render(ctx context.Context, e encoding) (string, []tokenizer.Span, error) {
	if e.template == nil {
		return "", nil, badRequest("messages", "this model cannot chat: %v", e.templateErr)
	}
	marker := e.guard.NewMarker()
	messages := make([]chat.Message, len(c.Messages))
	for i, message := range c.Messages {
		messages[i] = message.forTemplate(e.needsParts)
	}
	var turnErr error
	text, err := e.template.Render(ctx, chat.Input{
		Messages: messages, Tools: c.Tools, Kwargs: c.TemplateArgs, Marker: marker,
		AddGenerationPrompt:  !c.NoGenerationPrompt && !c.ContinueFinalMessage,
		ContinueFinalMessage: c.ContinueFinalMessage,
		Slow: func() error {
			turnErr = e.turn.Lengthen(ctx, slowRender, chat.QuickBudget)
			return turnErr
		},
	})
	if err := cmp.Or(ctx.Err(), turnErr); err != nil {
		return "", nil, err
	}
	if err != nil {
		return "", nil, badRequest("messages", "%v", err)
	}
	text, spans := marker.Unmark(text)
	return text, spans, nil
}
