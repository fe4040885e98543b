package host

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/belay-engine/belay/host/internal/chat"
	"github.com/belay-engine/belay/host/internal/generation"
	"github.com/belay-engine/belay/host/internal/grammar"
	"github.com/belay-engine/belay/host/internal/literal"
	"github.com/belay-engine/belay/host/internal/tokenizer"
)

// textModel is the part of a checkpoint that the host reads itself.
type textModel struct {
	tokenizer *tokenizer.Tokenizer
	// template is nil if the checkpoint has no usable one; templateErr says why.
	template    *chat.Template
	templateErr error
	// guard keeps special tokens out of a chat's own text; nil lets them in.
	guard    *literal.Guard
	defaults generation.Config
	// eos lists every token that ends a text.
	eos []int32
	// grammars returns the compiler of constraints, made on first use.
	grammars func() *grammar.Compiler
}

func loadTextModel(dir string, vocabSize int, cfg Config) (*textModel, error) {
	tok, err := tokenizer.Load(dir)
	if err != nil {
		return nil, err
	}
	// Fine-tuning often adds a padding token that the model never sees.
	for id := vocabSize; id < tok.VocabSize(); id++ {
		if !tok.IsSpecial(int32(id)) {
			return nil, fmt.Errorf("tokenizer.json in %s has %d tokens, but the model has %d: they belong to different models", dir, tok.VocabSize(), vocabSize)
		}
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
	} else if m.template, m.templateErr = chat.Load(dir, tok.SpecialTokens()); m.templateErr != nil && !errors.Is(m.templateErr, chat.ErrNoTemplate) {
		cfg.Logger.Warn("chat requests will fail", "error", m.templateErr)
	}
	if m.defaults, err = generation.Load(dir, cfg.GenerationConfig, cfg.OverrideGenerationConfig); err != nil {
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
