package openai

import (
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/budget"
)

// completion is a response of either completion route, or a chunk of one.
type completion struct {
	ID      string    `json:"id"`
	Object  string    `json:"object"`
	Created int64     `json:"created"`
	Model   string    `json:"model"`
	Choices list[any] `json:"choices"`
	Usage   *usage    `json:"usage,omitempty"`
	// vLLM puts these here for a chat, and in the choices otherwise.
	promptDetails
}

// promptDetails holds what a request can ask to be told about its prompt.
type promptDetails struct {
	PromptTokenIDs []int32                       `json:"prompt_token_ids,omitempty"`
	PromptLogprobs list[map[int32]rankedLogprob] `json:"prompt_logprobs,omitzero"`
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
	// promptBytes returns the size of the lists about a sample's prompt in the response.
	promptBytes(index, promptLen int) int
	// whole returns the response, but for its usage.
	whole(outputs []host.Output) completion
	// chunks returns the chunks for a sample's next piece, but for their usage.
	chunks(piece host.Output, first bool) []completion
	// emptyChunk returns a chunk without choices.
	emptyChunk() completion
}

func (a *api) newCompletion(x *exchange, idPrefix string) completion {
	return completion{ID: idPrefix + x.id, Created: x.began.Unix(), Model: a.names[0]}
}

// with returns a copy of c that has the given object type and choices.
func (c completion) with(object string, choices ...any) completion {
	c.Object, c.Choices = object, list[any](slices.Values(choices))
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

// promptDetailBytes returns the size in JSON of a prompt's [promptDetails].
func (o *options) promptDetailBytes(promptLen int) (n int) {
	if o.tokenIDs {
		n += promptLen * tokenJSONBytes
	}
	if o.promptLogprobs != nil {
		n += promptLen * (1 + *o.promptLogprobs) * logprobJSONBytes
	}
	return n
}

// tokenBytes returns the size in JSON of what is listed about a generated token.
func (o *options) tokenBytes() (n int) {
	if o.tokenIDs {
		n += tokenJSONBytes
	}
	if o.params.Logprobs != nil {
		n += (1 + *o.params.Logprobs) * logprobJSONBytes
	}
	return n
}

// generation is a request's run on the engine.
type generation struct {
	*options
	x       *exchange
	stream  *host.Stream
	watch   *stopwatch
	samples []usage
	size    responseSize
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
	if o.params.Constraint = nil; !o.echo { // A constraint's texts are parts of the body.
		x.releaseBody()
	}
	g := &generation{
		options: o, x: x, stream: stream,
		watch: a.metrics.newStopwatch(x.began, stream.Samples()), samples: make([]usage, stream.Samples()),
	}
	defer g.watch.stop()
	if err := g.checkSize(f); err != nil {
		return err
	}
	if o.stream {
		return g.sendStream(f)
	}
	return g.sendWhole(f)
}

// keptTextBytes is what keep counts for the text and id of a usual token.
const keptTextBytes = 24

// checkSize refuses at once a response that is certain to pass its limit, and
// reserves the memory of the logprobs that are certain to come.
func (g *generation) checkSize(f format) error {
	for i := range g.samples {
		if err := g.size.add(f.promptBytes(i, g.stream.PromptLen(i))); err != nil {
			return err
		}
	}
	if g.options.stream {
		return nil
	}
	p, least := g.params, g.params.MinTokens
	if p.IgnoreEOS && len(p.Stop)+len(p.StopTokens) == 0 {
		least = max(least, p.MaxTokens)
	}
	certain := g.size
	if err := certain.add(len(g.samples) * least * g.tokenBytes()); err != nil || p.Logprobs == nil {
		return err
	}
	return g.x.account.ReserveOutput(int64(len(g.samples)*least) * (keptTextBytes + budget.LogprobBytes(*p.Logprobs)))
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
		if _, wrong := errors.AsType[*host.RequestError](piece.Err); wrong {
			return g.spellings.translate(piece.Err)
		} else if piece.Err != nil {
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
	// Joining the texts piece by piece would take quadratic time.
	outputs, texts := make([]host.Output, len(g.samples)), make([]strings.Builder, len(g.samples))
	if err := g.each(func(piece host.Output, _ bool) error {
		if err := g.keep(piece); err != nil {
			return err
		}
		texts[piece.Index].WriteString(piece.Text)
		piece.Text = ""
		outputs[piece.Index].Append(piece)
		return nil
	}); err != nil {
		return err
	}
	for i := range outputs {
		outputs[i].Text = texts[i].String()
	}
	response := f.whole(outputs)
	response.Usage = &g.x.usage
	return g.x.respond(http.StatusOK, response)
}

// keep counts a piece that is kept until the response is whole.
func (g *generation) keep(piece host.Output) error {
	if err := g.size.add(len(piece.Tokens) * g.tokenBytes()); err != nil {
		return err
	}
	// Both lists grow by doubling.
	bytes := 2 * int64(len(piece.Text)+4*len(piece.Tokens))
	for _, scores := range piece.Logprobs {
		bytes += budget.LogprobBytes(len(scores.Top))
	}
	return g.x.account.HoldOutput(bytes, "its output")
}

func (g *generation) sendStream(f format) error {
	if err := g.x.startStream(); err != nil {
		return err
	}
	if err := g.each(func(piece host.Output, first bool) error {
		chunks := f.chunks(piece, first)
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
