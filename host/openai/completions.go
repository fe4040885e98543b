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
}

func (a *api) complete(x *exchange) error {
	var r textRequest
	var longestEcho int
	if err := a.readRequest(x, bodyLimit{maxBodyBytes, math.MaxInt}, func(body object) {
		if r.decode(body); r.echo && body.err() == nil {
			longestEcho = a.measureEcho(body, &r)
		}
	}); err != nil {
		return err
	}
	if err := x.holdText(longestEcho); err != nil {
		return err
	}
	prompts := r.prompts
	if !r.echo {
		r.prompts = nil // They are parts of the body.
	}
	return a.generate(x, &r.options, &textFormat{
		textRequest: &r, base: a.newCompletion(x, "cmpl-"), vocabulary: vocabulary{a.engine, r.tokensAsIDs},
		offsets: make([]int, len(prompts)*r.params.N),
	}, prompts...)
}

func (r *textRequest) decode(body object) {
	r.options = decodeOptions(body)
	r.prompts = decodePrompts(body.get("prompt"), body.get("add_special_tokens").boolean(true))
	if samples := len(r.prompts) * r.params.N; samples > maxSamples {
		body.get("n").fail("is %d for each of %d prompts, but a request may have at most %d choices", r.params.N, len(r.prompts), maxSamples)
	}
	r.params.Logprobs = body.get("logprobs").integer()
	if r.echo = body.get("echo").boolean(false); !r.echo {
		r.decodeMaxTokens(body, defaultMaxTokens, 1)
		return
	}

	r.decodeMaxTokens(body, defaultMaxTokens, 0)
	if r.promptOnly = r.params.MaxTokens == 0 && !r.fillContext; r.promptOnly {
		body.get("min_tokens").is(r.params.MinTokens == 0, "0, as max_tokens is")
		r.params.MaxTokens = 1
	}
	if top := r.params.Logprobs; top != nil && or(r.promptLogprobs, 0) >= 0 {
		r.params.PromptLogprobs = new(max(*top, or(r.promptLogprobs, 0)))
	}
}

// measureEcho fails a request that would repeat too much, and returns the size of the
// longest text that must be made from token ids. One such is in memory at a time.
func (a *api) measureEcho(body object, r *textRequest) (longest int) {
	spelled := 0
	for _, prompt := range r.prompts {
		if tokens, ok := prompt.(host.Tokens); ok {
			n := a.textBytes(tokens)
			longest, spelled = max(longest, n), spelled+n
		}
	}
	if max(len(body.get("prompt").Raw), spelled)*r.params.N > maxEchoBytes {
		body.get("echo").fail("would repeat more than the limit of %d MiB of prompts: lower n", maxEchoBytes>>20)
	}
	return longest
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

func (f *textFormat) promptBytes(_, promptLen int) int {
	n := f.promptDetailBytes(promptLen)
	if f.echo && f.params.Logprobs != nil {
		n += promptLen * (1 + *f.params.Logprobs) * logprobJSONBytes
	}
	return n
}

func (f *textFormat) whole(outputs []host.Output) completion {
	response := f.base.with(textCompletion)
	response.Choices = listOf(outputs, func(out host.Output) any { return f.choice(out, true) })
	return response
}

func (f *textFormat) chunks(piece host.Output, first bool) []completion {
	return []completion{f.base.with(textCompletion, f.choice(piece, first))}
}

func (f *textFormat) choice(out host.Output, first bool) textChoice {
	c := textChoice{choice: f.newChoice(out), Text: out.Text}
	if first {
		c.promptDetails = f.promptDetails(f.vocabulary, out)
	}
	echo := first && f.echo
	if echo {
		c.Text = f.promptText(out) + c.Text
	}
	if f.params.Logprobs != nil {
		c.Logprobs = f.vocabulary.textLogprobs(out, echo, *f.params.Logprobs, &f.offsets[out.Index])
	}
	return c
}

func (f *textFormat) promptText(out host.Output) string {
	switch prompt := f.prompts[out.Index/f.params.N].(type) {
	case host.Text:
		return string(prompt)
	case host.RawText:
		return string(prompt)
	}
	text, _ := f.vocabulary.engine.Detokenize(out.PromptTokens) // The engine has checked them.
	return text
}
