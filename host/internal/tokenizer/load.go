package tokenizer

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/belay-engine/belay/internal/gguf"
)

// tokenizerSpec is tokenizer.json. Its padding and truncation never apply, because transformers
// switches both off unless a call asks for them.
type tokenizerSpec struct {
	AddedTokens   []addedTokenSpec   `json:"added_tokens"`
	Normalizer    *normalizerSpec    `json:"normalizer"`
	PreTokenizer  *preTokenizerSpec  `json:"pre_tokenizer"`
	Model         modelSpec          `json:"model"`
	PostProcessor *postProcessorSpec `json:"post_processor"`
	Decoder       *decoderSpec       `json:"decoder"`
	Truncation    struct {
		Direction string `json:"direction"`
	} `json:"truncation"`
}

// patternSpec is a literal string or a regular expression.
type patternSpec struct {
	String string `json:"String"`
	Regex  string `json:"Regex"`
}

// Load reads tokenizer.json from a model folder, with tokenizer_config.json,
// special_tokens_map.json and config.json when they are present. dir may also be a GGUF file.
func Load(dir string) (*Tokenizer, error) { return LoadWith(dir, LoadOptions{}) }

// LoadOptions changes what a folder's files say.
type LoadOptions struct {
	// Overrides is a JSON object whose members replace those of config.json.
	Overrides string
	// Lowercase adds a first normalizer that lowers the case, as sentence-transformers does.
	Lowercase bool
}

// LoadWith is [Load] with options.
func LoadWith(dir string, opts LoadOptions) (*Tokenizer, error) {
	if gguf.IsFile(dir) {
		file, err := gguf.Open(dir)
		if err != nil {
			return nil, err
		}
		return FromGGUF(file)
	}
	path := filepath.Join(dir, "tokenizer.json")
	var spec tokenizerSpec
	err := readJSON(path, &spec)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, missingTokenizer(dir, err)
	case err != nil:
		return nil, err
	}
	config, err := loadConfig(dir, opts.Overrides, &spec)
	if err != nil {
		return nil, err
	}
	config.rebuild(&spec)
	if opts.Lowercase {
		spec.Normalizer = &normalizerSpec{Type: "Sequence", Normalizers: []*normalizerSpec{{Type: "Lowercase"}, spec.Normalizer}}
	}
	t, err := build(&spec, config)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return t, nil
}

func build(spec *tokenizerSpec, config *config) (*Tokenizer, error) {
	t := &Tokenizer{vocab: spec.Model.Vocab.ids, named: config.named, truncationSide: TruncateRight}
	if strings.EqualFold(cmp.Or(config.options.TruncationSide, spec.Truncation.Direction), "left") {
		t.truncationSide = TruncateLeft
	}
	var err error
	if t.normalizer, err = newNormalizer(spec.Normalizer); err != nil {
		return nil, err
	}
	if t.preTokenizer, err = newPreTokenizer(spec.PreTokenizer); err != nil {
		return nil, err
	}
	t.added = newAddedVocabulary(config.addedTokens(spec.AddedTokens), spec.Model.Vocab, t.normalizer)
	if t.decoder, err = newDecoder(spec.Decoder, spec.Model.Vocab, t.added); err != nil {
		return nil, err
	}
	if err = t.setModel(&spec.Model); err != nil {
		return nil, err
	}
	if t.post, err = t.newPostProcessor(spec.PostProcessor); err != nil {
		return nil, err
	}
	t.wordEncoders.New = func() any { return t.model.newWordEncoder() }
	return t, nil
}

// readJSON decodes a file. Its errors name the file.
func readJSON(path string, into any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	err = json.Unmarshal(data, into)
	var syntax *json.SyntaxError
	switch {
	case errors.As(err, &syntax):
		return fmt.Errorf("%s is truncated or not JSON (byte %d of %d: %w); download it again",
			path, syntax.Offset, len(data), err)
	case err != nil:
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

func missingTokenizer(dir string, cause error) error {
	for _, other := range []struct{ file, kind string }{
		{"tokenizer.model", "a SentencePiece or tiktoken tokenizer.model"},
		{"tekken.json", "a tekken.json"},
		{"vocab.json", "a vocab.json"},
		{"vocab.txt", "a vocab.txt"},
		{"sentencepiece.bpe.model", "a sentencepiece.bpe.model"},
	} {
		if _, err := os.Stat(filepath.Join(dir, other.file)); err == nil {
			return fmt.Errorf("%s has %s but no tokenizer.json; write one with transformers: "+
				"AutoTokenizer.from_pretrained(dir).save_pretrained(dir)", dir, other.kind)
		}
	}
	return fmt.Errorf("the tokenizer is missing: %w", cause)
}

func unsupported(component, name string) error {
	return fmt.Errorf("%s %q is not supported", component, name)
}
