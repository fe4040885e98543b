// Package generation reads a checkpoint's own sampling defaults and end-of-text
// tokens.
package generation

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/belay-engine/belay/internal/configjson"
	"github.com/belay-engine/belay/internal/gguf"
)

const fileName = "generation_config.json"

// Config holds the fields of generation_config.json that Belay honours. Like
// vLLM, it does not read do_sample. A nil field is absent from the file.
type Config struct {
	Temperature       *float64 `json:"temperature"`
	TopP              *float64 `json:"top_p"`
	TopK              *int     `json:"top_k"`
	MinP              *float64 `json:"min_p"`
	RepetitionPenalty *float64 `json:"repetition_penalty"`
	MaxNewTokens      *int     `json:"max_new_tokens"`
	EOS               TokenIDs `json:"eos_token_id"`
}

// TokenIDs is a JSON number or a list of them.
type TokenIDs []int32

// UnmarshalJSON implements [encoding/json.Unmarshaler].
func (t *TokenIDs) UnmarshalJSON(data []byte) error {
	if data[0] != '[' && data[0] != 'n' {
		data = fmt.Appendf(nil, "[%s]", data)
	}
	if configjson.Unmarshal(data, (*[]int32)(t)) != nil {
		return errors.New("eos_token_id must be a token id or a list of them")
	}
	return nil
}

// endTokens is the part of config.json that names the end-of-text tokens.
type endTokens struct {
	EOS  givenIDs `json:"eos_token_id"`
	Text struct {
		EOS givenIDs `json:"eos_token_id"`
	} `json:"text_config"`
}

// givenIDs tells a null from a key that is absent.
type givenIDs struct {
	ids   TokenIDs
	given bool
}

func (g *givenIDs) UnmarshalJSON(data []byte) error {
	g.given = true
	return g.ids.UnmarshalJSON(data)
}

// or returns the tokens, or fallback if neither key is there. As in transformers, those
// of text_config count if the top level has none.
func (e endTokens) or(fallback TokenIDs) TokenIDs {
	switch {
	case len(e.EOS.ids) > 0:
		return e.EOS.ids
	case e.EOS.given || e.Text.EOS.given:
		return e.Text.EOS.ids
	}
	return fallback
}

// Load returns the configuration for the checkpoint in dir, which is a folder or a GGUF file.
//
// The sampling defaults come from source, which is "" or "auto" for the
// checkpoint's own file, "vllm" for none, or a folder with such a file. The JSON
// object override, if any, then replaces some. The end-of-text tokens do not
// depend on source: they are those of hfOverrides, which is for config.json, else
// the checkpoint file's, else config.json's.
func Load(dir, hfOverrides, source, override string) (Config, error) {
	own, err := readOwn(dir)
	if err != nil {
		return own, err
	}
	if hfOverrides != "" {
		var overridden endTokens
		if err := configjson.Unmarshal([]byte(hfOverrides), &overridden); err != nil {
			return own, fmt.Errorf("--hf-overrides: %w", err)
		}
		own.EOS = overridden.or(own.EOS)
	}

	var cfg Config
	switch source {
	case "", "auto":
		cfg = own
	case "vllm":
	default:
		if err := read(filepath.Join(source, fileName), &cfg); err != nil {
			return cfg, fmt.Errorf("--generation-config must be auto, vllm or a folder: %w", err)
		}
	}
	cfg.EOS = own.EOS
	if override != "" {
		if err := configjson.UnmarshalKnown([]byte(override), &cfg); err != nil {
			return cfg, fmt.Errorf("--override-generation-config: %w", err)
		}
	}
	return cfg, nil
}

// readOwn returns the checkpoint's own defaults and end-of-text tokens.
func readOwn(dir string) (own Config, err error) {
	if gguf.IsFile(dir) {
		file, err := gguf.Open(dir)
		if err != nil {
			return own, err
		}
		data, err := file.GenerationConfig()
		if err == nil {
			err = configjson.Unmarshal(data, &own)
		}
		return own, err
	}
	if err := read(filepath.Join(dir, fileName), &own); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return own, err
	}
	if len(own.EOS) == 0 {
		var model endTokens
		err = read(filepath.Join(dir, "config.json"), &model)
		own.EOS = model.or(nil)
	}
	return own, err
}

func read(path string, into any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := configjson.Unmarshal(data, into); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}
