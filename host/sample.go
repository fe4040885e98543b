package host

import (
	"errors"
	"slices"
	"time"

	"github.com/belay-engine/belay/host/internal/guide"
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
	guide       *guide.Guide // nil without a constraint

	generated      int
	timing         Timing
	promptLogprobs []plugin.Logprobs // held for the first output
}

func newSample(request scheduler.Request, p Params, text *textModel, constraint *guide.Guide) *sample {
	return &sample{
		request:     request,
		detokenizer: text.tokenizer.NewDetokenizer(request.Prompt, !p.KeepSpecialTokens),
		stops:       stop.NewMatcher(slices.Clone(p.Stop), p.IncludeStop),
		stopTokens:  slices.Clone(p.StopTokens),
		includeStop: p.IncludeStop,
		guide:       constraint,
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

	for i := 0; i < len(p.Tokens) && out.FinishReason == ""; i++ {
		out.Tokens = p.Tokens[:i+1]
		if p.Logprobs != nil {
			out.Logprobs = p.Logprobs[:i+1]
		}
		finish := scheduler.Unfinished
		if i == len(p.Tokens)-1 {
			finish = p.Finish
		}
		if err := s.add(&out, p.Tokens[i], finish); err != nil {
			s.fail(&out, err)
		}
	}
	return out, true
}

// add appends a token's text to out, and ends the sample if that is due.
func (s *sample) add(out *Output, token int32, finish scheduler.Finish) error {
	s.generated++
	if finish == scheduler.StopToken {
		if s.includeStop {
			s.emit(out, s.detokenizer.Add(token))
		}
		if s.end(out, FinishStop); out.StopString == "" && slices.Contains(s.stopTokens, token) {
			out.StopToken = &token
		}
		return nil
	}
	if s.guide != nil {
		next, err := s.guide.Next(token)
		if err != nil {
			return err
		}
		s.guide = &next
	}
	s.emit(out, s.detokenizer.Add(token))
	switch {
	case s.guide != nil && s.guide.Finished():
		s.end(out, FinishStop)
	case finish == scheduler.MaxTokens:
		s.end(out, FinishLength)
	}
	return nil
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

// end releases the text that was held back and records why the sample ended,
// unless a stop string ends it first.
func (s *sample) end(out *Output, why FinishReason) {
	if out.FinishReason == "" {
		s.emit(out, s.detokenizer.Flush())
	}
	if out.FinishReason == "" {
		out.Text += s.stops.Flush()
		out.FinishReason = why
	}
}

func (s *sample) fail(out *Output, err error) {
	out.Text += s.stops.Pass(s.detokenizer.Flush()) + s.stops.Flush()
	out.FinishReason, out.Err = FinishError, err
}

// failure returns the last output of a sample that cannot go on.
func (s *sample) failure(err error) Output {
	out := Output{Index: s.index, PromptTokens: s.request.Prompt, Timing: s.timing}
	s.fail(&out, err)
	return out
}
