package tokenizer

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/belay-engine/belay/internal/gguf"
)

// maxPieceBytes bounds the work of finding the pairs that spell a piece.
const maxPieceBytes = 1 << 10

// namedPreTokenizer is what a GGUF file leaves out of a byte-level tokenizer.json, and only names.
type namedPreTokenizer struct {
	names []string
	// patterns cut the text in turn.
	patterns []string
	// nfc and addsBOS hold for a file that does not say.
	ignoreMerges, nfc, addsBOS bool
}

func namedPreTokenizers() []namedPreTokenizer {
	const (
		contraction = `(?i:'s|'t|'re|'ve|'m|'ll|'d)`
		lead        = `[^\r\n\p{L}\p{N}]?`
		upper       = `[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]`
		lower       = `[\p{Ll}\p{Lm}\p{Lo}\p{M}]`
		spaces      = `|\s*[\r\n]+|\s+(?!\S)|\s+`
		symbols     = `| ?[^\s\p{L}\p{N}]+[\r\n/]*`
		cl100k      = contraction + `|` + lead + `\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*` + spaces
		tekken      = lead + upper + `*` + lower + `+|` + lead + upper + `+` + lower + `*|\p{N}` + symbols + spaces
		o200k       = lead + upper + `*` + lower + `+` + contraction + `?|` + lead + upper + `+` + lower + `*` + contraction + `?|\p{N}{1,3}` + symbols + spaces
	)
	return []namedPreTokenizer{
		{names: []string{"llama-bpe", "llama3", "llama-v3"}, patterns: []string{cl100k}, ignoreMerges: true, addsBOS: true},
		{names: []string{"dbrx", "smaug-bpe"}, patterns: []string{cl100k}},
		{names: []string{"qwen2", "deepseek-r1-qwen"}, patterns: []string{qwen2Pattern}, nfc: true},
		{names: []string{"qwen35"}, patterns: []string{qwen35Pattern}, nfc: true},
		{names: []string{"tekken", "pixtral"}, patterns: []string{tekken}, ignoreMerges: true, addsBOS: true},
		{names: []string{"gpt-4o"}, patterns: []string{o200k}},
		{names: []string{"smollm", "refact", "starcoder"}, patterns: []string{`\p{N}`, byteLevelPattern}},
		{names: []string{"gpt-2"}, patterns: []string{byteLevelPattern}},
	}
}

// FromGGUF returns the tokenizer in a GGUF file's header.
func FromGGUF(file *gguf.File) (*Tokenizer, error) {
	v, err := file.Vocabulary()
	if err != nil {
		return nil, err
	}
	t, err := fromVocabulary(v)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", file.Paths[0], err)
	}
	return t, nil
}

func fromVocabulary(v *gguf.Vocabulary) (*Tokenizer, error) {
	spec, c := &tokenizerSpec{Model: modelSpec{Vocab: vocabulary{ids: make(map[string]int32, len(v.Tokens))}}}, &config{named: map[string]string{}}
	for role, id := range v.Roles {
		c.named[role] = v.Tokens[id].Text
		// As in transformers, a role makes an added token special.
		if v.Tokens[id].Type == gguf.UserDefined {
			v.Tokens[id].Type = gguf.Control
		}
	}
	for id, token := range v.Tokens {
		if len(token.Text) > maxPieceBytes {
			return nil, fmt.Errorf("token %d has %d bytes, and no tokenizer has more than %d", id, len(token.Text), maxPieceBytes)
		}
		if token.Type != gguf.Unused { // Those pad the vocabulary to the size of the embedding.
			spec.Model.Vocab.ids[token.Text] = int32(id)
		}
		if token.Type == gguf.Control || token.Type == gguf.Unknown || token.Type == gguf.UserDefined {
			spec.AddedTokens = append(spec.AddedTokens, addedTokenSpec{Content: token.Text, Special: token.Type != gguf.UserDefined, RStrip: token.StripsAfter})
		}
	}
	addsBOS := true
	switch v.Model {
	case "gpt2":
		pre, err := findPreTokenizer(v.Pre)
		if err != nil {
			return nil, err
		}
		pre.describe(spec, v)
		addsBOS = pre.addsBOS
	case "llama":
		describeSentencePiece(spec, c, v)
	default:
		return nil, fmt.Errorf("the tokenizer model %q is not supported, only gpt2 and llama", v.Model)
	}
	t, err := build(spec, c)
	if err != nil {
		return nil, err
	}
	var prefix, suffix []int32
	if id, ok := v.Roles["bos_token"]; ok && *cmp.Or(v.AddBOS, &addsBOS) {
		prefix = []int32{id}
	}
	if id, ok := v.Roles["eos_token"]; ok && *cmp.Or(v.AddEOS, new(false)) {
		suffix = []int32{id}
	}
	t.post = surround(prefix, suffix)
	return t, nil
}

