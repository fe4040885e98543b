package host

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"

	"github.com/belay-engine/belay/host/internal/chat"
	"github.com/belay-engine/belay/host/internal/generation"
	"github.com/belay-engine/belay/host/internal/grammar"
	"github.com/belay-engine/belay/host/internal/literal"
	"github.com/belay-engine/belay/host/internal/tokenizer"
	"github.com/belay-engine/belay/internal/configjson"
	"github.com/belay-engine/belay/internal/gguf"
)

// textModel is the part of a checkpoint that the host reads itself.
type textModel struct {
	tokenizer *tokenizer.Tokenizer
	// template is nil if the checkpoint has no usable one; templateErr says why.
	template    *chat.Template
	templateErr error
	// needsParts means that the template takes even plain text only as a list.
	needsParts bool
	// guard keeps special tokens out of a chat's own text; nil lets them in.
	guard    *literal.Guard
	defaults generation.Config
	// eos lists every token that ends a text.
	eos []int32
	// grammars returns the compiler of constraints, made on first use.
	grammars func() *grammar.Compiler
}

// loadTokenizer refuses a tokenizer with ordinary tokens that the model has no rows
// for, unless vocabSize is zero.
func loadTokenizer(dirs folders, vocabSize int, cfg Config, lowercase bool) (*tokenizer.Tokenizer, error) {
	overrides := cfg.HFOverrides
	if dirs.tokenizer != dirs.model {
		overrides = "" // A config.json beside that tokenizer is another model's.
	}
	tok, err := tokenizer.LoadWith(dirs.tokenizer, tokenizer.LoadOptions{Overrides: overrides, Lowercase: lowercase})
	if (errors.Is(err, fs.ErrNotExist) || err != nil && gguf.IsFile(dirs.tokenizer)) && cfg.Tokenizer == "" {
		return nil, fmt.Errorf("%w. Use --tokenizer to take one from elsewhere", err)
	} else if err != nil {
		return nil, err
	}
	// Fine-tuning often adds a padding token that the model never sees.
	for id := vocabSize; vocabSize > 0 && id < tok.VocabSize(); id++ {
		if !tok.IsSpecial(int32(id)) {
			return nil, fmt.Errorf("the tokenizer in %s has %d tokens, but the model has %d: they belong to different models. Name the model's own with --tokenizer",
				dirs.tokenizer, tok.VocabSize(), vocabSize)
		}
	}
	return tok, nil
}

// precheckTokenizer checks the tokenizer before the plugin can say how many tokens
// the model has.
func precheckTokenizer(dirs folders, cfg Config) error {
	if dirs.header != nil && dirs.tokenizer == dirs.model {
		if _, err := tokenizer.FromGGUF(dirs.header); err != nil {
			return fmt.Errorf("%w. Use --tokenizer to take one from elsewhere", err)
		}
		return nil
	}
	var model struct {
		VocabSize int `json:"vocab_size"`
	}
	_ = configjson.ReadTextModel(dirs.model, cfg.HFOverrides, &model) // A bad file is the plugin's to report.
	_, err := loadTokenizer(dirs, model.VocabSize, cfg, false)
	return err
}

func loadTextModel(dirs folders, vocabSize int, cfg Config, f features) (*textModel, error) {
	tok, err := loadTokenizer(dirs, vocabSize, cfg, f.pooling.Lowercase)
	if err != nil {
		return nil, err
	}
	m := &textModel{tokenizer: tok}
	m.grammars = sync.OnceValue(func() *grammar.Compiler { return m.newCompiler(vocabSize) })
	if !cfg.AllowSpecialTokensInMessages {
		m.guard = literal.NewGuard(tok.SpecialSpellings())
	}
	if cfg.ChatTemplate != "" {
		if m.template, err = chat.Parse(cfg.ChatTemplate, tok.SpecialTokens()); err != nil {
			return nil, fmt.Errorf("--chat-template: %w", err)
		}
	} else if m.template, m.templateErr = chat.Load(dirs.tokenizer, tok.SpecialTokens()); m.templateErr != nil && !errors.Is(m.templateErr, chat.ErrNoTemplate) {
		cfg.Logger.Warn("chat requests will fail", "error", m.templateErr)
	}
	if m.needsParts = m.template != nil && m.template.NeedsParts(); m.needsParts && cfg.ContentFormat == asString {
		return nil, errors.New("--chat-template-content-format is string, but the chat template would drop or refuse a text in that form; leave the flag out")
	}
	if m.defaults, err = generation.Load(dirs.model, cfg.HFOverrides, cfg.GenerationConfig, cfg.OverrideGenerationConfig); err != nil {
		return nil, err
	}

	m.eos = slices.Clone(m.defaults.EOS)
	if id, ok := tok.EOS(); ok {
		m.eos = append(m.eos, id)
	}
	// The model cannot produce a token beyond its vocabulary.
	m.eos = slices.DeleteFunc(m.eos, func(id int32) bool { return id < 0 || int(id) >= vocabSize })
	slices.Sort(m.eos)
	m.eos = slices.Compact(m.eos)
	return m, nil
}
