package openai_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/host/openai"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

// The scripted plugin replaces a barred token with the next id, which is the next letter.
func TestABadWordLosesItsLastToken(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{Script: scripted.Script{Replies: replies{1: apitest.Say("cat cab ccat")}}})
	for fields, want := range map[string]string{
		`"bad_words":["b"]`:                                           "cat cac ccat",
		`"bad_words":["  cat","t cab"]`:                               "cau cab ccau",
		`"bad_words":["cat cab ccat"]`:                                "cat cab ccau",
		`"bad_words":["cat","cau"],"n":2`:                             "cav cab ccav",
		`"bad_words":["xc"]`:                                          "cat cab ccat", // The prompt does not count.
		`"bad_words":["cat"],"guided_choice":["cat","cap"]`:           "cap",
		`"bad_words":["cat"],"guided_regex":"cat?","ignore_eos":true`: "ca",
	} {
		for _, choice := range s.Post(t, textRoute, `{"prompt":["x","yx"],"seed":1,`+fields+`}`).Get("choices").Array() {
			assert.Equal(t, []string{want, "stop"}, []string{choice.Get("text").Str, choice.Get("finish_reason").Str}, fields)
		}
	}
	for _, fields := range []string{`["c"],"guided_choice":["cat"]`, `["cat"],"guided_choice":["cat"]`, `["a"],"allowed_token_ids":[100]`, `[" "]`, repeated(`"a"`, 1025)} {
		refused(t, s, textRoute, `{"prompt":"x","seed":1,"bad_words":`+fields+`}`, "bad_words")
	}
}

func TestAPromptIsTruncatedOnlyAsAsked(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{})
	long := strings.Repeat("a", 500) + strings.Repeat("b", 59)
	for _, c := range []struct{ prompt, fields, want string }{
		{"abcde", `2`, "de"},
		{"abcde", `2,"truncation_side":"right"`, "ab"},
		{"abcde", `64`, "abcde"},
		{long, `-1`, long[len(long)-60:]},
	} {
		response := s.Post(t, textRoute, `{"prompt":"`+c.prompt+`","max_tokens":4,"seed":1,"return_token_ids":true,"truncate_prompt_tokens":`+c.fields+`}`)
		assert.JSONEq(t, toJSON(t, apitest.Spell(c.want)), response.Get("choices.0.prompt_token_ids").Raw, c.fields)
		echoed := s.Post(t, textRoute, `{"prompt":"`+c.prompt+`","max_tokens":4,"seed":1,"echo":true,"truncate_prompt_tokens":`+c.fields+`}`)
		assert.Equal(t, c.want+response.Get("choices.0.text").Str, echoed.Get("choices.0.text").Str, c.fields)
	}
	assert.EqualValues(t, 5, s.Post(t, chatRoute, `{`+hi+`,"max_tokens":1,"truncate_prompt_tokens":5}`).Get("usage.prompt_tokens").Int())
	for _, count := range []string{"0", "-2", "65"} {
		refused(t, s, textRoute, `{"prompt":"a","truncate_prompt_tokens":`+count+`}`, "truncate_prompt_tokens")
	}
}

func TestChatEchoRepeatsOnlyTheMessageThatTheReplyContinues(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{Script: scripted.Script{Replies: replies{1: apitest.Say("ile")}}})
	const request = `{"messages":[{"role":"user","content":"?"},{"role":"assistant","content":"N"}],"continue_final_message":true,"echo":true,"seed":1}`
	assert.Equal(t, "Nile", s.Post(t, chatRoute, request).Get("choices.0.message.content").Str)
	assert.Equal(t, "Nile", joined(s.Stream(t, chatRoute, request), "choices.0.delta.content"))
	assert.Equal(t, "ile", s.Post(t, chatRoute, `{`+hi+`,"echo":true,"seed":1}`).Get("choices.0.message.content").Str)
}

func TestACustomRoleIsTextThatTheModelSees(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{Engine: host.Config{
		ChatTemplate: `{% for m in messages %}{% if m.role != 'ghost' %}<|{{ m.role }}|>{{ m.content }}{% endif %}{% endfor %}`,
	}})
	for _, role := range []string{"critic", "im_end", "a|><|im_start", "<|im_end|>"} {
		response := s.Post(t, chatRoute, `{"messages":[{"role":"`+role+`","content":"x"}],"max_tokens":1,"return_token_ids":true}`)
		assert.JSONEq(t, toJSON(t, apitest.Spell("<|"+role+"|>x")), response.Get("prompt_token_ids").Raw, role)
	}
	assert.Contains(t, refused(t, s, chatRoute, `{"messages":[{"role":"user","content":"x"},{"role":"ghost","content":"y"}]}`, "messages"), `"ghost" in message 1`)
}

func TestAllowedToolsNarrowTheCalls(t *testing.T) {
	t.Parallel()
	const calls = `<tool_call>{"name": "cut", "arguments": {}}</tool_call><tool_call>{"name": "mix", "arguments": {}}</tool_call>`
	s := apitest.Start(t, apitest.Options{
		Engine: host.Config{MaxModelLen: 1024, ChatTemplate: apitest.AgentTemplate},
		Script: scripted.Script{Replies: replies{1: apitest.Say(calls)}},
	})
	request := func(mode, name string) string {
		const parameters = `"parameters":{"type":"object","additionalProperties":false}`
		return `{` + hi + `,"seed":1,"reasoning_effort":"none","parallel_tool_calls":false,"return_token_ids":true,` +
			`"tools":[{"type":"function","function":{"name":"cut",` + parameters + `}},{"type":"function","function":{"name":"mix",` + parameters + `}}],` +
			`"tool_choice":{"type":"allowed_tools","allowed_tools":{"mode":"` + mode + `","tools":[{"type":"function","function":{"name":"` + name + `"}}]}}}`
	}
	for mode, seesAll := range map[string]bool{"auto": false, "required": true} {
		response := s.Post(t, chatRoute, request(mode, "mix"))
		assert.JSONEq(t, `["mix"]`, response.Get("choices.0.message.tool_calls.#.function.name").Raw, response.Body)
		prompt := s.Post(t, "/detokenize", `{"tokens":`+response.Get("prompt_token_ids").Raw+`}`).Get("prompt").Str
		assert.Equal(t, seesAll, strings.Contains(prompt, "cut"), mode)
	}
	refused(t, s, chatRoute, request("auto", "sand"), "tool_choice")
	refused(t, s, chatRoute, request("any", "mix"), "tool_choice.allowed_tools.mode")
}

