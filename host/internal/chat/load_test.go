package chat

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	jinjaFile  = "chat_template.jinja"
	jsonFile   = "chat_template.json"
	toolsFile  = "additional_chat_templates/tool_use.jinja"
	configFile = "tokenizer_config.json"
)

type files = map[string]string

func loadFiles(t *testing.T, contents files) (*Template, error) {
	dir := t.TempDir()
	for name, content := range contents {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
	}
	return Load(dir, map[string]string{"bos_token": "<s>"})
}

func TestLoadChoosesAmongTemplates(t *testing.T) {
	const (
		inConfig = `{"chat_template":"{{ bos_token }}config"}`
		inJSON   = `{"chat_template":"json"}`
	)
	for name, tc := range map[string]struct {
		files               files
		want, wantWithTools *string
	}{
		"config":            {files{configFile: inConfig}, new("<s>config"), new("<s>config")},
		"json beats config": {files{configFile: inConfig, jsonFile: inJSON}, new("json"), new("json")},
		"jinja beats both":  {files{configFile: inConfig, jsonFile: inJSON, jinjaFile: "jinja\n"}, new("jinja"), new("jinja")},
		"named": {files{configFile: `{"chat_template":[{"name":"rag","template":"{%"},
			{"name":"tool_use","template":"tools"},{"name":"default","template":"plain"}]}`}, new("plain"), new("tools")},
		"a file for tools":      {files{configFile: inConfig, jinjaFile: "plain", toolsFile: "tools"}, new("plain"), new("tools")},
		"only a file for tools": {files{configFile: inConfig, toolsFile: "tools"}, nil, new("tools")},
		"only for tools":        {files{configFile: `{"chat_template":[{"name":"tool_use","template":"tools"}]}`}, nil, new("tools")},
	} {
		t.Run(name, func(t *testing.T) {
			template, err := loadFiles(t, tc.files)
			require.NoError(t, err)
			assertRenders(t, template, Input{Messages: oneMessage()}, tc.want)
			assertRenders(t, template, Input{Messages: oneMessage(), Tools: []byte(`[{}]`)}, tc.wantWithTools)
		})
	}
}

func TestTemplateInItsOwnFileUsesPythonMethods(t *testing.T) {
	template, err := loadFiles(t, files{
		jinjaFile: `{% for m in messages[::-1] %}{% generation %}{{ m.content.split('|')[-1].strip() }}{% endgeneration %}{% endfor %}`,
	})
	require.NoError(t, err)
	assertRenders(t, template, Input{Messages: []Message{{Content: "a| oak "}, {Content: "b| elm"}}}, new("elmoak"))
}

func TestMissingTemplateIsErrNoTemplate(t *testing.T) {
	for _, contents := range []files{nil, {configFile: `{}`}, {configFile: `{"chat_template":null}`}} {
		_, err := loadFiles(t, contents)
		assert.ErrorIs(t, err, ErrNoTemplate)
	}
}

func TestBrokenTemplateIsReportedAtLoadWithItsFile(t *testing.T) {
	for want, contents := range map[string]files{
		"chat_template.jinja: line 1":           {jinjaFile: "{% if", configFile: `{"chat_template":"fine"}`},
		"tool_use.jinja: line 1":                {jinjaFile: "fine", toolsFile: "{{"},
		"tokenizer_config.json: line 1":         {configFile: `{"chat_template":[{"name":"tool_use","template":"{{"}]}`},
		"tokenizer_config.json: unexpected end": {configFile: `{"chat_template":`},
		"neither a string nor a list":           {jsonFile: `{"chat_template":7}`},
	} {
		_, err := loadFiles(t, contents)
		assert.ErrorContains(t, err, want)
		assert.NotErrorIs(t, err, ErrNoTemplate)
	}
}

// The text is what DeepSeek's encoder gives for this conversation.
func TestDeepSeekV32GetsTheBuiltInTemplate(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(`{"model_type":"deepseek_v32"}`), 0o600))
	template, err := Load(dir, nil)
	require.NoError(t, err)
	prompt, err := template.Render(t.Context(), Input{AddGenerationPrompt: true, Kwargs: []byte(`{"thinking":true}`), Messages: []Message{
		{Role: "user", Content: "a"}, {Role: "assistant", Content: "b", Extra: []byte(`{"reasoning_content":"old"}`)}, {Role: "user", Content: "c"},
		{Role: "assistant", Extra: []byte(`{"reasoning_content":"new","tool_calls":[{"function":{"name":"f","arguments":{"s":"x","n":[1]}}}]}`)},
		{Role: "tool", Content: "d"},
	}})
	require.NoError(t, err)
	assert.Equal(t, `<｜begin▁of▁sentence｜><｜User｜>a<｜Assistant｜></think>b<｜end▁of▁sentence｜><｜User｜>c<｜Assistant｜><think>new</think>

<｜DSML｜function_calls>
<｜DSML｜invoke name="f">
<｜DSML｜parameter name="s" string="true">x</｜DSML｜parameter>
<｜DSML｜parameter name="n" string="false">[1]</｜DSML｜parameter>
</｜DSML｜invoke>
</｜DSML｜function_calls><｜end▁of▁sentence｜>

<function_results>
<result>d</result>
</function_results>

<think>`, prompt)

	prompt, err = template.Render(t.Context(), Input{Tools: []byte(`[{"function":{"name":"f"}}]`), Messages: []Message{{Role: "user", Content: "a"}}})
	require.NoError(t, err)
	assert.Contains(t, prompt, "in <function_results>.\nEach line below")
	assert.Contains(t, prompt, "<functions>\n{\"name\": \"f\"}\n</functions>\n<｜User｜>a")
}
