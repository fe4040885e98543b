package chat

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ardanlabs/jinja"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const oneMessage = `[{"role":"user","content":"hi"}]`

// fixture is written by scripts/fixtures/chat.py. A nil prompt means that
// transformers raised an exception.
type fixture struct {
	Inputs map[string]struct {
		Messages, Tools, Kwargs json.RawMessage
		AddGenerationPrompt     bool `json:"add_generation_prompt"`
		ContinueFinalMessage    bool `json:"continue_final_message"`
	}
	Templates map[string]map[string]*string
	Snippets  map[string]*string
}

func readFixture(t testing.TB) fixture {
	var f fixture
	require.NoError(t, json.Unmarshal([]byte(readTestdata(t, "expected.json")), &f))
	require.NotEmpty(t, f.Templates)
	require.NotEmpty(t, f.Snippets)
	return f
}

func readTestdata(t testing.TB, name string) string {
	data, err := os.ReadFile(filepath.Join("testdata", name))
	require.NoError(t, err)
	return string(data)
}

// mustParse uses the special tokens and the date of the fixture script.
func mustParse(t testing.TB, source string) *Template {
	t.Helper()
	template, err := Parse(source, map[string]string{"bos_token": "<s>", "eos_token": "</s>"})
	require.NoError(t, err)
	template.now = func() time.Time { return time.Date(2031, 3, 4, 17, 5, 9, 0, time.UTC) }
	return template
}

func assertRenders(t *testing.T, template *Template, in Input, want *string) {
	t.Helper()
	got, err := template.Render(t.Context(), in)
	if want == nil {
		require.Error(t, err, "rendered %q", got)
		assert.NotContains(t, err.Error(), "engine failed")
		return
	}
	require.NoError(t, err)
	assert.Equal(t, *want, got)
}

func TestTemplatesRenderAsInTransformers(t *testing.T) {
	f := readFixture(t)
	for file, prompts := range f.Templates {
		t.Run(file, func(t *testing.T) {
			template := mustParse(t, readTestdata(t, "templates/"+file))
			for name, want := range prompts {
				t.Run(name, func(t *testing.T) { assertRenders(t, template, Input(f.Inputs[name]), want) })
			}
		})
	}
}

func TestSnippetsRenderAsInTransformers(t *testing.T) {
	f := readFixture(t)
	for source, want := range f.Snippets {
		t.Run(source, func(t *testing.T) { assertRenders(t, mustParse(t, source), Input(f.Inputs["snippet"]), want) })
	}
}

func TestToolsKeepTheirOrderAndCharactersInConcurrentRenders(t *testing.T) {
	template := mustParse(t, "{{ tools[0] | tojson }}")
	in := Input{
		Messages: []byte(oneMessage),
		Tools:    []byte(`[{"description":"w \u003c 9 \u0026 é","properties":{"width":{},"depth":{},"angle":{}}}]`),
	}
	var group sync.WaitGroup
	for range 50 {
		group.Go(func() {
			got, err := template.Render(t.Context(), in)
			assert.NoError(t, err)
			assert.Equal(t, `{"description": "w < 9 & é", "properties": {"width": {}, "depth": {}, "angle": {}}}`, got)
		})
	}
	group.Wait()
}

func TestEmptyToolsMeanNone(t *testing.T) {
	for _, tools := range []string{"", "null", " [ ] "} {
		assertRenders(t, mustParse(t, "{{ tools }}"), Input{Messages: []byte(oneMessage), Tools: []byte(tools)}, new("None"))
	}
}

func TestKwargsReplaceOnlySpecialTokens(t *testing.T) {
	template := mustParse(t, "{{ bos_token }} {{ messages[0].content }} {{ tools }} {{ add_generation_prompt }}")
	kwargs := `{"bos_token":"B","messages":[],"tools":[1],"add_generation_prompt":true,"__print":0}`
	assertRenders(t, template, Input{Messages: []byte(oneMessage), Kwargs: []byte(kwargs)}, new("B hi None False"))
}

