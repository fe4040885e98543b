package tokenizer

import (
	"cmp"
	"encoding/json"
	"slices"
	"strings"
)

// For these classes, transformers' AutoTokenizer takes only the vocabulary, the merges and the
// post-processor from tokenizer.json, and builds the rest of the pipeline itself. It does so for
// GPT2Tokenizer too, but that is not followed: it loses steps such as SmolLM2's split at digits.
const (
	llamaClass  = "LlamaTokenizer"
	qwen2Class  = "Qwen2Tokenizer"
	qwen35Class = "Qwen3_5Tokenizer"
	// These two replace the post-processor as well.
	bertClass       = "BertTokenizer"
	xlmRobertaClass = "XLMRobertaTokenizer"
)

const (
	spaceMark    = "▁"
	qwen2Pattern = `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`
	// qwen35Pattern also counts marks as letters.
	qwen35Pattern = `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`
)

// classSpec holds the fields that choose and configure a class. Both config.json and
// tokenizer_config.json may name the class, and the latter wins.
type classSpec struct {
	ModelType      string `json:"model_type"`
	Class          string `json:"tokenizer_class"`
	Legacy         bool   `json:"legacy"`
	AddPrefixSpace *bool  `json:"add_prefix_space"`
	TruncationSide string `json:"truncation_side"`
	// BertTokenizer
	DoLowerCase          *bool `json:"do_lower_case"`
	TokenizeChineseChars *bool `json:"tokenize_chinese_chars"`
	StripAccents         *bool `json:"strip_accents"`
}

// choose returns the class that rebuilds the pipeline, or "" if tokenizer.json is to be obeyed.
// It never picks one that is for another kind of vocabulary, which would garble the text.
func (c classSpec) choose(spec *tokenizerSpec) string {
	class := strings.TrimSuffix(c.Class, "Fast")
	switch c.ModelType {
	case "llama", "":
	case "qwen3", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe":
		class = cmp.Or(class, qwen2Class)
	case "qwen2":
		class = qwen2Class
	case "qwen3_5_text":
		class = cmp.Or(class, qwen35Class)
	case "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text":
		class = qwen35Class
	case "bert":
		class = cmp.Or(class, bertClass)
	case "xlm-roberta":
		class = cmp.Or(class, xlmRobertaClass)
	default:
		return ""
	}
	var fits bool
	switch kind, byteLevel := spec.Model.kind(), spec.PreTokenizer.hasByteLevel(); class {
	case llamaClass:
		fits = kind == "BPE" && !byteLevel
	case qwen2Class, qwen35Class:
		fits = kind == "BPE" && byteLevel
	case bertClass:
		fits = kind == "WordPiece"
	case xlmRobertaClass:
		fits = kind == "Unigram"
	}
	if !fits {
		return ""
	}
	return class
}

func (s *preTokenizerSpec) hasByteLevel() bool {
	return s != nil && (s.Type == "ByteLevel" || slices.ContainsFunc(s.PreTokenizers, (*preTokenizerSpec).hasByteLevel))
}

