package main

import (
	"cmp"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/internal/testing/fixture"
)

// scoring returns the body of a request for the logprobs of an adapter's first prompt.
func scoring(t *testing.T, model string, a fixture.Adapter) string {
	return fmt.Sprintf(`{"model":%q,"prompt":%s,"max_tokens":0,"echo":true,"logprobs":0}`, model, spell(t, a.Prompts[0].Tokens))
}

// assertScoredBy checks a response to [scoring] against PEFT.
func assertScoredBy(t *testing.T, model string, a fixture.Adapter, response gjson.Result) {
	t.Helper()
	assert.Equal(t, model, response.Get("model").Str)
	assert.InDeltaSlice(t, a.Prompts[0].Logprobs, floats(t, response.Get("choices.0.logprobs.token_logprobs"))[1:], 2e-3)
}

func TestTheModelFieldChoosesAnAdapter(t *testing.T) {
	t.Parallel()
	m, a, b := fixture.Load(t, "llama"), fixture.LoadAdapter(t, "llama-all"), fixture.LoadAdapter(t, "llama-rslora")
	s := startReady(t, []string{adapterUpdatesVariable + "=0"}, m.Dir, "--enable-lora", "--lora-modules", "a="+a.Dir, "org/b="+b.Dir)
	assert.JSONEq(t, spell(t, [][]any{{"tiny", m.Dir, nil}, {"a", a.Dir, "tiny"}, {"org/b", b.Dir, "tiny"}}),
		s.answer(t, http.StatusOK, "/v1/models", "").Get("data.#.[id,root,parent]").Raw)
	assert.Equal(t, b.Dir, s.answer(t, http.StatusOK, "/v1/models/org/b", "").Get("root").Str)
	assertScoredBy(t, "a", a, s.answer(t, http.StatusOK, "/v1/completions", scoring(t, "a", a)))
	assertScoredBy(t, "org/b", b, s.answer(t, http.StatusOK, "/invocations", scoring(t, "org/b", b)))

	const chat = `"max_tokens":12,"messages":[{"role":"user","content":"hi"}]}`
	texts := map[string]string{}
	for _, model := range []string{"tiny", "a"} {
		head := `"model":"` + model + `","temperature":0,"ignore_eos":true,`
		for _, c := range []struct{ route, fields, text string }{
			{"/v1/chat/completions", chat, "choices.0.message.content"},
			{"/v1/responses", `"max_output_tokens":12,"input":"hi"}`, "output.0.content.0.text"},
			{"/v1/messages", chat, "content.0.text"},
		} {
			got := s.answer(t, http.StatusOK, c.route, "{"+head+c.fields)
			texts[model] = cmp.Or(texts[model], got.Get(c.text).Str)
			assert.Equal(t, []string{model, texts[model]}, []string{got.Get("model").Str, got.Get(c.text).Str}, c.route)
			assert.Contains(t, s.answer(t, http.StatusOK, c.route, `{"stream":true,`+head+c.fields).Raw, `"model":"`+model+`"`, c.route)
			assert.Contains(t, s.answer(t, http.StatusNotFound, c.route, `{"model":"c",`+c.fields).Raw, "This server has: tiny, a, org/b")
		}
		assert.Positive(t, s.answer(t, http.StatusOK, "/tokenize", "{"+head+chat).Get("count").Int())
	}
	assert.NotEqual(t, texts["tiny"], texts["a"])

	for _, route := range []string{"/v1/load_lora_adapter", "/v1/unload_lora_adapter"} {
		assert.Contains(t, s.answer(t, http.StatusNotFound, route, `{"lora_name":"a"}`).Raw, adapterUpdatesVariable)
	}
	for route, body := range map[string]string{"/v1/embeddings": `{"input":"a"}`, "/rerank": `{"query":"a","documents":["a"]}`} {
		assert.Contains(t, s.answer(t, http.StatusBadRequest, route, body).Raw, "this model generates text")
	}
}

func TestAnAdapterChangesAnEmbedding(t *testing.T) {
	t.Parallel()
	m := fixture.Load(t, "llama")
	_, out := runBatchOf(t, m, []string{`{"url":"/v1/embeddings","body":{"input":"a b"}}`, `{"url":"/v1/embeddings","body":{"input":"a b","model":"a"}}`},
		"--convert", "embed", "--served-model-name", "tiny", "--enable-lora", "--lora-modules", "a="+fixture.LoadAdapter(t, "llama-all").Dir)
	assert.Equal(t, `["tiny","a"]`, out.Get("#.response.body.model").Raw)
	assert.NotEqual(t, floats(t, out.Get("0.response.body.data.0.embedding")), floats(t, out.Get("1.response.body.data.0.embedding")))
}

