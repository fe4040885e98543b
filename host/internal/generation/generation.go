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

// Load returns the configuration for the checkpoint in dir.
//
// The sampling defaults come from source, which is "" or "auto" for the
// checkpoint's own file, "vllm" for none, or a folder with such a file. The JSON
// object override, if any, then replaces some. The end-of-text tokens do not
// depend on source: they are those of hfOverrides, which is for config.json, else
// the checkpoint file's, else config.json's.
func Load(dir, hfOverrides, source, override string) (Config, error) {
	var own, model Config
	if err := read(filepath.Join(dir, fileName), &own); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return own, err
	}
	if len(own.EOS) == 0 {
		if err := read(filepath.Join(dir, "config.json"), &model); err != nil {
			return own, err
		}
		own.EOS = model.EOS
	}
	if hfOverrides != "" {
		ends := struct {
			EOS TokenIDs `json:"eos_token_id"`
		}{own.EOS}
		if err := configjson.Unmarshal([]byte(hfOverrides), &ends); err != nil {
			return own, fmt.Errorf("--hf-overrides: %w", err)
		}
		own.EOS = ends.EOS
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
