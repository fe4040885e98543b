package host

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"time"

	"github.com/belay-engine/belay/host/internal/guide"
	"github.com/belay-engine/belay/host/internal/scheduler"
	"github.com/belay-engine/belay/plugin"
)

// Request is a prompt and how to continue it.
type Request struct {
	Prompt Prompt
	Params Params
}

// FinishReason says why a sample ended.
type FinishReason string

// The reasons for which a sample ends.
const (
	// FinishStop means an EOS token, a stop token, a stop string, or the end of
	// what a [Constraint] allows.
	FinishStop FinishReason = "stop"
	// FinishLength means that it reached its most tokens.
	FinishLength FinishReason = "length"
	// FinishError means that it failed; see [Output.Err].
	FinishError FinishReason = "error"
)

// Output is a sample's result, or from [Stream.Recv] the next piece of it.
type Output struct {
	// Index counts the samples of all the requests in a call, in order.
	Index int
	// PromptTokens is the prompt as the model saw it. Outputs share it.
	PromptTokens []int32
	// Text never ends within a character or in what may yet become a stop
	// string, so a piece's Text can lag behind its Tokens.
	Text string
	// Tokens includes the one that stopped the sample.
	Tokens []int32
	// Logprobs has an entry per token, if they were asked for.
	Logprobs []plugin.Logprobs
	// PromptLogprobs has an entry per prompt token after the first, if they
	// were asked for. They all come with the first piece.
	PromptLogprobs []plugin.Logprobs

	// FinishReason is empty until the sample's last piece.
	FinishReason FinishReason
	// StopString or StopToken is the entry of [Params.Stop] or
	// [Params.StopTokens] that ended the sample, if one did.
	StopString string
	StopToken  *int32
	// Err says why this sample failed. The others go on.
	Err error

	// CachedTokens counts the prompt tokens that came from the prefix cache.
	CachedTokens int
	// Timing says when the sample reached each stage so far.
	Timing Timing
}

// Timing holds the moments in a sample's life, as the engine saw them.
type Timing struct {
	// Arrived is when the call was made, and Scheduled when the sample's first
	// step began.
	Arrived, Scheduled time.Time
	// FirstToken and LastToken are when its first and its latest token came.
	FirstToken, LastToken time.Time
}

// Append adds the next piece of the same sample to o, which may be zero.
func (o *Output) Append(piece Output) {
	piece.Text = o.Text + piece.Text
	piece.Tokens = append(o.Tokens, piece.Tokens...)
	piece.Logprobs = append(o.Logprobs, piece.Logprobs...)
	piece.PromptLogprobs = append(o.PromptLogprobs, piece.PromptLogprobs...)
	*o = piece
}

// Generate runs the requests to their ends, and returns an output per sample,
// in order. If some samples fail it returns all the outputs and the first error.
func (e *Engine) Generate(ctx context.Context, requests ...Request) ([]Output, error) {
	stream, err := e.Stream(ctx, requests...)
	if err != nil {
		return nil, err
	}
	defer stream.Close()

	outputs := make([]Output, stream.Samples())
	var failure error
	for {
		piece, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return outputs, failure
		}
		if err != nil {
			return outputs, err
		}
		outputs[piece.Index].Append(piece)
		if failure == nil {
			failure = piece.Err
		}
	}
}

// Stream starts the requests: all of them, or none if one is wrong, which is a
// [RequestError]. They are aborted when ctx ends or the stream is closed.
func (e *Engine) Stream(ctx context.Context, requests ...Request) (*Stream, error) {
	arrived, count := time.Now(), 0
	for _, request := range requests {
		count += min(max(request.Params.N, 1), math.MaxInt32)
	}
	if err := e.inbox.room(count); err != nil {
		return nil, err
	}
	var samples []*sample
	for i, request := range requests {
		first, constraint, err := e.prepare(ctx, request)
		if err != nil {
			if len(requests) > 1 {
				err = fmt.Errorf("prompt %d of %d: %w", i+1, len(requests), err)
			}
			return nil, err
		}
		for n := range max(request.Params.N, 1) {
			first.Sampling.SampleIndex = n
			s := newSample(first, request.Params, e.text, constraint)
			s.index, s.timing.Arrived = len(samples), arrived
			samples = append(samples, s)
		}
	}
	return openStream(ctx, e.inbox, samples)
}

// prepare checks and tokenizes a request. It returns its first sample, and the
// start of its constraint if it has one.
func (e *Engine) prepare(ctx context.Context, r Request) (first scheduler.Request, constraint *guide.Guide, err error) {
	first.CacheSalt = r.Params.CacheSalt
	if first.Sampling, err = e.sampling(r.Params); err != nil {
		return first, nil, err
	}
	if first.Prompt, err = e.encodePrompt(ctx, r.Prompt); err != nil {
		return first, nil, err
	}
	if first.MaxTokens, err = e.maxTokens(r.Params, len(first.Prompt)); err != nil {
		return first, nil, err
	}
	constraint, err = e.compile(r.Params, first.Sampling.StopTokens)
	return first, constraint, err
}

// encodePrompt returns the tokens of a prompt that leaves room for one more.
func (e *Engine) encodePrompt(ctx context.Context, prompt Prompt) ([]int32, error) {
	if prompt == nil {
		return nil, badRequest("prompt", "the request has no prompt")
	}
	field := "prompt"
	if _, ok := prompt.(Chat); ok {
		field = "messages"
	}
	contextLen := e.info.Config.MaxModelLen
	// Twice the context is cheap to count, and lets most errors give the length.
	tokens, complete, err := prompt.encode(ctx, e.text, 2*contextLen)
	switch {
	case err != nil:
		return nil, err
	case !complete:
		return nil, tooLong(field, contextLen, "the prompt has more than %d. Shorten the prompt", 2*contextLen)
	case len(tokens) >= contextLen:
		return nil, tooLong(field, contextLen, "the prompt has %d and the output needs at least 1. Shorten the prompt", len(tokens))
	case len(tokens) == 0:
		return nil, badRequest(field, "the prompt is empty, and this model's tokenizer adds no token to begin with")
	}
	return tokens, e.checkTokens(field, tokens)
}
