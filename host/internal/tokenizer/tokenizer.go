// Package tokenizer turns text into token ids and back, as Hugging Face tokenizers does with the
// same tokenizer.json, and as transformers does for the classes that rebuild it. It covers BPE,
// WordPiece and Unigram with any pre-tokenizer, and refuses other components at load.
//
// Encoding has five stages: cut out added tokens, normalize, pre-tokenize into words, cut each
// word into pieces, and wrap the result in the post-processor's tokens.
package tokenizer

import (
	"maps"
	"sync"
)

// Tokenizer is a loaded tokenizer. It is safe for concurrent use.
type Tokenizer struct {
	added        *addedVocabulary
	normalizer   normalizer
	preTokenizer preTokenizer
	vocab        map[string]int32
	model        model
	post         postProcessor
	decoder      *decoder
	floor        *tokenFloor // of a normalized text; only BPE has one
	named        map[string]string
	wordEncoders sync.Pool

	truncationSide Truncation
}

// VocabSize returns the highest token id plus one. The model's own vocabulary may differ in size.
func (t *Tokenizer) VocabSize() int {
	return len(t.decoder.tokens)
}

// TokenID returns the id of an added token, or of a piece as tokenizer.json spells it.
func (t *Tokenizer) TokenID(piece string) (int32, bool) {
	if token, ok := t.added.byContent[piece]; ok {
		return token.id, true
	}
	id, ok := t.vocab[piece]
	return id, ok
}

// IsSpecial reports whether id is an added token marked special.
func (t *Tokenizer) IsSpecial(id int32) bool {
	return t.decoder.token(id).special
}

// TokenBytes returns the bytes that a token adds in the middle of a text, or nil for an unknown id.
// They need not be whole characters.
func (t *Tokenizer) TokenBytes(id int32) []byte {
	token := t.decoder.token(id)
	if !token.known {
		return nil
	}
	return []byte(token.text)
}

// SpecialTokens maps the roles that the config files name, such as "bos_token", to their spellings.
func (t *Tokenizer) SpecialTokens() map[string]string {
	return maps.Clone(t.named)
}

// EOS returns the id of the config files' eos_token, if they name one.
func (t *Tokenizer) EOS() (int32, bool) {
	spelling, ok := t.named["eos_token"]
	if !ok {
		return 0, false
	}
	return t.TokenID(spelling)
}
