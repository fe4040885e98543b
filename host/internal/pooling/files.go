package pooling

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/belay-engine/belay/internal/configjson"
	"github.com/belay-engine/belay/internal/textfile"
	"github.com/belay-engine/belay/plugin"
)

// The classes of sentence-transformers' modules that Belay computes.
const (
	transformer   = "Transformer"
	poolingModule = "Pooling"
	normalize     = "Normalize"
	logitScore    = "LogitScore"
)

// modelFile holds the settings that belong to no one module.
const modelFile = "config_sentence_transformers.json"

// modules is the pipeline that modules.json lists.
type modules []module

type module struct {
	Path string `json:"path"`
	Type string `json:"type"`
}

// class leaves out the Python package, which changes between releases.
func (m module) class() string { return m.Type[strings.LastIndexByte(m.Type, '.')+1:] }

func (ms modules) has(class string) bool {
	return slices.ContainsFunc(ms, func(m module) bool { return m.class() == class })
}

func readModules(dir string) (ms modules, err error) {
	return ms, readOptional(filepath.Join(dir, "modules.json"), &ms)
}

// readOptional leaves v as it is if there is no such file.
func readOptional(path string, v any) error {
	if err := read(path, v); !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENOTDIR) {
		return err
	}
	return nil
}

func read(path string, v any) error {
	text, err := textfile.Read(path)
	if err != nil {
		return err
	}
	if err := configjson.Unmarshal([]byte(text), v); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// only refuses a pipeline that is not the classes in their order, of which any may be missing.
func (ms modules) only(dir string, classes ...string) error {
	rest := classes
	for _, m := range ms {
		at := slices.Index(rest, m.class())
		if at < 0 || m.Path != "" && (m.class() == transformer || !filepath.IsLocal(m.Path)) {
			return fmt.Errorf("%s: the module %s in %q is not supported; Belay runs %s, in that order and with the first in the model's own folder",
				filepath.Join(dir, "modules.json"), m.Type, m.Path, strings.Join(classes, ", "))
		}
		rest = rest[at+1:]
	}
	return nil
}

// configOf returns the path of the settings of a module that the pipeline has.
func (ms modules) configOf(dir, class string) string {
	return filepath.Join(dir, ms[slices.IndexFunc(ms, func(m module) bool { return m.class() == class })].Path, "config.json")
}

func (c *Config) readEmbedder(dir string, ms modules) error {
	if err := ms.only(dir, transformer, poolingModule, normalize); err != nil || !ms.has(poolingModule) {
		return err
	}
	path := ms.configOf(dir, poolingModule)
	var keys map[string]json.RawMessage
	if err := read(path, &keys); err != nil {
		return err
	}
	c.ExcludesPrompt = string(keys["include_prompt"]) == "false"
	// Older releases have a switch for each mode, and newer ones a name or a list of them.
	var modes []string
	if mode, ok := keys["pooling_mode"]; ok {
		if modes = make([]string, 1); json.Unmarshal(mode, &modes[0]) != nil && json.Unmarshal(mode, &modes) != nil {
			return fmt.Errorf("%s: pooling_mode must be a string or a list of them", path)
		}
	} else {
		for _, key := range slices.Sorted(maps.Keys(keys)) {
			if mode, ok := strings.CutPrefix(key, "pooling_mode_"); ok && string(keys[key]) != "false" {
				modes = append(modes, mode)
			}
		}
	}
	switch mode := strings.Join(modes, " and "); mode {
	case "cls", "cls_token":
		c.Method = plugin.PoolFirst
	case "mean", "mean_tokens", "":
		c.Method = plugin.PoolMean
	case "lasttoken":
		c.Method = plugin.PoolLast
	default:
		return fmt.Errorf("%s: pooling by %s is not supported, only by one of cls, mean and lasttoken", path, mode)
	}
	return nil
}

// readClassifier takes the activation that config.json names, unless a newer file has one.
func (c *Config) readClassifier(dir string, ms modules, activation string) error {
	var newer struct {
		Activation string `json:"activation_fn"`
	}
	if err := cmp.Or(ms.only(dir, transformer, logitScore), readOptional(filepath.Join(dir, modelFile), &newer)); err != nil {
		return err
	}
	switch activation = cmp.Or(newer.Activation, activation, "Sigmoid"); (module{Type: activation}).class() {
	case "Sigmoid":
		c.Activate = true
	case "Identity":
	default:
		return fmt.Errorf("%s: the activation %s is not supported, only Sigmoid and Identity", dir, activation)
	}
	if n := len(c.LabelPieces); n > 0 || !ms.has(logitScore) {
		if n > 2 {
			return fmt.Errorf("classifier_from_token has %d tokens, but a score takes one or two, such as [\"no\", \"yes\"]", n)
		}
		return nil
	}
	var labels struct {
		True  *int32 `json:"true_token_id"`
		False *int32 `json:"false_token_id"`
	}
	path := ms.configOf(dir, logitScore)
	if err := read(path, &labels); err != nil {
		return err
	} else if labels.True == nil {
		return fmt.Errorf("%s has no true_token_id", path)
	}
	if labels.False != nil {
		c.Labels = append(c.Labels, *labels.False)
	}
	c.Labels = append(c.Labels, *labels.True)
	return nil
}

// readTransformer finds how a text becomes tokens. Newer releases leave the longest text
// to the tokenizer's file.
func (c *Config) readTransformer(dir string) error {
	var own struct {
		MaxTokens  int             `json:"max_seq_length"`
		Lowercase  bool            `json:"do_lower_case"`
		Modalities map[string]any  `json:"modality_config"`
		Processing json.RawMessage `json:"processing_kwargs"`
	}
	var tokenizer struct {
		// transformers writes 1e30 for no limit.
		MaxTokens float64 `json:"model_max_length"`
	}
	_ = readOptional(filepath.Join(dir, "tokenizer_config.json"), &tokenizer) // A bad file is the tokenizer's to report.
	path := filepath.Join(dir, "sentence_bert_config.json")
	if err := readOptional(path, &own); err != nil {
		return err
	}
	var processing struct {
		Template struct {
			AddGenerationPrompt bool `json:"add_generation_prompt"`
		} `json:"chat_template"`
	}
	if err := configjson.UnmarshalKnown([]byte(cmp.Or(string(own.Processing), "{}")), &processing); err != nil && string(own.Processing) != "null" {
		return fmt.Errorf("%s: of processing_kwargs, only chat_template's add_generation_prompt is supported: %w", path, err)
	}
	c.MaxTokens, c.Lowercase = cmp.Or(own.MaxTokens, int(min(tokenizer.MaxTokens, 1<<30))), own.Lowercase
	// With classifier_from_token, vLLM's clients send the markup themselves.
	c.UsesTemplate, c.AddGenerationPrompt = own.Modalities["message"] != nil && len(c.LabelPieces) == 0, processing.Template.AddGenerationPrompt
	return nil
}

// readPrompts reads the defaults of sentence-transformers' encode and predict.
func (c *Config) readPrompts(dir string) error {
	var file struct {
		Prompts map[string]string `json:"prompts"`
		Default string            `json:"default_prompt_name"`
		Width   int               `json:"truncate_dim"`
	}
	path := filepath.Join(dir, modelFile)
	if err := readOptional(path, &file); err != nil {
		return err
	}
	c.Prompts, c.Width = file.Prompts, file.Width
	if file.Default == "" || len(c.LabelPieces) > 0 {
		return nil
	}
	var known bool
	if c.DefaultPrompt, known = c.Prompts[file.Default]; !known {
		return fmt.Errorf("%s: default_prompt_name is %q, which is not among its prompts", path, file.Default)
	}
	return nil
}