// defaultTokens returns the tokens that a class has where the config files lack the key.
func defaultTokens(class string) map[string]json.RawMessage {
	var spellings map[string]string
	switch class {
	case llamaClass:
		spellings = map[string]string{"unk": "<unk>", "bos": "<s>", "eos": "</s>"}
	case qwen2Class, qwen35Class:
		spellings = map[string]string{"unk": "<|endoftext|>", "eos": "<|endoftext|>", "pad": "<|endoftext|>"}
	case bertClass:
		spellings = map[string]string{"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
	case xlmRobertaClass:
		spellings = map[string]string{"unk": "<unk>", "bos": "<s>", "eos": "</s>", "sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"}
	}
	tokens := map[string]json.RawMessage{}
	for role, spelling := range spellings {
		tokens[role+"_token"] = []byte(`"` + spelling + `"`)
	}
	return tokens
}

// rebuild replaces the parts of spec that the config's class does not take from the file.
func (c *config) rebuild(spec *tokenizerSpec) {
	if c.class == "" {
		return
	}
	spec.Model = modelSpec{Vocab: spec.Model.Vocab, Merges: spec.Model.Merges}
	if c.declared != nil {
		spec.AddedTokens = nil
	}
	switch c.class {
	case llamaClass:
		c.rebuildLlama(spec)
	case qwen2Class:
		c.rebuildQwen(spec, qwen2Pattern)
		// The class adds its special tokens once more, which clears their options.
		for _, token := range c.special {
			c.declared = append(c.declared, addedTokenSpec{Content: token.Content, Special: true})
		}
	case qwen35Class:
		c.rebuildQwen(spec, qwen35Pattern)
	case bertClass:
		c.rebuildBERT(spec)
	case xlmRobertaClass:
		c.rebuildXLMRoberta(spec)
	}
}

func (c *config) rebuildLlama(spec *tokenizerSpec) {
	spec.Model.ByteFallback = true
	spec.Normalizer = nil
	spec.PreTokenizer = &preTokenizerSpec{Type: "Metaspace", Split: new(false), metaspaceSpec: metaspaceSpec{
		Replacement: spaceMark, PrependScheme: "first", AddPrefixSpace: c.options.AddPrefixSpace,
	}}
	if c.options.Legacy {
		spec.PreTokenizer.PrependScheme = "always"
	}
	spec.Decoder = &decoderSpec{Type: "Sequence", Decoders: []*decoderSpec{
		{Type: "Replace", Pattern: patternSpec{String: spaceMark}, Content: " "},
		{Type: "ByteFallback"},
		{Type: "Fuse"},
	}}
	if trueByDefault(c.options.AddPrefixSpace) {
		spec.Decoder.Decoders = append(spec.Decoder.Decoders, &decoderSpec{Type: "Strip", Content: " ", Start: 1})
	}
}

func (c *config) rebuildQwen(spec *tokenizerSpec, pattern string) {
	spec.Normalizer = &normalizerSpec{Type: "NFC"}
	spec.PreTokenizer = &preTokenizerSpec{Type: "Sequence", PreTokenizers: []*preTokenizerSpec{
		{Type: "Split", Pattern: patternSpec{Regex: pattern}, Behavior: isolated},
		{Type: "ByteLevel", UseRegex: new(false), metaspaceSpec: metaspaceSpec{AddPrefixSpace: cmp.Or(c.options.AddPrefixSpace, new(false))}},
	}}
	spec.Decoder = &decoderSpec{Type: "ByteLevel"}
}

func (c *config) rebuildBERT(spec *tokenizerSpec) {
	spec.Model.Type, spec.Model.UnkToken, spec.Model.ContinuingSubwordPrefix = "WordPiece", c.named["unk_token"], "##"
	spec.Normalizer = &normalizerSpec{
		Type: "BertNormalizer", HandleChineseChars: c.options.TokenizeChineseChars, StripAccents: c.options.StripAccents, Lowercase: c.options.DoLowerCase,
	}
	spec.PreTokenizer = &preTokenizerSpec{Type: "BertPreTokenizer"}
	spec.PostProcessor = &postProcessorSpec{Type: "BertProcessing", CLS: tokenRef{spelling: c.named["cls_token"]}, SEP: tokenRef{spelling: c.named["sep_token"]}}
	spec.Decoder = &decoderSpec{Type: "WordPiece", Prefix: "##", Cleanup: true}
}

func (c *config) rebuildXLMRoberta(spec *tokenizerSpec) {
	spec.Model.UnkID = new(int32(3))
	// Of the file's normalizers, only the charsmap is kept.
	file := cmp.Or(spec.Normalizer, &normalizerSpec{})
	spec.Normalizer = nil
	for _, step := range append(file.Normalizers, file) {
		if step != nil && step.Type == "Precompiled" {
			spec.Normalizer = cmp.Or(spec.Normalizer, step)
		}
	}
	marks := metaspaceSpec{Replacement: spaceMark, AddPrefixSpace: c.options.AddPrefixSpace}
	spec.PreTokenizer = &preTokenizerSpec{Type: "Sequence", PreTokenizers: []*preTokenizerSpec{
		{Type: "WhitespaceSplit"}, {Type: "Metaspace", metaspaceSpec: marks},
	}}
	spec.PostProcessor = &postProcessorSpec{Type: "RobertaProcessing", CLS: tokenRef{spelling: c.named["bos_token"]}, SEP: tokenRef{spelling: c.named["eos_token"]}}
	spec.Decoder = &decoderSpec{Type: "Metaspace", metaspaceSpec: marks}
}
