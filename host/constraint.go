package host

import (
	"encoding/json"
	"slices"

	"github.com/belay-engine/belay/host/internal/grammar"
	"github.com/belay-engine/belay/host/internal/guide"
	"github.com/belay-engine/belay/plugin"
)

// Constraint restricts a sample's text to what a grammar allows. Exactly one of
// JSONSchema, Regex and Choices is set. A sample that ends with [FinishStop],
// other than by [Params.Stop] or [Params.StopTokens], is a whole match.
type Constraint struct {
	// JSONSchema is a schema that the text is an instance of.
	JSONSchema json.RawMessage
	// Regex matches the whole text.
	Regex string
	// Choices lists the possible texts.
	Choices []string
	// After is a marker, such as "</think>", up to which the text is free.
	After string
}

// grammarCacheBytes bounds the compiled grammars and masks that an engine keeps.
const grammarCacheBytes = 256 << 20

// compile returns the start of a request's constraint, or nil if it has none.
// It runs on the caller's goroutine, so a slow one delays no step.
func (e *Engine) compile(p Params, stopTokens []int32) (*guide.Guide, error) {
	const field = "structured_outputs"
	c := p.Constraint
	switch {
	case c == nil:
		return nil, nil
	case !e.info.Platform.Has(plugin.GrammarMasks):
		return nil, badRequest(field, "structured output needs the capability %s, which the %s platform lacks", plugin.GrammarMasks, e.info.Platform.Name)
	case len(p.AllowedTokens) > 0:
		return nil, badRequest("allowed_token_ids", "allowed_token_ids cannot be combined with structured output")
	}
	compiled, err := e.text.grammars().Compile(grammar.Spec{JSONSchema: c.JSONSchema, Regex: c.Regex, Choices: c.Choices})
	if err != nil {
		return nil, badRequest(field, "%v", err)
	}
	return new(guide.Start(guide.Config{
		Grammar: compiled, After: c.After, EOS: e.text.eos, StopTokens: stopTokens,
		VocabSize: e.info.Model.VocabSize, TokenBytes: e.text.tokenizer.TokenBytes,
	})), nil
}

// newCompiler returns a compiler whose grammars allow no special or EOS token.
func (m *textModel) newCompiler(vocabSize int) *grammar.Compiler {
	tokens := make([][]byte, vocabSize)
	for id := range int32(vocabSize) {
		if !m.tokenizer.IsSpecial(id) && !slices.Contains(m.eos, id) {
			tokens[id] = m.tokenizer.TokenBytes(id)
		}
	}
	return grammar.NewCompiler(tokens, grammarCacheBytes)
}
