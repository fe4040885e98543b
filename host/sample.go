package host

import (
	"errors"
	"slices"
	"time"

	"github.com/belay-engine/belay/host/internal/scheduler"
	"github.com/belay-engine/belay/host/internal/stop"
	"github.com/belay-engine/belay/host/internal/tokenizer"
	"github.com/belay-engine/belay/plugin"
)

// sample turns one sequence's tokens into outputs. Once it is in the inbox,
// only the engine's loop changes it.
type sample struct {
	index   int
	request scheduler.Request
	stream  *Stream

	detokenizer *tokenizer.Detokenizer
	stops       *stop.Matcher
	stopTokens  []int32 // the request's own, without EOS
	includeStop bool

	generated      int
	timing         Timing
	promptLogprobs []plugin.Logprobs // held for the first output
}

func newSample(index int, request scheduler.Request, p Params, text *textModel, arrived time.Time) *sample {
	return &sample{
		index:       index,
		request:     request,
		detokenizer: text.tokenizer.NewDetokenizer(request.Prompt, !p.KeepSpecialTokens),
		stops:       stop.NewMatcher(slices.Clone(p.Stop), p.IncludeStop),
		stopTokens:  slices.Clone(p.StopTokens),
		includeStop: p.IncludeStop,
		timing:      Timing{Arrived: arrived},
	}
}

// advance returns the output for the progress of a step that ran from began to
// ended, or false if there is none yet.
func (s *sample) advance(p scheduler.Progress, began, ended time.Time) (Output, bool) {
	if s.timing.Scheduled.IsZero() {
		s.timing.Scheduled = began
	}
	if p.Finish == scheduler.Failed {
		return s.failure(errors.New("the request failed on the device: " + p.Failure)), true
	}
	s.promptLogprobs = append(s.promptLogprobs, p.PromptLogprobs...)
	if len(p.Tokens) == 0 {
		return Output{}, false
	}
	if s.generated == 0 {
		s.timing.FirstToken = ended
	}
	s.timing.LastToken = ended
	out := Output{Index: s.index, PromptTokens: s.request.Prompt, PromptLogprobs: s.promptLogprobs, CachedTokens: p.CachedTokens, Timing: s.timing}
	s.promptLogprobs = nil

	kept := 0
	for kept < len(p.Tokens) && out.FinishReason == "" {
		token := p.Tokens[kept]
		kept++
		s.generated++
		if silent := p.Finish == scheduler.StopToken && kept == len(p.Tokens) && !s.includeStop; !silent {
			s.emit(&out, s.detokenizer.Add(token))
		}
	}
	out.Tokens = p.Tokens[:kept]
	if p.Logprobs != nil {
		out.Logprobs = p.Logprobs[:kept]
	}
	if out.FinishReason == "" && p.Finish != scheduler.Unfinished {
		s.finish(&out, p.Finish)
	}
	return out, true
}

// emit adds text to out, as far as no stop string holds it back or ends it.
func (s *sample) emit(out *Output, text string) {
	// A stop string is a way to stop, and like a stop token is barred until
	// MinTokens tokens have come before it.
	if s.generated <= s.request.Sampling.MinTokens {
		out.Text += s.stops.Pass(text)
		return
	}
	text, matched, stopped := s.stops.Add(text)
	out.Text += text
	if stopped {
		out.FinishReason, out.StopString = FinishStop, matched
	}
}

// finish releases the text that was held back, and records why the sample ended.
func (s *sample) finish(out *Output, why scheduler.Finish) {
	if s.emit(out, s.detokenizer.Flush()); out.FinishReason != "" {
		return
	}
	out.Text += s.stops.Flush()
	out.FinishReason = FinishLength
	if why == scheduler.StopToken {
		out.FinishReason = FinishStop
		if last := out.Tokens[len(out.Tokens)-1]; slices.Contains(s.stopTokens, last) {
			out.StopToken = &last
		}
	}
}

// failure returns the last output of a sample that cannot go on.
func (s *sample) failure(err error) Output {
	text := s.stops.Pass(s.detokenizer.Flush()) + s.stops.Flush()
	return Output{Index: s.index, PromptTokens: s.request.Prompt, Text: text, FinishReason: FinishError, Err: err, Timing: s.timing}
}
