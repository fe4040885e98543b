package openai

import (
	"math"

	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
)

const (
	textCompletion = "text_completion"
	// defaultMaxTokens is OpenAI's default for a text completion.
	defaultMaxTokens = 16
)

// textRequest is a request to /v1/completions.
type textRequest struct {
	options
	prompts []host.Prompt
	echo    bool
}

func (a *api) complete(x *exchange) error {
	body, err := a.readRequest(x, maxBodyBytes)
	if err != nil {
		return err
	}
	r, err := decodeText(body)
	if err != nil {
		return err
	}
	return a.generate(x, &r.options, &textFormat{
		textRequest: r, base: a.newCompletion(x, "cmpl-"), vocabulary: vocabulary{a.engine, r.tokensAsIDs},
		offsets: make([]int, len(r.prompts)*r.params.N),
	}, r.prompts...)
}

func decodeText(body object) (*textRequest, error) {
	r := &textRequest{
		options: decodeOptions(body),
		prompts: decodePrompts(body.get("prompt"), body.get("add_special_tokens").boolean(true)),
		echo:    body.get("echo").boolean(false),
	}
	if samples := len(r.prompts) * r.params.N; samples > maxSamples {
		body.get("n").fail("is %d for each of %d prompts, but a request may have at most %d choices", r.params.N, len(r.prompts), maxSamples)
	}
	r.params.Logprobs = body.get("logprobs").integer()
	if !r.echo {
		r.decodeMaxTokens(body, defaultMaxTokens, 1)
		return r, body.err()
	}

	if len(body.get("prompt").Raw)*r.params.N > maxEchoBytes {
		body.get("echo").fail("would repeat more than %d MiB of prompts: lower n", maxEchoBytes>>20)
	}
	r.decodeMaxTokens(body, defaultMaxTokens, 0)
	if r.promptOnly = r.params.MaxTokens == 0; r.promptOnly {
		body.get("min_tokens").is(r.params.MinTokens == 0, "0, as max_tokens is")
		r.params.MaxTokens = 1
	}
	if top := r.params.Logprobs; top != nil && or(r.promptLogprobs, 0) >= 0 {
		r.params.PromptLogprobs = new(max(*top, or(r.promptLogprobs, 0)))
	}
	return r, body.err()
}

func decodePrompts(v value, addSpecialTokens bool) (prompts []host.Prompt) {
	items := []value{v}
	if first := v.Get("0"); v.IsArray() && first.Exists() && first.Type != gjson.Number {
		items = v.list(maxSamples)
	}
	for _, item := range items {
		switch {
		case item.Type == gjson.String:
			prompts = append(prompts, textPrompt(item.Str, addSpecialTokens))
		case item.IsArray():
			prompts = append(prompts, host.Tokens(item.tokens(math.MaxInt)))
		default:
			item.mustBe("a string or an array of token ids")
		}
	}
	return prompts
}

func textPrompt(text string, addSpecialTokens bool) host.Prompt {
	if addSpecialTokens {
		return host.Text(text)
	}
	return host.RawText(text)
}

type textChoice struct {
	choice
	Text     string        `json:"text"`
	Logprobs *textLogprobs `json:"logprobs"`
	promptDetails
}

// textFormat is the [format] of /v1/completions.
type textFormat struct {
	*textRequest
	base       completion
	vocabulary vocabulary
	offsets    []int // by sample, the characters in its tokens so far
}

func (f *textFormat) emptyChunk() completion { return f.base.with(textCompletion) }

func (f *textFormat) whole(outputs []host.Output) (completion, error) {
	response := f.base.with(textCompletion)
	for _, out := range outputs {
		c, err := f.choice(out, true)
		if err != nil {
			return response, err
		}
		response.Choices = append(response.Choices, c)
	}
	return response, nil
}

func (f *textFormat) chunks(piece host.Output, first bool) ([]completion, error) {
	c, err := f.choice(piece, first)
	return []completion{f.base.with(textCompletion, c)}, err
}

func (f *textFormat) choice(out host.Output, first bool) (textChoice, error) {
	c := textChoice{choice: f.newChoice(out), Text: out.Text}
	if first {
		c.promptDetails = f.promptDetails(f.vocabulary, out)
	}
	echo := first && f.echo
	if f.params.Logprobs != nil {
		c.Logprobs = &textLogprobs{vocabulary: f.vocabulary, top: *f.params.Logprobs, offset: &f.offsets[out.Index]}
		if echo {
			c.Logprobs.add(out.PromptTokens[0], nil, nil) // Nothing predicts the first token.
			c.Logprobs.addScored(out.PromptLogprobs)
		}
		c.Logprobs.addScored(out.Logprobs)
	}
	if !echo {
		return c, nil
	}
	prompt, err := f.promptText(out)
	c.Text = prompt + c.Text
	return c, err
}

func (f *textFormat) promptText(out host.Output) (string, error) {
	switch prompt := f.prompts[out.Index/f.params.N].(type) {
	case host.Text:
		return string(prompt), nil
	case host.RawText:
		return string(prompt), nil
	}
	return f.vocabulary.engine.Detokenize(out.PromptTokens)
}
