package chat

import (
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/belay-engine/belay/internal/gguf"

	"github.com/tidwall/gjson"
)

// DeepSeekV32 is the name of the built-in template of DeepSeek V3.2, which is also that
// model's type. [Parse] takes it in place of a source.
const DeepSeekV32 = "deepseek_v32"

//go:embed deepseek_v32.jinja
var deepSeekV32Source string

// sources holds a checkpoint's templates by name.
type sources map[string]string

// Load parses the chat template of the checkpoint in dir, from the first of
// chat_template.jinja, chat_template.json and tokenizer_config.json that has
// one. Of named templates, "tool_use" serves input with tools and "default" the
// rest. additional_chat_templates/tool_use.jinja goes with chat_template.jinja.
// dir may also be a GGUF file.
// DeepSeek V3.2, which has none of these, gets the built-in one.
func Load(dir string, specialTokens map[string]string) (*Template, error) {
	t := newTemplate(specialTokens)
	if gguf.IsFile(dir) {
		if err := t.addGGUF(dir); err != nil {
			return nil, err
		}
		return t, nil
	}
	toolUse := filepath.Join("additional_chat_templates", "tool_use.jinja")
	for _, names := range [][]string{{"chat_template.jinja", toolUse}, {"chat_template.json"}, {"tokenizer_config.json"}} {
		for _, name := range names {
			path := filepath.Join(dir, name)
			found, err := readSources(path)
			if err != nil {
				return nil, err
			}
			if name == toolUse {
				found = sources{"tool_use": found["default"]}
			}
			if err := t.add(path, found); err != nil {
				return nil, err
			}
		}
		if t.standard != nil || t.toolUse != nil {
			return t, nil
		}
	}
	// A bad config.json is for the loader of the model to report.
	if config, _ := os.ReadFile(filepath.Join(dir, "config.json")); gjson.GetBytes(config, "model_type").Str == DeepSeekV32 {
		return Parse(DeepSeekV32, specialTokens)
	}
	return nil, fmt.Errorf("%w in %s; use an instruction-tuned model, or add a chat_template.jinja", ErrNoTemplate, dir)
}

// add compiles the templates that were found in a file.
func (t *Template) add(path string, found sources) (err error) {
	if source := found["default"]; source != "" {
		t.standard, err = compile(source)
	}
	if source := found["tool_use"]; source != "" && err == nil {
		t.toolUse, err = compile(source)
	}
	if err != nil {
		return fmt.Errorf("chat template in %s: %w", path, err)
	}
	return nil
}

func (t *Template) addGGUF(path string) error {
	file, err := gguf.Open(path)
	if err != nil {
		return err
	}
	standard, toolUse, err := file.ChatTemplates()
	switch {
	case err != nil:
		return err
	case standard == "" && toolUse == "":
		return fmt.Errorf("%w in %s; use an instruction-tuned model, or give --chat-template", ErrNoTemplate, path)
	}
	return t.add(path, sources{"default": standard, "tool_use": toolUse})
}

func readSources(path string) (sources, error) {
	data, err := os.ReadFile(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, err
	case filepath.Ext(path) == ".jinja":
		return sources{"default": string(data)}, nil
	}
	var config struct {
		ChatTemplate sources `json:"chat_template"`
	}
	if err := json.Unmarshal(data, &config); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return config.ChatTemplate, nil
}

func (s *sources) UnmarshalJSON(data []byte) error {
	var single string
	if json.Unmarshal(data, &single) == nil {
		*s = sources{"default": single}
		return nil
	}
	var list []struct{ Name, Template string }
	if json.Unmarshal(data, &list) != nil {
		return errors.New("chat_template is neither a string nor a list of named templates")
	}
	*s = sources{}
	for _, named := range list {
		(*s)[named.Name] = named.Template
	}
	return nil
}