func TestAdaptersLoadAndUnloadAtRunTime(t *testing.T) {
	t.Parallel()
	const load, unload = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
	a, b := fixture.LoadAdapter(t, "llama-all"), fixture.LoadAdapter(t, "llama-rslora")
	hub := fixture.Model{Dir: b.Dir}.Serve(t)
	s := startReady(t, append(hub.Env(t.TempDir()), adapterUpdatesVariable+"=True"), fixture.Load(t, "llama").Dir, "--enable-lora")
	assert.Contains(t, s.log, "can load and unload LoRA adapters")
	request := func(name, path string, inPlace bool) string {
		return spell(t, map[string]any{"lora_name": name, "lora_path": path, "load_inplace": inPlace})
	}
	for _, route := range []string{load, unload} {
		assert.Equal(t, http.StatusUnauthorized, s.send(t, route, "wrong", request("x", a.Dir, false)).StatusCode)
	}
	assert.Equal(t, "Success: LoRA adapter 'x' added successfully.", s.answer(t, http.StatusOK, load, request("x", a.Dir, false)).Raw)
	for body, param := range map[string]string{
		request("x", b.Dir, false): "lora_name", request("tiny", b.Dir, true): "lora_name", request("", b.Dir, true): "lora_name",
		request("x", "", true): "lora_path", request("x", t.TempDir(), true): "lora_path",
	} {
		assert.Equal(t, param, s.answer(t, http.StatusBadRequest, load, body).Get("error.param").Str, body)
	}
	assertScoredBy(t, "x", a, s.answer(t, http.StatusOK, "/v1/completions", scoring(t, "x", a)))
	s.answer(t, http.StatusOK, load, request("x", fixture.HubName, true))
	assertScoredBy(t, "x", b, s.answer(t, http.StatusOK, "/v1/completions", scoring(t, "x", b)))

	s.answer(t, http.StatusOK, unload, `{"lora_name":"x"}`)
	s.answer(t, http.StatusNotFound, unload, `{"lora_name":"x"}`)
	s.answer(t, http.StatusNotFound, "/v1/completions", scoring(t, "x", b))
}

func TestRunBatchTakesAdaptersFromAConfigFileAndResumesOnlyWithThem(t *testing.T) {
	t.Parallel()
	m, a, b := fixture.Load(t, "llama"), fixture.LoadAdapter(t, "llama-all"), fixture.LoadAdapter(t, "llama-rslora")
	m.WriteFile(t, "flags.yaml", fmt.Appendf(nil, "enable-lora: true\nlora-modules:\n  - a=%s\n  - name: b\n    path: %s\n", a.Dir, b.Dir))
	lines := []string{`{"url":"/v1/completions","body":` + scoring(t, "a", a) + `}`, `{"url":"/v1/completions","body":` + scoring(t, "b", b) + `}`}
	runBatchOf(t, m, lines[:1], "--config", m.Path("flags.yaml"))
	moved := fixture.LoadAdapter(t, "llama-all").Dir
	r, out := runBatchOf(t, m, lines, "--enable-lora", "--lora-modules", "b="+b.Dir, "--lora-modules", "a="+moved)
	require.Zero(t, r.status, r.stderr)
	assertScoredBy(t, "a", a, out.Get("0.response.body"))
	assertScoredBy(t, "b", b, out.Get("1.response.body"))

	r, _ = runBatchOf(t, m, lines, "--enable-lora", "--lora-modules", "a="+b.Dir)
	assert.Regexp(t, `cannot resume .* adapter a \w+ \(now \w+\), adapter b \w+ \(now not set\);`, r.stderr)
	r, _ = runBatchOf(t, m, lines, "--enable-lora", "--lora-modules", "a="+a.Dir, "--served-model-name", "a")
	assert.Contains(t, r.stderr, `"a" is a name of the model itself`)
}

func TestGenerateAndChatTakeAnAdapter(t *testing.T) {
	t.Parallel()
	model, a := fixture.Load(t, "llama").Dir, fixture.LoadAdapter(t, "llama-all")
	flags := []string{model, "--max-tokens", "12", "--temperature", "0", "--ignore-eos", "--enable-lora", "--lora-modules", "a=" + a.Dir}
	base := belay(t, append([]string{"generate", "--prompt", "hi", "--chat", "--json"}, flags...)...)
	assert.Contains(t, base.stderr, "--adapter chooses one")
	adapted := jsonLines(t, belay(t, append([]string{"generate", "--prompt", "hi", "--chat", "--adapter", a.Dir, "--json"}, flags[:6]...)...))[0].Text
	assert.NotEqual(t, jsonLines(t, base)[0].Text, adapted)

	chat := belayCommand(t, append([]string{"chat", "--adapter", "a"}, flags...)...)
	chat.Stdin = strings.NewReader("hi\n")
	assert.Equal(t, adapted+"\n\n", finish(t, chat).stdout)
}
