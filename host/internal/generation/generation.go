// Package generation reads a checkpoint's own sampling defaults and end-of-text
// tokens.
package generation

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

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

// UnmarshalJSON implements [json.Unmarshaler].
func (t *TokenIDs) UnmarshalJSON(data []byte) error {
	if data[0] != '[' && data[0] != 'n' {
		data = fmt.Appendf(nil, "[%s]", data)
	}
	if json.Unmarshal(data, (*[]int32)(t)) != nil {
		return errors.New("eos_token_id must be a token id or a list of them")
	}
	return nil
}

// Load reads generation_config.json in dir. If that names no end-of-text token,
// or does not exist, config.json's are taken.
func Load(dir string) (Config, error) {
	var cfg Config
	if err := read(filepath.Join(dir, "generation_config.json"), &cfg); err != nil || len(cfg.EOS) > 0 {
		return cfg, err
	}
	var model struct {
		EOS TokenIDs `json:"eos_token_id"`
	}
	err := read(filepath.Join(dir, "config.json"), &model)
	cfg.EOS = model.EOS
	return cfg, err
}

func read(path string, into any) error {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	if err := json.Unmarshal(data, into); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}
