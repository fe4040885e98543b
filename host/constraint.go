package host

import (
	"cmp"
	"encoding/json"
	"errors"
	"slices"
	"time"

	"github.com/belay-engine/belay/host/internal/budget"
	"github.com/belay-engine/belay/host/internal/grammar"
	"github.com/belay-engine/belay/host/internal/matcher"
	"github.com/belay-engine/belay/plugin"
)

// Constraint restricts a sample's text to what a grammar allows. Exactly one of
// JSONSchema, Regex, Choices, Grammar and Parts is set. A sample that ends with
// [FinishStop], other than by [Params.Stop] or [Params.StopTokens], is a whole match.
type Constraint struct {
	// JSONSchema is a schema that the text is an instance of.
	JSONSchema json.RawMessage
	// Regex matches the whole text.
	Regex string
	// Choices lists the possible texts.
	Choices []string
	// Grammar is a context-free grammar of the whole text, in GBNF or simple Lark.
	Grammar string
	// Parts match the text one after another.
	Parts []Part
	// After is a marker, such as "</think>", up to which the text is free.
	After string
}

const (
	// constraintField is a constraint's name in a [RequestError].
	constraintField = "structured_outputs"
	// grammarCacheBytes bounds the compiled grammars and masks that an engine keeps.
	grammarCacheBytes = 256 << 20
	// These are about the longest that the quick and the full attempt to compile take.
	quickCompile, slowCompile = 6 * time.Millisecond, 500 * time.Millisecond
)

// cost estimates the time of the quick attempt to compile c, which may be nil.
func (c *Constraint) cost() time.Duration {
	if c == nil {
		return 0
	}
	n := len(c.JSONSchema) + len(c.Regex) + len(c.Grammar) + partsSize(c.Parts)
	for _, choice := range c.Choices {
		n += len(choice) + 1
	}
	return quickCompile + budget.TextCost(n)
}

// restrict gives a request's first sample its masks, if it needs any. It ends the turn.
func (c *call) restrict(s *sample, p Params, turn *budget.Turn) error {
	bound, err := c.engine.thinkingBound(p, s.request.MaxTokens)
	if err != nil {
		return err
	}
	if p.Constraint != nil {
		return c.constrain(s, p, bound, turn)
	}
	if turn.End(); len(p.BadWords)+len(bound.Spans) == 0 {
		return nil
	}
	return c.startMasks(s, nil, "", bound)
}

// thinkingBound returns the bound on the reasoning, which has no spans if it could never apply.
func (e *Engine) thinkingBound(p Params, maxTokens int) (matcher.Bound, error) {
	bound := matcher.Bound{Tokens: *cmp.Or(p.ThinkingBudget, &maxTokens)}
	switch {
	case bound.Tokens >= maxTokens || len(p.ThinkingSpans) == 0:
		return bound, nil
	case !e.info.Platform.Has(plugin.GrammarMasks):
		return bound, badRequest("thinking_token_budget", "a thinking budget needs the capability %s, which the %s platform lacks", plugin.GrammarMasks, e.info.Platform.Name)
	case len(p.AllowedTokens) > 0:
		return bound, badRequest("allowed_token_ids", "allowed_token_ids cannot be combined with a thinking budget")
	}
	for _, span := range p.ThinkingSpans {
		bound.Spans = append(bound.Spans, matcher.Span{Open: span.Open, Close: span.Close})
	}
	return bound, nil
}

// constrain puts a request's first sample at the start of its constraint, with
// the mask of its first token. It ends the turn.
func (c *call) constrain(s *sample, p Params, bound matcher.Bound, turn *budget.Turn) error {
	e := c.engine
	switch {
	case !e.info.Platform.Has(plugin.GrammarMasks):
		return badRequest(constraintField, "structured output needs the capability %s, which the %s platform lacks", plugin.GrammarMasks, e.info.Platform.Name)
	case len(p.AllowedTokens) > 0:
		return badRequest("allowed_token_ids", "allowed_token_ids cannot be combined with structured output")
	}
	spec := grammar.Spec{
		JSONSchema: p.Constraint.JSONSchema, Regex: p.Constraint.Regex, Choices: p.Constraint.Choices,
		EBNF: p.Constraint.Grammar, Parts: e.text.grammarParts(p.Constraint.Parts),
	}
	compiled, err := e.text.grammars().CompileQuickly(spec)
	if errors.Is(err, grammar.ErrWorkLimit) {
		if err := turn.Renew(c.stream.work, slowCompile); err != nil {
			return err
		}
		compiled, err = e.text.grammars().Compile(spec)
	}
	turn.End()
	if err != nil {
		return badRequest(constraintField, "%v", err)
	}
	if err := c.stream.account.HoldShared(compiled, compiled.Bytes(), "its compiled grammar"); err != nil {
		return err
	}

	if p.Constraint.After == "" {
		// The text begins with a whole character, so it cannot finish one of the prompt's.
		s.detokenizer.Flush()
	}
	return c.startMasks(s, compiled, p.Constraint.After, bound)
}

// startMasks gives a request's first sample its matcher, for its bad words, its bound
// and a grammar that may be nil, and the mask of its first token. It needs no turn.
func (c *call) startMasks(s *sample, compiled *grammar.Grammar, after string, bound matcher.Bound) error {
	e, sampling := c.engine, s.request.Sampling
	s.masker = c.masker
	s.matcher = matcher.Start(matcher.Config{
		Grammar: compiled, Masker: c.masker, After: after, EOS: e.text.eos, StopTokens: sampling.StopTokens,
		Bound: bound, BadWords: c.badTokens, AllowedTokens: sampling.AllowedTokens,
		VocabSize: e.info.Model.VocabSize, TokenBytes: e.text.tokenizer.TokenBytes,
	})
	err := c.masker.Do(func() (err error) {
		s.masks, err = s.matcher.Mask()
		return err
	})
	if err == nil && s.masks == nil {
		return badRequest(constraintField, "the constraint allows only the empty text with this model's tokens, so there is nothing to generate")
	}
	return blameConstraint(err)
}

// blameConstraint turns an error of the masks that the request has caused into a [RequestError].
func blameConstraint(err error) error {
	if errors.Is(err, matcher.ErrAllBarred) {
		return badRequest(badWordsField, "%v", err)
	}
	if errors.Is(err, matcher.ErrTooCostly) || errors.Is(err, matcher.ErrTooDeep) {
		return badRequest(constraintField, "%s cannot be enforced: %v", constraintField, err)
	}
	return err
}

// newCompiler returns a compiler whose grammars allow no special or EOS token,
// but for those that a [Part] names.
func (m *textModel) newCompiler(vocabSize int) *grammar.Compiler {
	tokens := make([][]byte, vocabSize)
	for id := range int32(vocabSize) {
		if !m.isControl(id) {
			tokens[id] = m.tokenizer.TokenBytes(id)
		}
	}
	return grammar.NewCompiler(tokens, grammarCacheBytes)
}

// isControl reports whether a token is no text to a grammar.
func (m *textModel) isControl(id int32) bool {
	return m.tokenizer.IsSpecial(id) || slices.Contains(m.eos, id)
}
