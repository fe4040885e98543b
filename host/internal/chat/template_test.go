package chat

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host/internal/literal"
)

func oneMessage() []Message { return []Message{{Role: "user", Content: "hi"}} }

// fixture is written by scripts/fixtures/chat.py. A nil prompt means that
// transformers raised an exception.
type fixture struct {
	Inputs map[string]struct {
		Messages             []json.RawMessage
		Tools, Kwargs        json.RawMessage
		AddGenerationPrompt  bool `json:"add_generation_prompt"`
		ContinueFinalMessage bool `json:"continue_final_message"`
	}
	Templates map[string]map[string]*string
	Snippets  map[string]*string
}

func (f fixture) input(name string) Input {
	c := f.Inputs[name]
	in := Input{Tools: c.Tools, Kwargs: c.Kwargs, AddGenerationPrompt: c.AddGenerationPrompt, ContinueFinalMessage: c.ContinueFinalMessage}
	for _, message := range c.Messages {
		in.Messages = append(in.Messages, Message{Extra: message})
	}
	return in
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

// assertRenders also checks that marks change nothing that a template can see.
func assertRenders(t *testing.T, template *Template, in Input, want *string) {
	t.Helper()
	guard := literal.NewGuard([]string{"<s>", "</s>", "<think>", "</think>", "<oak>", "[a]", "｜b｜"})
	for _, in.Marker = range []*literal.Marker{nil, guard.NewMarker()} {
		got, err := template.Render(t.Context(), in)
		if want == nil {
			require.Error(t, err, "rendered %q", got)
			assert.NotContains(t, err.Error(), "engine failed")
			continue
		}
		require.NoError(t, err)
		assert.Equal(t, *want, in.Marker.Plain(got))
	}
}

func TestTemplatesRenderAsInTransformers(t *testing.T) {
	f := readFixture(t)
	for file, prompts := range f.Templates {
		t.Run(file, func(t *testing.T) {
			template := mustParse(t, readTestdata(t, "templates/"+file))
			for name, want := range prompts {
				t.Run(name, func(t *testing.T) { assertRenders(t, template, f.input(name), want) })
			}
		})
	}
}

func TestSnippetsRenderAsInTransformers(t *testing.T) {
	f := readFixture(t)
	for source, want := range f.Snippets {
		t.Run(source, func(t *testing.T) { assertRenders(t, mustParse(t, source), f.input("snippet"), want) })
	}
}

func TestToolsKeepTheirOrderAndCharactersInConcurrentRenders(t *testing.T) {
	template := mustParse(t, "{{ tools[0] | tojson }}")
	in := Input{
		Messages: oneMessage(),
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
		assertRenders(t, mustParse(t, "{{ tools }}"), Input{Messages: oneMessage(), Tools: []byte(tools)}, new("None"))
	}
}

func TestKwargsReplaceOnlySpecialTokens(t *testing.T) {
	template := mustParse(t, "{{ bos_token }} {{ messages[0].content }} {{ tools }} {{ add_generation_prompt }}")
	kwargs := `{"bos_token":"B","messages":[],"tools":[1],"add_generation_prompt":true,"__print":0}`
	assertRenders(t, template, Input{Messages: oneMessage(), Kwargs: []byte(kwargs)}, new("B hi None False"))
}

func TestBadInputIsRefusedByName(t *testing.T) {
	template := mustParse(t, "{{ raise_exception('no ' ~ mood) if mood }}")
	messages := oneMessage()
	for want, in := range map[string]Input{
		"messages is empty":               {},
		"message 0 are not a JSON object": {Messages: []Message{{Extra: []byte(`["hi"]`)}}},
		"message 1: invalid JSON":         {Messages: []Message{{}, {Extra: []byte(`{"role"`)}}},
		"more data follows":               {Messages: []Message{{Extra: []byte(`{}[]`)}}},
		"nested more than 200 deep":       {Messages: messages, Tools: []byte(strings.Repeat("[", 1<<20))},
		"tools must be an array":          {Messages: messages, Tools: []byte(`{}`)},
		"tools: invalid JSON":             {Messages: messages, Tools: []byte(`[,]`)},
		"chat_template_kwargs must be":    {Messages: messages, Kwargs: []byte(`[]`)},
		"chat_template_kwargs: invalid":   {Messages: messages, Kwargs: []byte(`{1}`)},
		"exclude each other":              {Messages: messages, AddGenerationPrompt: true, ContinueFinalMessage: true},
		"has no text to continue":         {Messages: []Message{{Extra: []byte(`{"content":null}`)}}, ContinueFinalMessage: true},
		"drops or alters the final":       {Messages: messages, ContinueFinalMessage: true},
		"chat template: no complaining!":  {Messages: messages, Kwargs: []byte(`{"mood":"complaining!"}`)},
	} {
		_, err := template.Render(t.Context(), in)
		assert.ErrorContains(t, err, want)
	}
}

func TestMalformedTemplateIsRefusedWithItsLine(t *testing.T) {
	for _, tc := range []struct{ source, want string }{
		{"a\n{% if x %}", "unclosed if block"},
		{"{% set a = [\n1] %}\n{{ a b }}", `line 3: expected ")" but got "b"`},
		{"\n{{ }}", "line 2: the tag is malformed"},
		{"{{ 'a }}", "the tag is malformed"},
		{"{{ (a }}", "the tag is malformed"},
		{"{{ a $ b }}", "the tag is malformed"},
		{"{# a", "comment or raw block is not closed"},
		{"{% raw %}", `statement "raw"`},
		{"{% endfor %}", `statement "endfor"`},
		{"{% include 'secrets' %}", `statement "include"`},
		{"{% call f() %}{% endcall %}", `statement "call"`},
		{"{% for a in b recursive %}{{ loop(b) }}{% endfor %}", "recursive loops are not supported"},
		{"{{ 99999999999999999999 }}", "out of range"},
		// The library would run these without the hooks.
		{"{% set __step = 0 %}", "reserved"},
		{"{% macro else() %}{{ else() }}{% endmacro %}", `expected an expression, found "else"`},
		{"{{ in * 60000000 }}", `expected an expression, found "in"`},
		{"{% raw %}{%--endraw%}{{ f() }}{% endraw %}", "raw block is not closed"},
		{"{{ " + strings.Repeat("(", 10_000) + " }}", "more than 2048 tokens"},
		{strings.Repeat("{% if a %}", 100), "nested more than 64 deep"},
		{strings.Repeat("a", maxSourceSize+1), "over the limit"},
	} {
		_, err := Parse(tc.source, nil)
		assert.ErrorContains(t, err, tc.want)
	}
}

func TestAPanicWhileRenderingIsAnError(t *testing.T) {
	template := mustParse(t, "{{ strftime_now('%Y') }}")
	template.now = func() time.Time { panic("broken") }
	_, err := template.Render(t.Context(), Input{Messages: oneMessage()})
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
			_, err = template.Render(t.Context(), fixture.input("snippet"))
		}
		if err != nil && !strings.Contains(source, "engine failed") {
			assert.NotContains(t, err.Error(), "engine failed")
		}
	})
}

func BenchmarkRender(b *testing.B) {
	template := mustParse(b, readTestdata(b, "templates/reasoning.jinja"))
	in := readFixture(b).input("tools")
	for b.Loop() {
		_, err := template.Render(b.Context(), in)
		require.NoError(b, err)
	}
}

func TestOnlyARenderThatPassesTheQuickBudgetSaysThatItIsSlow(t *testing.T) {
	t.Parallel()
	template, err := Parse(`{{ 'a' * (messages[0].content | int) }}`, nil)
	require.NoError(t, err)
	render := func(length string) error {
		_, err := template.Render(t.Context(), Input{Messages: []Message{{Role: "user", Content: length}}, Slow: func() error { return assert.AnError }})
		return err
	}
	assert.NoError(t, render("1000"))
	assert.ErrorContains(t, render("2000000"), assert.AnError.Error())
}