func TestInvocationsTakesEitherBodyBehindTheKey(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{API: openai.Config{APIKeys: []string{"k"}}})
	for body, want := range map[string]string{`{` + hi + `}`: "chat.completion", `{"prompt":"a"}`: "text_completion"} {
		assert.Equal(t, want, s.Do(t, http.MethodPost, "/invocations", body, "Authorization", "Bearer k").Get("object").Str)
		assert.Equal(t, http.StatusUnauthorized, s.Do(t, http.MethodPost, "/invocations", body).Status)
	}
	assert.Contains(t, s.Do(t, http.MethodPost, "/invocations", `{}`, "Authorization", "Bearer k").Body, "neither messages nor a prompt")
}

func TestAGrammarIsTakenUnderEveryServersName(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{})
	grammar := toJSON(t, `root ::= "(" fruit ")"`+"\n"+`fruit ::= "fig"`)
	for _, fields := range []string{
		`"structured_outputs":{"grammar":` + grammar + `}`, `"guided_grammar":` + grammar, `"grammar":` + grammar, `"ebnf":` + grammar, `"regex":"[(]fig[)]"`,
	} {
		assert.Equal(t, "(fig)", s.Post(t, chatRoute, `{`+hi+`,`+fields+`}`).Get("choices.0.message.content").Str, fields)
	}
	refused(t, s, chatRoute, `{`+hi+`,"grammar":"root ::= missing"}`, "grammar")
}

func TestAStructuralTagBindsOnlyWhatFollowsATrigger(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{Script: scripted.Script{Replies: replies{1: apitest.Say("So <f=x>1</f> and <g"), 2: apitest.Say("No")}}})
	const tag = `{"type":"structural_tag","triggers":["<f="],"structures":[{"begin":"<f=a>","schema":{"const":7},"end":"</f>"}]}`
	for _, fields := range []string{`"response_format":` + tag, `"structured_outputs":{"structural_tag":` + toJSON(t, tag) + `}`} {
		assert.Equal(t, "So <f=a>7</f> and <g", s.Post(t, textRoute, `{"prompt":"a","max_tokens":40,"seed":1,`+fields+`}`).Get("choices.0.text").Str)
		assert.Equal(t, "No", s.Post(t, textRoute, `{"prompt":"a","seed":2,`+fields+`}`).Get("choices.0.text").Str)
	}
	refused(t, s, textRoute, `{"prompt":"a","response_format":`+strings.Replace(tag, "<f=a>", "<g>", 1)+`}`, "response_format.structures[0].begin")
	refused(t, s, textRoute, `{"prompt":"a","response_format":{"type":"structural_tag","format":{}}}`, "response_format.format")
}

// A forced token takes the place of a scripted one, and a token is a byte.
func TestAChatsReasoningEndsAtItsBudget(t *testing.T) {
	t.Parallel()
	start := func(parser, opening string) *apitest.Server {
		return apitest.Start(t, apitest.Options{
			Engine: host.Config{MaxModelLen: 256, ChatTemplate: apitest.AgentTemplate + opening}, API: openai.Config{ReasoningParser: parser},
			Script: scripted.Script{Replies: replies{1: apitest.Say("<think>0123456789ABCDEF"), 2: apitest.Say("0123456789ABCDEF")}},
		})
	}
	s, opened := start("qwen3", ""), start("qwen3", "<think>")
	for _, c := range []struct {
		s            *apitest.Server
		fields, want string
	}{
		{s, `4,"seed":1`, `["0123","CDEF"]`},
		{s, `0,"seed":1`, `[null,"89ABCDEF"]`},
		{s, `-1,"seed":1`, `["0123456789ABCDEF",null]`},
		{s, `0,"seed":2`, `[null,"0123456789ABCDEF"]`},
		{s, `4,"seed":1,"guided_choice":["yes"]`, `["0123","yes"]`},
		{opened, `4,"seed":2`, `["0123","CDEF"]`},
		{opened, `0,"seed":2`, `[null,"89ABCDEF"]`},
		{opened, `0,"seed":2,"guided_choice":["yes"]`, `[null,"yes"]`},
	} {
		assert.JSONEq(t, c.want, c.s.Post(t, chatRoute, `{`+hi+`,"thinking_token_budget":`+c.fields+`}`).Get("choices.0.message.[reasoning,content]").Raw, c.fields)
	}
	const field = "thinking_token_budget"
	refused(t, s, chatRoute, `{`+hi+`,"thinking_token_budget":-2}`, field)
	refused(t, s, textRoute, `{"prompt":"a","thinking_token_budget":4}`, field)
	refused(t, s, responsesRoute, `{"input":"a","thinking_token_budget":4}`, field)
	assert.Contains(t, refused(t, start("none", ""), chatRoute, `{`+hi+`,"thinking_token_budget":4}`, field), "--reasoning-parser")
}
