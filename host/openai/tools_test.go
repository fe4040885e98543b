package openai_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/host/openai"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

// script is what a model writes for a request, and the reasoning, content, calls and
// finish reason that the client must get.
type script struct{ name, fields, text, want string }

const (
	redCall    = `<tool_call>{"name": "paint", "arguments": {"c": "red"}}</tool_call>`
	calledRed  = `[{"name":"paint","arguments":"{\"c\": \"red\"}"}],"tool_calls"]`
	jsonObject = `"response_format":{"type":"json_object"}`
	strictTool = `"tools":[{"type":"function","function":{"name":"paint","strict":true,"parameters":{"properties":{"c":{"enum":["red"]}},"required":["c"]}}}]`
)

// play runs scripts on a server. Where they spell one of its special tokens, the model writes that.
func play(t *testing.T, o apitest.Options, scripts ...script) {
	t.Parallel()
	o.Engine.MaxModelLen, o.Script = 1024, scripted.Script{Replies: replies{}}
	for seed, c := range scripts {
		var tokens []int32
		for text := c.text; text != ""; {
			if i := slices.IndexFunc(o.Special, func(tag string) bool { return strings.HasPrefix(text, tag) }); i >= 0 {
				tokens, text = append(tokens, apitest.FirstPiece+int32(i)), text[len(o.Special[i]):]
			} else {
				tokens, text = append(tokens, apitest.Spell(text[:1])...), text[1:]
			}
		}
		o.Script.Replies[uint64(seed)] = append(tokens, apitest.EOS)
	}
	s := apitest.Start(t, o)
	for seed, c := range scripts {
		choice := s.Post(t, chatRoute, fmt.Sprintf(`{%s,"seed":%d,"max_tokens":200,%s}`, hi, seed, c.fields)).Get("choices.0")
		got := []any{choice.Get("message.reasoning").Str, choice.Get("message.content").Str, choice.Get("message.tool_calls.#.function").Value(), choice.Get("finish_reason").Str}
		assert.JSONEq(t, c.want, toJSON(t, got), c.name)
	}
}

func thinkingScripts() []script {
	return []script{
		{"a format, and no thinking", jsonObject, `{"depth": 7}`, `["","{\"depth\": 7}",null,"stop"]`},
		{"a format after thinking", jsonObject, "<think>Hm</think>\n\n{}", `["Hm","{}",null,"stop"]`},
		{"thinking that a call ends", paintTool, "<think>Hm\n" + redCall, `["Hm","",` + calledRed},
		{"thinking that a strict call ends", strictTool, "<think>Hm\n" + redCall, `["Hm","",` + calledRed},
		{"a stop in the reasoning", `"stop":["Riddle:","\n\n"]`, "<think>Riddle: a</think>\n\nb Riddle: c", `["Riddle: a","b ",null,"stop"]`},
		{"a stop in a call", paintTool + `,"stop":"red"`, "<think>Hm</think>" + redCall, `["Hm","",` + calledRed},
		{"a format, and a call", paintTool + "," + jsonObject, "<think>Hm</think>" + redCall, `["Hm","",` + calledRed},
		{"a format, and no call", paintTool + "," + jsonObject, `<think>Hm</think>{"a"-1}`, `["Hm","{\"a\":1}",null,"stop"]`},
		{"a strict call", strictTool, "<think>Hm</think>So." + strings.Replace(redCall, "red", "rea", 1), `["Hm","So.",` + calledRed},
		{"a strict tool, and no call", strictTool, "<think>Hm</think>No <b>.", `["Hm","No <b>.",null,"stop"]`},
		{"a raw newline", paintTool, "<think>Hm</think>" + strings.Replace(redCall, "red", "a\nb", 1), `["Hm","",[{"name":"paint","arguments":"{\"c\": \"a\\nb\"}"}],"tool_calls"]`},
	}
}

func TestParsersThatTheTemplateShows(t *testing.T) {
	play(t, apitest.Options{Engine: host.Config{ChatTemplate: apitest.AgentTemplate}}, thinkingScripts()...)
}

func TestAModelThatThinksUnasked(t *testing.T) {
	play(t, apitest.Options{Engine: host.Config{ChatTemplate: apitest.AgentTemplate}, API: openai.Config{ReasoningParser: "deepseek_r1"}}, thinkingScripts()...)
}

func TestAPromptThatOpensTheReasoning(t *testing.T) {
	scripts := thinkingScripts()
	for i := range scripts {
		scripts[i].text = strings.TrimPrefix(scripts[i].text, "<think>")
	}
	play(t, apitest.Options{Engine: host.Config{ChatTemplate: apitest.AgentTemplate + "<think>\n"}}, scripts...)
}