func findPreTokenizer(name string) (namedPreTokenizer, error) {
	var known []string
	for _, pre := range namedPreTokenizers() {
		if slices.Contains(pre.names, name) {
			return pre, nil
		}
		known = append(known, pre.names...)
	}
	if name == "" {
		name = "default" // That is llama.cpp's name for a guess.
	}
	return namedPreTokenizer{}, fmt.Errorf("%w, only %s", unsupported("the pre-tokenizer", name), strings.Join(known, ", "))
}

func (pre namedPreTokenizer) describe(spec *tokenizerSpec, v *gguf.Vocabulary) {
	if *cmp.Or(v.NFC, &pre.nfc) {
		spec.Normalizer = &normalizerSpec{Type: "NFC"}
	}
	var steps []*preTokenizerSpec
	for _, pattern := range pre.patterns {
		steps = append(steps, &preTokenizerSpec{Type: "Split", Pattern: patternSpec{Regex: pattern}, Behavior: isolated})
	}
	steps = append(steps, &preTokenizerSpec{Type: "ByteLevel", UseRegex: new(false), metaspaceSpec: metaspaceSpec{AddPrefixSpace: new(false)}})
	spec.PreTokenizer, spec.Decoder = &preTokenizerSpec{Type: "Sequence", PreTokenizers: steps}, &decoderSpec{Type: "ByteLevel"}
	spec.Model.IgnoreMerges = pre.ignoreMerges
	spec.Model.Merges = slices.Grow(spec.Model.Merges, len(v.Merges))
	for _, merge := range v.Merges {
		spec.Model.Merges = append(spec.Model.Merges, merge)
	}
}

// describeSentencePiece builds the pipeline of transformers' Llama class. Unless the file
// says otherwise, a space goes before the text after every added token, as in llama.cpp.
func describeSentencePiece(spec *tokenizerSpec, c *config, v *gguf.Vocabulary) {
	c.options = classSpec{Legacy: v.PrependScheme != "first", AddPrefixSpace: v.AddSpacePrefix}
	if v.PrependScheme == "never" {
		c.options.AddPrefixSpace = new(false)
	}
	c.rebuildLlama(spec)
	spec.Model.UnkToken, spec.Model.FuseUnk = c.named["unk_token"], true

	pieces := make([]piece, 0, len(v.Tokens))
	for id, token := range v.Tokens {
		if token.Type == gguf.Normal {
			pieces = append(pieces, piece{token.Text, merge{id: int32(id)}})
		}
	}
	score := func(p piece) float32 { return v.Tokens[p.id].Score }
	slices.SortStableFunc(pieces, func(a, b piece) int { return cmp.Compare(score(b), score(a)) })
	// From a tokenizer.json, the converter gives every piece one score. The ids are then in the order of merging.
	scored := len(pieces) > 0 && score(pieces[0]) != score(pieces[len(pieces)-1])
	for i := 1; i < len(pieces); i++ {
		if pieces[i].rank = int32(i); scored && score(pieces[i]) == score(pieces[i-1]) {
			pieces[i].rank = pieces[i-1].rank
		}
	}
	spec.Model.pieces = pieces
}
