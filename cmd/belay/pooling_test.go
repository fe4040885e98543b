package main

import (
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/internal/testing/fixture"
)

const testKey = "key"

// startReady starts a server of a model called "tiny", which wants testKey.
func startReady(t *testing.T, env []string, model string, args ...string) *served {
	s := startServer(t, env, append([]string{model, "--api-key", testKey, "--served-model-name", "tiny", "--dtype", "float32"}, args...)...)
	s.await(t, "ready")
	return s
}

// answer returns the body of a response that must have a status. An empty body makes a GET.
func (s *served) answer(t *testing.T, status int, route, body string) gjson.Result {
	t.Helper()
	reply := s.send(t, route, testKey, body)
	text := bodyOf(t, reply)
	require.Equal(t, status, reply.StatusCode, "%s %.200s: %s", route, body, text)
	return gjson.Result{Type: gjson.JSON, Raw: text}
}

func spell(t *testing.T, value any) string {
	data, err := json.Marshal(value)
	require.NoError(t, err)
	return string(data)
}

func floats(t *testing.T, list gjson.Result) (values []float32) {
	require.NoError(t, json.Unmarshal([]byte(list.Raw), &values))
	require.NotEmpty(t, values)
	return values
}

func TestServeEmbeds(t *testing.T) {
	t.Parallel()
	const route = "/v1/embeddings"
	m := fixture.LoadPooling(t, "bert")
	s := startReady(t, nil, m.Dir, "--max-model-len", "20", "--chat-template", "{{ messages[0].content }}{{ '!' if add_generation_prompt }}")
	vector := func(fields string) []float32 {
		return floats(t, s.answer(t, http.StatusOK, route, "{"+fields+"}").Get("data.0.embedding"))
	}

	got := s.answer(t, http.StatusOK, route, `{"request_id":"a","normalize":false,"input":`+spell(t, [][]int32{m.Cases[1].Tokens, m.Cases[2].Tokens})+`}`)
	assert.JSONEq(t, `["embd-a","list","tiny",[0,1],["embedding","embedding"],{"prompt_tokens":19,"total_tokens":19}]`,
		got.Get("[id,object,model,data.#.index,data.#.object,usage]").Raw)
	assert.InDeltaSlice(t, m.Cases[1].Output, floats(t, got.Get("data.0.embedding")), 1e-4)
	assert.InDeltaSlice(t, m.Cases[2].Output, floats(t, got.Get("data.1.embedding")), 1e-4)
	metrics := s.answer(t, http.StatusOK, "/metrics", "").Raw
	for _, series := range []string{
		`vllm:prompt_tokens_total\S* 19`, `vllm:request_prompt_tokens_sum\S* 19`, `vllm:request_success_total\S*"stop"\S* 2`,
		`vllm:e2e_request_latency_seconds_count\S* 2`, `vllm:kv_cache_usage_perc\S* 0`,
	} {
		assert.Regexp(t, "(?m)^"+series+"$", metrics)
	}

	ids := `"input":` + spell(t, m.Cases[2].Tokens)
	assert.InDeltaSlice(t, m.Cases[2].Output[:3], vector(ids+`,"dimensions":3,"use_activation":false`), 1e-4)
	assert.InDelta(t, 1, math.Abs(float64(vector(ids + `,"dimensions":1,"normalize":true`)[0])), 1e-6)
	packed, err := base64.StdEncoding.DecodeString(s.answer(t, http.StatusOK, "/invocations", `{"encoding_format":"base64",`+ids+`}`).Get("data.0.embedding").Str)
	require.NoError(t, err)
	want, err := binary.Append(nil, binary.LittleEndian, vector(ids))
	require.NoError(t, err)
	assert.Equal(t, want, packed)

	long := strings.Repeat("~", 20) + strings.Repeat("^", 20) // Each is a token.
	for fields, same := range map[string]string{
		`"input":["~^"]`: "~^",
		`"messages":[{"role":"user","content":"~^"}]`:                                "~^",
		`"messages":[{"role":"user","content":"~^"}],"add_generation_prompt":true`:   "~^!",
		`"input":"` + long + `","truncate_prompt_tokens":-1`:                         long[:20],
		`"input":"` + long + `","truncate_prompt_tokens":2,"truncation_side":"left"`: "^^",
	} {
		assert.Equal(t, vector(`"input":"`+same+`"`), vector(fields), fields)
	}

	for fields, param := range map[string]string{
		`"user":"a"`:             "input",
		`"input":[]`:             "input",
		`"input":["a",null]`:     "input[1]",
		`"input":[100000]`:       "input",
		`"input":"` + long + `"`: "input",
		`"input":["a"` + strings.Repeat(`,"a"`, 2048) + `]`:     "input",
		`"messages":[{"role":"user","content":"` + long + `"}]`: "messages",
		ids + `,"dimensions":0`:                                 "dimensions",
		ids + `,"dimensions":100000`:                            "dimensions",
		ids + `,"encoding_format":"bytes"`:                      "encoding_format",
		ids + `,"embed_dtype":"float16"`:                        "embed_dtype",
		ids + `,"endianness":"big"`:                             "endianness",
		ids + `,"input_type":"query"`:                           "input_type",
		`"input":"a","prompt_name":"query"`:                     "prompt_name",
		ids + `,"truncate_prompt_tokens":21`:                    "truncate_prompt_tokens",
		ids + `,"use_activation":true,"normalize":false`:        "normalize",
	} {
		assert.Equal(t, param, s.answer(t, http.StatusBadRequest, route, "{"+fields+"}").Get("error.param").Str, "%.80s", fields)
	}
	const chat = `{"max_tokens":1,"messages":[{"role":"user","content":"a"}]}`
	for route, body := range map[string]string{"/v1/completions": `{"prompt":"a"}`, "/v1/chat/completions": chat, "/v1/responses": `{"input":"a"}`, "/v1/messages": chat} {
		assert.Contains(t, s.answer(t, http.StatusBadRequest, route, body).Raw, "this model embeds texts, and does not generate text")
	}
	assert.Contains(t, s.answer(t, http.StatusOK, "/web/engine", "").Get("refusal").Str, "embeds texts")
	assert.InDelta(t, 1, s.answer(t, http.StatusOK, "/score", `{"text_1":"a","text_2":"a"}`).Get("data.0.score").Num, 1e-6)
}

