package gguf

import (
	"encoding/json"
	"slices"
)

// TokenType says what a token is for.
type TokenType int

// The types of token. Control and user-defined ones are found in a text by their spelling.
const (
	Normal TokenType = 1 + iota
	Unknown
	Control
	UserDefined
	Unused
	Byte
)

// Token is an entry of a vocabulary.
type Token struct {
	Text string
	Type TokenType
	// Score is SentencePiece's. The pair that makes the best piece is merged first.
	Score float32
	// StripsAfter says that the token swallows the white space that follows its spelling.
	StripsAfter bool
}

// Vocabulary is the file's tokenizer.
type Vocabulary struct {
	// Model is "gpt2" for byte-level BPE and "llama" for SentencePiece. Pre names the
	// first one's pre-tokenizer.
	Model, Pre string
	// PrependScheme is as in the Metaspace of tokenizer.json, or empty.
	PrependScheme string
	// Tokens is indexed by id.
	Tokens []Token
	// Merges has pairs of tokens with a space between them, the first to apply first.
	Merges []string
	// Roles maps names such as "bos_token" to ids, which are all in Tokens.
	Roles map[string]int32
	// These are nil if the file does not say.
	AddBOS, AddEOS, AddSpacePrefix, NFC *bool
}

// endsOfTurn lists the tokens that end a reply in the supported families. A file names
// only one or two, where generation_config.json had them all.
var endsOfTurn = []string{"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>", "<eos>"}

// Vocabulary returns the tokenizer, whatever its model.
func (f *File) Vocabulary() (*Vocabulary, error) {
	m := f.fields("tokenizer.ggml.")
	flag := func(key string) *bool {
		if !m.has(key) {
			return nil
		}
		return new(get(m, key, false))
	}
	v := &Vocabulary{
		Model: need[string](m, "model"), Pre: get(m, "pre", ""), Tokens: readTokens(m), Merges: list[string](m, "merges"), Roles: map[string]int32{},
		PrependScheme: get(m, "metaspace.prepend_scheme", ""),
		AddBOS:        flag("add_bos_token"), AddEOS: flag("add_eos_token"), AddSpacePrefix: flag("add_space_prefix"), NFC: flag("normalizer.nfc"),
	}
	for role, key := range map[string]string{"bos_token": "bos_token_id", "eos_token": "eos_token_id", "unk_token": "unknown_token_id", "pad_token": "padding_token_id"} {
		// Some files have -1 for none, in an unsigned number.
		if id := get(m, key, int64(-1)); id >= 0 && id < int64(len(v.Tokens)) {
			v.Roles[role] = int32(id)
		}
	}
	if f.architecture.stripsAfterTokens && v.Model == "llama" {
		for i, t := range v.Tokens {
			v.Tokens[i].StripsAfter = (t.Type == Control || t.Type == UserDefined) && t.Text != "<s>" && t.Text != "<|endoftext|>"
		}
	}
	return v, f.explain(m.err)
}

func readTokens(m *fields) []Token {
	texts, types, scores := list[string](m, "tokens"), list[int64](m, "token_type"), list[float32](m, "scores")
	if types != nil && len(types) != len(texts) || scores != nil && len(scores) != len(texts) {
		m.fail("the tokenizer has %d tokens, but %d types and %d scores", len(texts), len(types), len(scores))
		return nil
	}
	tokens := make([]Token, len(texts))
	for i, text := range texts {
		t := Token{Text: text, Type: Normal}
		if types != nil {
			t.Type = TokenType(types[i])
		}
		if scores != nil {
			t.Score = scores[i]
		}
		// Older converters marked no added token as a control token.
		if t.Type == UserDefined && slices.Contains(endsOfTurn, text) {
			t.Type = Control
		}
		tokens[i] = t
	}
	return tokens
}

// ChatTemplates returns the default template and the one for tools. Either may be empty.
func (f *File) ChatTemplates() (standard, toolUse string, err error) {
	m := f.fields("tokenizer.")
	standard, toolUse = get(m, "chat_template", ""), get(m, "chat_template.tool_use", "")
	return standard, toolUse, f.explain(m.err)
}

// GenerationConfig returns the generation_config.json that transformers would have for
// the model: its end-of-text tokens, and any sampling defaults.
func (f *File) GenerationConfig() ([]byte, error) {
	m, keys := f.fields("tokenizer.ggml."), map[string]any{}
	var ends []int64
	for _, key := range []string{"eos_token_id", "eot_token_id", "eom_token_id"} {
		if id := get(m, key, int64(-1)); id >= 0 && id == int64(int32(id)) {
			ends = append(ends, id)
		}
	}
	for id, t := range readTokens(m) {
		if t.Type == Control && slices.Contains(endsOfTurn, t.Text) {
			ends = append(ends, int64(id))
		}
	}
	slices.Sort(ends)
	keys["eos_token_id"] = slices.Compact(ends)

	m.prefix = "general.sampling."
	for key, name := range map[string]string{"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"} {
		if m.has(key) {
			keys[name] = get(m, key, float32(0))
		}
	}
	if m.has("top_k") {
		keys["top_k"] = get(m, "top_k", int64(0))
	}
	data, err := json.Marshal(keys)
	if err != nil {
		m.fail("a sampling default is not a finite number: %w", err)
	}
	return data, f.explain(m.err)
}
