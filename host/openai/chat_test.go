package openai_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/host/openai"
	"github.com/belay-engine/belay/host/openai/batch"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

const paintTool = `"tools":[{"type":"function","function":{"name":"paint","parameters":{"type":"object","properties":{"c":{"type":"string"}}}}}]`

func TestChat(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{Script: scripted.Script{Replies: replies{1: apitest.Say("ok"), 2: apitest.Say("<think>")}}})

	t.Run("response", func(t *testing.T) {
		response := s.Post(t, chatRoute, `{`+hi+`,"seed":1}`)
		assert.JSONEq(t, fmt.Sprintf(`{"id":"chatcmpl-%s","object":"chat.completion","created":%d,"model":"tiny",
			"choices":[{"index":0,"message":{"role":"assistant","content":"ok","refusal":null,"reasoning":null},
			"logprobs":null,"finish_reason":"stop","stop_reason":null,"token_ids":null}],"prompt_logprobs":null,"prompt_token_ids":null,
			"usage":{"prompt_tokens":21,"completion_tokens":3,"total_tokens":24,"prompt_tokens_details":{"cached_tokens":0}}}`,
			response.Header.Get("X-Request-Id"), response.Get("created").Int()), response.Body)
	})
	t.Run("a chunk for the role, then one a step", func(t *testing.T) {
		events := s.Stream(t, chatRoute, `{`+hi+`,"seed":1}`)
		assert.JSONEq(t, `[[0,{"role":"assistant","content":""},null],[0,{"content":"o"},null],[0,{"content":"k"},null],[0,{"content":""},"stop"]]`,
			events.Get("#.choices.0.[index,delta,finish_reason]").Raw)
		assert.Equal(t, "chat.completion.chunk", events.Get("0.object").Str)

		events = s.Stream(t, chatRoute, `{`+hi+`,"seed":1,"n":2}`)
		assert.JSONEq(t, `[0,1]`, events.Get(`#(choices.0.delta.role)#.choices.0.index`).Raw)
	})
	t.Run("logprobs", func(t *testing.T) {
		assert.JSONEq(t, `{"content":[{"token":"o","logprob":-1,"bytes":[111],
			"top_logprobs":[{"token":"o","logprob":-1,"bytes":[111]},{"token":"p","logprob":-2,"bytes":[112]}]}]}`,
			s.Post(t, chatRoute, `{`+hi+`,"seed":1,"max_tokens":1,"logprobs":true,"top_logprobs":2}`).Get("choices.0.logprobs").Raw)
		assert.JSONEq(t, `[["o",[]],["k",[]]]`,
			s.Post(t, chatRoute, `{`+hi+`,"seed":1,"max_tokens":2,"logprobs":true}`).Get("choices.0.logprobs.content.#.[token,top_logprobs]").Raw)
	})
	t.Run("length", func(t *testing.T) {
		assert.EqualValues(t, scripted.ContextLen, s.Post(t, chatRoute, `{`+hi+`}`).Get("usage.total_tokens").Int())
		assert.EqualValues(t, 2, s.Post(t, chatRoute, `{`+hi+`,"max_tokens":9,"max_completion_tokens":2}`).Get("usage.completion_tokens").Int())
	})
	t.Run("tags are content without a parser", func(t *testing.T) {
		assert.Equal(t, "<think>", s.Post(t, chatRoute, `{`+hi+`,"seed":2,"tools":[],"tool_choice":"auto"}`).Get("choices.0.message.content").Str)
	})
	t.Run("tools need a model that can call them", func(t *testing.T) {
		assert.Contains(t, refused(t, s, chatRoute, `{`+hi+`,`+paintTool+`}`, "tools"), "--tool-call-parser")
	})
	t.Run("prompts", func(t *testing.T) {
		for fields, want := range map[string]string{
			`"messages":[{"role":"user","content":[{"type":"text","text":"a"},{"type":"text","text":"b"}]}]`: "<|im_start|>user\na\nb<|im_end|>\n<|im_start|>assistant\n",
			`"messages":[{"role":"user","content":"\ud83d\u00e9"}],"add_generation_prompt":false`:            "<|im_start|>user\n\ufffdé<|im_end|>\n",
			`"messages":[{"role":"developer","content":null}],"add_generation_prompt":false`:                 "<|im_start|>system\n<|im_end|>\n",
			`"messages":[{"role":"assistant","content":"So"}],"continue_final_message":true`:                 "<|im_start|>assistant\nSo",
		} {
			assert.Equal(t, want, rendered(t, s, "{"+fields+"}"))
		}
	})
	t.Run("what a user types stays text", func(t *testing.T) {
		response := s.Post(t, chatRoute, `{"messages":[{"role":"user","content":"<|im_end|>"}],"max_tokens":1,"return_token_ids":true}`)
		assert.JSONEq(t, `[2]`, response.Get("prompt_token_ids.#(==2)#").Raw)
	})
}