func TestServeScoresAndReranks(t *testing.T) {
	t.Parallel()
	// This model's score is the difference of two logits after its template.
	m := fixture.LoadPooling(t, "qwen3")
	s := startReady(t, nil, m.Dir, "--max-model-len", "40", "--convert", "classify", "--hf-overrides", `{"classifier_from_token":`+spell(t, m.LabelTexts)+`}`,
		"--chat-template", "[{{ messages[0].content }}|{{ messages[1].content }}]]")
	scores := func(fields string) []float32 {
		return floats(t, s.answer(t, http.StatusOK, "/v1/score", "{"+fields+"}").Get("data.#.score"))
	}
	documents := []string{"tea", "a <b>", "the rope", "tea"}
	var alone []float32
	for _, document := range documents {
		alone = append(alone, scores(`"text_1":"q","text_2":`+spell(t, document))...)
	}
	require.NotEqual(t, alone[0], alone[1])
	list := spell(t, documents)
	for _, fields := range []string{`"text_1":["q"],"text_2":`, `"queries":"q","documents":`, `"queries":["q","q","q","q"],"items":`, `"data_1":"q","data_2":`} {
		assert.Equal(t, alone, scores(fields+list), fields)
	}
	assert.Equal(t, append(scores(`"queries":"r","documents":"tea"`), alone[1]), scores(`"queries":["r","q"],"documents":["tea","a <b>"]`))

	for _, route := range []string{"/v1/rerank", "/v2/rerank", "/rerank", "/invocations"} {
		results := s.answer(t, http.StatusOK, route, `{"query":"q","max_tokens_per_doc":4000,"documents":["tea",{"text":"a <b>"},"the rope","tea"]}`).Get("results")
		ranked := floats(t, results.Get("#.relevance_score"))
		require.Len(t, ranked, len(documents))
		assert.IsNonIncreasing(t, ranked)
		assert.Contains(t, results.Get("#.index").Raw, "0,3", "equal scores keep their order")
		for i, result := range results.Array() {
			at := result.Get("index").Int()
			assert.Equal(t, alone[at], ranked[i])
			assert.Equal(t, documents[at], result.Get("document.text").Str)
		}
		top := s.answer(t, http.StatusOK, route, `{"query":"q","top_n":1,"return_documents":false,"documents":`+list+`}`)
		assert.JSONEq(t, "["+results.Get("0.{index,relevance_score}").Raw+"]", top.Get("results").Raw)
	}

	// The score is read at the template's end, so truncation must leave that. Each of these signs is a token.
	short := s.answer(t, http.StatusOK, "/score", `{"queries":"^","documents":"~~"}`)
	cut := s.answer(t, http.StatusOK, "/score", fmt.Sprintf(`{"queries":"^","documents":%q,"truncate_prompt_tokens":%d}`, strings.Repeat("~", 99), short.Get("usage.prompt_tokens").Int()))
	assert.Equal(t, short.Get("[data,usage]").Raw, cut.Get("[data,usage]").Raw)

	for _, c := range []struct{ route, fields, param string }{
		{"/score", `"text_1":["a","b"],"text_2":["a"]`, "text_1"},
		{"/score", `"text_1":"a","queries":"a","text_2":"a"`, "text_1"},
		{"/score", `"text_1":"a"`, "documents"},
		{"/score", `"text_1":"a","text_2":"` + strings.Repeat("~", 50) + `"`, "text_2"},
		{"/rerank", `"query":["a"],"documents":["a"]`, "query"},
		{"/rerank", `"query":"a","documents":[]`, "documents"},
		{"/rerank", `"query":"a","documents":[{"title":"a"}]`, "documents[0].text"},
		{"/rerank", `"query":"a","documents":["a"],"top_n":-1`, "top_n"},
		{"/rerank", `"query":"a","documents":["a"],"max_tokens_per_doc":5`, "max_tokens_per_doc"},
		{"/rerank", `"query":"` + strings.Repeat(" ", 40_000) + `","documents":["a"` + strings.Repeat(`,"a"`, 2047) + `]`, "query"},
		{"/v1/embeddings", `"input":"a"`, "model"},
	} {
		assert.Equal(t, c.param, s.answer(t, http.StatusBadRequest, c.route, "{"+c.fields+"}").Get("error.param").Str, "%.80s", c.fields)
	}
	for _, route := range []string{"/v1/embeddings", "/v1/score", "/score", "/v1/rerank", "/v2/rerank", "/rerank"} {
		assert.Equal(t, http.StatusUnauthorized, s.send(t, route, "wrong", "{}").StatusCode, route)
	}
}