func TestTagsThatAreSpecialTokens(t *testing.T) {
	play(t, apitest.Options{Engine: host.Config{ChatTemplate: apitest.AgentTemplate}, Special: []string{"<think>", "</think>", "<tool_call>", "</tool_call>", "<|pad|>"}},
		append(thinkingScripts(), script{"others stay hidden", `"n":1`, "<think>a</think>b<|pad|>", `["a","b",null,"stop"]`})...)
}

func TestLlamasTagAfterProse(t *testing.T) {
	play(t, apitest.Options{Engine: host.Config{ChatTemplate: `{{ tools | tojson }}`}, API: openai.Config{ToolCallParser: "llama3_json"}, Special: []string{"<|python_tag|>"}},
		script{"tagged", paintTool, `So.<|python_tag|>{"name": "paint", "parameters": {"c": "red"}}`, `["","So.",` + calledRed},
		script{"not offered", paintTool, `{"name": "Ada", "parameters": {}}`, `["","{\"name\": \"Ada\", \"parameters\": {}}",null,"stop"]`})
}

func TestGLMsTemplateIsRecognised(t *testing.T) {
	const call = "<tool_call>paint\n<arg_key>c</arg_key>\n<arg_value>red</arg_value>\n</tool_call>"
	play(t, apitest.Options{Engine: host.Config{ChatTemplate: "{{ tools | tojson }}<tool_call>{function-name}\n<arg_key>{arg-key-1}</arg_key>"}},
		script{"chosen", paintTool, call, `["","",` + calledRed},
		script{"forced", strictTool + `,"tool_choice":"required"`, strings.Replace(call, "red", "rea", 1), `["","",` + calledRed})
}

func TestHarmony(t *testing.T) {
	const analysis, final = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant", "<|channel|>final<|message|>"
	const call = `<|channel|>commentary to=functions.paint <|constrain|>json<|message|>{"c": "red"}`
	play(t, apitest.Options{
		Engine:  host.Config{ChatTemplate: `{{ tools | tojson }}{% for m in messages %}{% for c in m.tool_calls %} to=functions.{{ c.function.name }}{% endfor %}{% endfor %}<|end|><|start|>assistant`},
		Special: []string{"<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"},
	},
		script{"a stop", `"stop":"m"`, analysis + final + "a mb", `["Hm","a ",null,"stop"]`},
		script{"a format", jsonObject, analysis + final + "{}", `["Hm","{}",null,"stop"]`},
		script{"a call", paintTool, analysis + call, `["Hm","",` + calledRed},
		script{"a strict call", strictTool, analysis + strings.Replace(call, "red", "rea", 1), `["Hm","",` + calledRed})
}

func TestPastCallsReachATemplateInTheFormThatItTakes(t *testing.T) {
	t.Parallel()
	const sound, cut = `{"bell":"é",  "n": 1.50}`, `{"bell": "fro`
	for call, want := range map[string][2]string{
		`{{ '(' + c.function.arguments + ')' }}`:                                                                     {"(" + sound + ")", "(" + cut + ")"},
		`{{ c.function.arguments if c.function.arguments is string else c.function.arguments | tojson }}`:            {`{"bell": "é", "n": 1.5}`, cut},
		`{% for k, v in c.function.arguments | items %}{{ k }}={{ v }};{% endfor %}`:                                 {"bell=é;n=1.5;", "malformed_arguments=" + cut + ";"},
		`{% if c.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}{{ c.id == messages[-1].tool_call_id }}`: {"True", "True"},
	} {
		s := apitest.Start(t, apitest.Options{Engine: host.Config{ChatTemplate: `{% for m in messages %}{% for c in m.tool_calls %}` + call + `{% endfor %}{% endfor %}`}})
		for i, arguments := range []string{sound, cut} {
			assert.Equal(t, want[i], rendered(t, s, `{"messages":[{"role":"assistant","tool_calls":[{"id":"call_4ubxh2wq7dmzt6",
				"function":{"name":"ring","arguments":`+toJSON(t, arguments)+`}}]},{"role":"tool","tool_call_id":"call_4ubxh2wq7dmzt6","content":"!"}]}`), call)
		}
	}
}

func TestATemplatesOwnSwitchFollowsTheEffort(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{Engine: host.Config{ChatTemplate: `{{ '<think>' if thinking else '</think>' }}`}})
	assert.Equal(t, "<think>", rendered(t, s, `{`+hi+`,"reasoning_effort":"high"}`))
	assert.Equal(t, "</think>", rendered(t, s, `{`+hi+`,"reasoning_effort":"high","chat_template_kwargs":{"thinking":false}}`))
}