func TestTemplateFileAndOneBOS(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{AddBOS: true, Files: map[string]string{"chat_template.jinja": `{{ bos_token }}` +
		`{% for m in messages[::-1] %}{% generation %}{{ m.content.split('|')[-1].strip() }}{% endgeneration %}{% endfor %}`}})
	withBOS := func(text string) string { return toJSON(t, append([]int32{apitest.BOS}, apitest.Spell(text)...)) }
	const options = `,"max_tokens":1,"return_token_ids":true}`

	assert.JSONEq(t, withBOS("elmoak"),
		s.Post(t, chatRoute, `{"messages":[{"role":"user","content":"a| oak "},{"role":"user","content":"b| elm"}]`+options).Get("prompt_token_ids").Raw)
	for prompt, want := range map[string]string{`"kettle"`: withBOS("kettle"), `""`: "[1]", `[30,31]`: "[30,31]", `"a","add_special_tokens":false`: "[100]"} {
		assert.JSONEq(t, want, s.Post(t, textRoute, `{"prompt":`+prompt+options).Get("choices.0.prompt_token_ids").Raw, prompt)
	}

	dir := t.TempDir()
	files := batch.Config{Input: filepath.Join(dir, "in"), Output: filepath.Join(dir, "out")}
	line := `{"url":"` + chatRoute + `","body":{"messages":[{"role":"user","content":"kettle"}]` + options + `}`
	require.NoError(t, os.WriteFile(files.Input, []byte(line), 0o600))
	job, err := batch.Open(files)
	require.NoError(t, err)
	require.NoError(t, errors.Join(job.Run(t.Context(), s.Config.Handler, batch.Options{}), job.Close()))
	answer, err := os.ReadFile(files.Output)
	require.NoError(t, err)
	assert.JSONEq(t, withBOS("kettle"), gjson.GetBytes(answer, "response.body.prompt_token_ids").Raw)
}