func TestCommandsThatGenerateRefuseAnEncoderInOneLine(t *testing.T) {
	t.Parallel()
	model := fixture.LoadPooling(t, "bert").Dir
	for _, args := range [][]string{{"chat", model}, {"generate", model, "--chat", "--prompt", "a"}, {"bench", model}} {
		r := belay(t, args...)
		assert.Equal(t, exitFailure, r.status)
		assert.Regexp(t, `(^|\n)belay: .*this model embeds texts, and does not generate text: it is an encoder\n$`, r.stderr)
	}
}

// runBatchOf runs or resumes some lines in a model's folder, and returns the output as a JSON array.
func runBatchOf(t *testing.T, m fixture.Model, lines []string, args ...string) (result, gjson.Result) {
	m.WriteFile(t, "in.jsonl", []byte(strings.Join(lines, "\n")))
	r := belay(t, append([]string{"run-batch", m.Dir, "-i", m.Path("in.jsonl"), "-o", m.Path("out.jsonl"), "--resume", "--dtype", "float32"}, args...)...)
	text, err := os.ReadFile(m.Path("out.jsonl"))
	require.NoError(t, err, r.stderr)
	return r, gjson.Parse("[" + strings.ReplaceAll(strings.TrimSpace(string(text)), "\n", ",") + "]")
}

func TestRunBatchEmbedsAndResumesOnlyWithTheSamePooling(t *testing.T) {
	t.Parallel()
	m := fixture.LoadPooling(t, "bert")
	lines := []string{
		`{"url":"/v1/embeddings","body":{"normalize":false,"input":` + spell(t, m.Cases[2].Tokens) + `}}`,
		`{"url":"/score","body":{"text_1":"a","text_2":"a"}}`,
		`{"url":"/v2/rerank","body":{"query":"a","documents":["b","a"]}}`,
		`{"url":"/v1/completions","body":{"prompt":"a"}}`,
	}
	runBatchOf(t, m.Model, lines[:1], "--seed", "1")
	r, out := runBatchOf(t, m.Model, lines, "--seed", "1")
	assert.Contains(t, r.stderr, "already answers 1 of 4")
	assert.InDeltaSlice(t, m.Cases[2].Output, floats(t, out.Get("0.response.body.data.0.embedding")), 1e-4)
	assert.InDelta(t, 1, out.Get("1.response.body.data.0.score").Num, 1e-6)
	assert.Equal(t, "[1,0]", out.Get("2.response.body.results.#.index").Raw)
	assert.Contains(t, out.Get("3.error.message").Str, "does not generate text")

	r, _ = runBatchOf(t, m.Model, lines, "--seed", "1", "--pooler-config", `{"pooling_type":"LAST"}`)
	assert.Regexp(t, `cannot resume .*no pooler-config \(now .*\), pooling \w+ \(now last\)`, r.stderr)
	m.WriteFile(t, "sentence_bert_config.json", []byte(`{"do_lower_case":true}`))
	r, _ = runBatchOf(t, m.Model, lines, "--seed", "1")
	assert.Regexp(t, `cannot resume .*with pooling-files \w+ \(now \w+\);`, r.stderr)
}