func TestBadInputIsRefusedByName(t *testing.T) {
	template := mustParse(t, "{{ raise_exception('no ' ~ mood) if mood }}")
	messages := []byte(oneMessage)
	for want, in := range map[string]Input{
		"messages must be an array":      {},
		"at least one":                   {Messages: []byte(`[]`)},
		"one object":                     {Messages: []byte(`["hi"]`)},
		"messages: invalid JSON":         {Messages: []byte(`[{"role"`)},
		"more data follows":              {Messages: []byte(oneMessage + "[]")},
		"nested more than 200 deep":      {Messages: []byte(strings.Repeat("[", 1<<20))},
		"tools must be an array":         {Messages: messages, Tools: []byte(`{}`)},
		"tools: invalid JSON":            {Messages: messages, Tools: []byte(`[,]`)},
		"chat_template_kwargs must be":   {Messages: messages, Kwargs: []byte(`[]`)},
		"chat_template_kwargs: invalid":  {Messages: messages, Kwargs: []byte(`{1}`)},
		"exclude each other":             {Messages: messages, AddGenerationPrompt: true, ContinueFinalMessage: true},
		"has no text to continue":        {Messages: []byte(`[{"content":null}]`), ContinueFinalMessage: true},
		"drops or alters the final":      {Messages: messages, ContinueFinalMessage: true},
		"chat template: no complaining!": {Messages: messages, Kwargs: []byte(`{"mood":"complaining!"}`)},
	} {
		_, err := template.Render(t.Context(), in)
		assert.ErrorContains(t, err, want)
	}
}

func TestMalformedTemplateIsRefusedWithItsLine(t *testing.T) {
	for _, tc := range []struct{ source, want string }{
		{"a\n{% if x %}", "line 2: expected endif, found the end of the template"},
		{"\n\n{{ a b }}", `line 3: expected the end of the tag, found "b"`},
		{"{{ }}", "expected an expression"},
		{"{{ a[] }}", "expected an expression"},
		{"{{ 'a }}", "expected }}"},
		{"{{ (a }}", "expected )"},
		{"{# a", "comment is not closed"},
		{"{% raw %}", "raw block is not closed"},
		{"{% endfor %}", `statement "endfor"`},
		{"{% include 'secrets' %}", `statement "include"`},
		{"{% for a in b %}{% macro f() %}{% break %}{% endmacro %}{% endfor %}", "break is outside a loop"},
		{"{% set __step = 0 %}", "reserved"},
		{"{{ 99999999999999999999 }}", "too large"},
		{"{{ " + strings.Repeat("(", 10_000) + " }}", "more than 1024 names and operators"},
		{strings.Repeat("{% if a %}", 100), "nested more than 64 deep"},
		{strings.Repeat("a", maxSourceSize+1), "over the limit"},
	} {
		_, err := Parse(tc.source, nil)
		assert.ErrorContains(t, err, tc.want)
	}
}

func TestPanicInTheLibraryIsAnError(t *testing.T) {
	compiled, err := jinja.Compile("{{ f() }}")
	require.NoError(t, err)
	f := jinja.NewCallable("f", func([]value, map[string]value) (value, error) { panic("broken") })
	_, err = execute(compiled, map[string]value{"f": f})
	assert.ErrorContains(t, err, "broken")
}

func FuzzTemplate(f *testing.F) {
	fixture := readFixture(f)
	for source := range fixture.Snippets {
		f.Add(source)
	}
	f.Fuzz(func(t *testing.T, source string) {
		template, err := Parse(source, nil)
		if err == nil {
			template.baseBudget = 1 << 20
			_, err = template.Render(t.Context(), Input(fixture.Inputs["snippet"]))
		}
		if err != nil && !strings.Contains(source, "engine failed") {
			assert.NotContains(t, err.Error(), "engine failed")
		}
	})
}

func BenchmarkRender(b *testing.B) {
	template := mustParse(b, readTestdata(b, "templates/reasoning.jinja"))
	in := Input(readFixture(b).Inputs["tools"])
	for b.Loop() {
		_, err := template.Render(b.Context(), in)
		require.NoError(b, err)
	}
}