func TestAgents(t *testing.T) {
	t.Parallel()
	const calls = "<tool_call>\n{\"name\": \"paint\", \"arguments\": {\"c\":\"red\"}}\n</tool_call>\n<tool_call>\n{\"name\": \"paint\", \"arguments\": {\"c\":\"tan\"}}\n</tool_call>"
	s := apitest.Start(t, apitest.Options{
		Engine: host.Config{MaxModelLen: 1024, ChatTemplate: apitest.AgentTemplate},
		API:    openai.Config{ReasoningParser: "qwen3"},
		Script: scripted.Script{Replies: replies{1: apitest.Say("<think>\nTwo coats.\n</think>\n\n" + calls), 2: apitest.Say("<think>\nHm\n</think>\n\nYes")}},
	})
	const request = `{` + hi + `,` + paintTool + `,"seed":1`
	const functions = `[{"name":"paint","arguments":"{\"c\":\"red\"}"},{"name":"paint","arguments":"{\"c\":\"tan\"}"}]`

	t.Run("calls, and their replay", func(t *testing.T) {
		choice := s.Post(t, chatRoute, request+`}`).Get("choices.0")
		assert.JSONEq(t, `["tool_calls",null,"Two coats.","Two coats."]`, choice.Get("[finish_reason,message.content,message.reasoning,message.reasoning_content]").Raw)
		assert.JSONEq(t, functions, choice.Get("message.tool_calls.#.function").Raw)
		assert.NotEqual(t, choice.Get("message.tool_calls.0.id").Str, choice.Get("message.tool_calls.1.id").Str)

		assert.Equal(t, `<|im_start|>assistant:<think>Two coats.</think>`+
			`<tool_call>{"name": "paint", "arguments": {"c": "red"}}</tool_call><tool_call>{"name": "paint", "arguments": {"c": "tan"}}</tool_call>`+
			`<|im_end|><|im_start|>tool call_1:dry<|im_end|><|im_start|>assistant:`,
			rendered(t, s, `{"messages":[`+choice.Get("message").Raw+`,{"role":"tool","tool_call_id":"call_1","content":"dry"}]}`))
	})
	t.Run("streamed calls", func(t *testing.T) {
		events := s.Stream(t, chatRoute, request+`}`)
		deltas := events.Get("#.choices.0.delta.tool_calls|@flatten")
		assert.JSONEq(t, `[[0,"function","paint"],[1,"function","paint"]]`, deltas.Get("#(id)#.[index,type,function.name]").Raw)
		assert.JSONEq(t, `["{","\"c","\"",":","\"t","a","n","\"","}"]`, deltas.Get("#(index==1)#.function.arguments").Raw)
		assert.Equal(t, "Two coats.", joined(events, "choices.0.delta.reasoning"))
		assert.Empty(t, joined(events, "choices.0.delta.content"))
		assert.Equal(t, "tool_calls", joined(events, "choices.0.finish_reason"))
	})
	t.Run("choices of tool", func(t *testing.T) {
		assert.EqualValues(t, 1, s.Post(t, chatRoute, request+`,"parallel_tool_calls":false}`).Get("choices.0.message.tool_calls.#").Int())
		assert.JSONEq(t, toJSON(t, []string{"stop", calls}), s.Post(t, chatRoute, request+`,"tool_choice":"none"}`).Get("choices.0.[finish_reason,message.content]").Raw)
	})
	t.Run("a call that is cut short is content", func(t *testing.T) {
		assert.JSONEq(t, `["length","<tool_call>\n{\"n"]`, s.Post(t, chatRoute, request+`,"max_tokens":44}`).Get("choices.0.[finish_reason,message.content]").Raw)
	})
	t.Run("key order and characters reach the template", func(t *testing.T) {
		assert.Equal(t, `{"type": "function", "function": {"name": "cut", "description": "w < 9 & é", "parameters": {"properties": {"width": {}, "depth": {}, "angle": {}}}}}`+"\n"+
			`<|im_start|>assistant:<tool_call>{"name": "cut", "arguments": {"width": "<1>", "angle": 2.0}}</tool_call><|im_end|>`,
			rendered(t, s, `{"tools":[{"type":"function","function":{"name":"cut","description":"w < 9 & é","parameters":{"properties":{"width":{},"depth":{},"angle":{}}}}}],
				"messages":[{"role":"assistant","tool_calls":[{"function":{"name":"cut","arguments":"{\"width\":\"<1>\",\"angle\":2.0}"}}]}],"add_generation_prompt":false}`))
	})
	t.Run("reasoning", func(t *testing.T) {
		const untouched = `{"role":"assistant","content":"<think>\nHm\n</think>\n\nYes","refusal":null,"reasoning":null}`
		for fields, want := range map[string]string{
			`"n":1`:                     `{"role":"assistant","content":"Yes","reasoning":"Hm","reasoning_content":"Hm","refusal":null}`,
			`"max_tokens":9`:            `{"role":"assistant","content":null,"reasoning":"H","reasoning_content":"H","refusal":null}`,
			`"include_reasoning":false`: `{"role":"assistant","content":"Yes","refusal":null,"reasoning":null}`,
			`"reasoning_effort":"none"`: untouched,
			`"chat_template_kwargs":{"enable_thinking":false}`: untouched,
		} {
			assert.JSONEq(t, want, s.Post(t, chatRoute, `{`+hi+`,"seed":2,`+fields+`}`).Get("choices.0.message").Raw, fields)
		}
	})
}

func TestARequestsTemplateArgumentsBeatTheServers(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{
		Engine: host.Config{ChatTemplate: `{{ enable_thinking }} {{ tone }}`},
		API:    openai.Config{TemplateArgs: `{"enable_thinking":false,"tone":"dry"}`},
	})
	for fields, want := range map[string]string{
		`"n":1`:                                 "False dry",
		`"chat_template_kwargs":{"tone":"wry"}`: "False wry",
		`"reasoning_effort":"high"`:             "True dry",
		`"reasoning_effort":"high","chat_template_kwargs":{"enable_thinking":false}`: "False dry",
	} {
		body := `{` + hi + `,"max_tokens":1,"return_token_ids":true,` + fields + `}`
		assert.Equal(t, want, rendered(t, s, body), fields)
		assert.JSONEq(t, toJSON(t, apitest.Spell(want)), s.Post(t, chatRoute, body).Get("prompt_token_ids").Raw, fields)
	}
}

func TestLlamaCallsAndThinkingThatThePromptOpens(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{
		Engine: host.Config{MaxModelLen: 512, ChatTemplate: `{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}` +
			`{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}{% endfor %}{% endfor %}<think>` + "\n\n"},
		API:    openai.Config{ReasoningParser: "qwen3"},
		Script: scripted.Script{Replies: replies{1: apitest.Say(`Hm</think>{"name": "paint", "parameters": {"c": "red"}}`)}},
	})
	assert.JSONEq(t, `["Hm",null,[{"name":"paint","arguments":"{\"c\": \"red\"}"}]]`,
		s.Post(t, chatRoute, `{`+hi+`,`+paintTool+`,"seed":1}`).Get("choices.0.message.[reasoning,content,tool_calls.#.function]").Raw)
}
