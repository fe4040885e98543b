package openai

import (
	"errors"
	"io"
	"net/http"

	"github.com/belay-engine/belay/host"
)

// completion is a response of either completion route, or a chunk of one.
type completion struct {
	ID      string `json:"id"`
	Object  string `json:"object"`
	Created int64  `json:"created"`
	Model   string `json:"model"`
	Choices []any  `json:"choices"`
	Usage   *usage `json:"usage,omitempty"`
	// vLLM puts these here for a chat, and in the choices otherwise.
	promptDetails
}

// promptDetails holds what a request can ask to be told about its prompt.
type promptDetails struct {
	PromptTokenIDs []int32                   `json:"prompt_token_ids,omitempty"`
	PromptLogprobs []map[int32]rankedLogprob `json:"prompt_logprobs,omitempty"`
}

// choice holds what the choices of both routes have.
type choice struct {
	Index        int     `json:"index"`
	FinishReason *string `json:"finish_reason"`
	// StopReason is the stop string or stop token id that ended the choice.
	StopReason any     `json:"stop_reason"`
	TokenIDs   []int32 `json:"token_ids,omitempty"`
}

type usage struct {
	PromptTokens     int `json:"prompt_tokens"`
	CompletionTokens int `json:"completion_tokens"`
	TotalTokens      int `json:"total_tokens"`
	Details          struct {
		CachedTokens int `json:"cached_tokens"`
	} `json:"prompt_tokens_details"`
}

func (u *usage) add(piece host.Output, withPrompt bool) {
	if withPrompt {
		u.PromptTokens += len(piece.PromptTokens)
		u.Details.CachedTokens += piece.CachedTokens
	}
	u.CompletionTokens += len(piece.Tokens)
	u.TotalTokens = u.PromptTokens + u.CompletionTokens
}

// format puts the engine's outputs into a route's form.
type format interface {
	// whole returns the response, but for its usage.
	whole(outputs []host.Output) (completion, error)
	// chunks returns the chunks for a sample's next piece, but for their usage.
	chunks(piece host.Output, first bool) ([]completion, error)
	// emptyChunk returns a chunk without choices.
	emptyChunk() completion
}

func (a *api) newCompletion(x *exchange, idPrefix string) completion {
	return completion{ID: idPrefix + x.id, Created: x.began.Unix(), Model: a.names[0]}
}

// with returns a copy of c that has the given object type and choices.
func (c completion) with(object string, choices ...any) completion {
	c.Object, c.Choices = object, append([]any{}, choices...)
	return c
}

func (o *options) newChoice(out host.Output) choice {
	c := choice{Index: out.Index, FinishReason: orNull(string(out.FinishReason))}
	if out.StopToken != nil {
		c.StopReason = *out.StopToken
	} else if out.StopString != "" {
		c.StopReason = out.StopString
	}
	if o.tokenIDs {
		c.TokenIDs = out.Tokens
	}
	return c
}

func (o *options) promptDetails(v vocabulary, out host.Output) (d promptDetails) {
	if o.tokenIDs {
		d.PromptTokenIDs = out.PromptTokens
	}
	if o.promptLogprobs != nil {
		d.PromptLogprobs = v.promptLogprobs(out.PromptLogprobs, *o.promptLogprobs)
	}
	return d
}

// generation is a request's run on the engine.
type generation struct {
	*options
	x       *exchange
	stream  *host.Stream
	watch   *stopwatch
	samples []usage
}

// generate runs the prompts and sends their completions.
func (a *api) generate(x *exchange, o *options, f format, prompts ...host.Prompt) error {
	requests := make([]host.Request, len(prompts))
	for i, prompt := range prompts {
		requests[i] = host.Request{Prompt: prompt, Params: o.params}
	}
	stream, err := a.engine.Stream(x.r.Context(), requests...)
	if err != nil {
		return o.spellings.translate(err)
	}
	defer stream.Close()
	g := &generation{
		options: o, x: x, stream: stream,
		watch: a.metrics.newStopwatch(x.began, stream.Samples()), samples: make([]usage, stream.Samples()),
	}
	defer g.watch.stop()
	if o.stream {
		return g.sendStream(f)
	}
	return g.sendWhole(f)
}

// each accounts for every piece of every sample, and passes it to take. One
// sample's failure ends them all.
func (g *generation) each(take func(piece host.Output, first bool) error) error {
	for {
		piece, err := g.stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		g.watch.observe(piece)
		if piece.Err != nil {
			return newError(http.StatusInternalServerError, "", "%v", piece.Err)
		}
		if g.promptOnly {
			piece = host.Output{
				Index: piece.Index, FinishReason: host.FinishLength,
				PromptTokens: piece.PromptTokens, PromptLogprobs: piece.PromptLogprobs, CachedTokens: piece.CachedTokens,
			}
		}
		sample := &g.samples[piece.Index]
		first := sample.TotalTokens == 0
		sample.add(piece, first)
		g.x.usage.add(piece, first && piece.Index%g.params.N == 0)
		if err := take(piece, first); err != nil {
			return err
		}
	}
}

func (g *generation) sendWhole(f format) error {
	outputs := make([]host.Output, len(g.samples))
	if err := g.each(func(piece host.Output, _ bool) error {
		outputs[piece.Index].Append(piece)
		return nil
	}); err != nil {
		return err
	}
	response, err := f.whole(outputs)
	if err != nil {
		return err
	}
	response.Usage = &g.x.usage
	return g.x.respond(http.StatusOK, response)
}

func (g *generation) sendStream(f format) error {
	if err := g.x.startStream(); err != nil {
		return err
	}
	if err := g.each(func(piece host.Output, first bool) error {
		chunks, err := f.chunks(piece, first)
		if err != nil {
			return err
		}
		events := make([]any, len(chunks))
		for i, chunk := range chunks {
			if g.continuousUsage {
				chunk.Usage = &g.samples[piece.Index]
			}
			events[i] = chunk
		}
		return g.x.send(events...)
	}); err != nil {
		return err
	}
	if g.includeUsage {
		last := f.emptyChunk()
		last.Usage = &g.x.usage
		if err := g.x.send(last); err != nil {
			return err
		}
	}
	return g.x.endStream()
}
