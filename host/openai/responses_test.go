package openai_test

import (
	"cmp"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/host/openai"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

const (
	responsesRoute = "/v1/responses"
	artTools       = `"tools":[{"type":"namespace","name":"art","tools":[{"type":"function","name":"paint"}]}]`
)

func startResponses(t *testing.T, requestMemory int64) *apitest.Server {
	t.Parallel()
	return apitest.Start(t, apitest.Options{
		Engine: host.Config{MaxModelLen: 1024, ChatTemplate: `{{ reasoning_effort }}` + apitest.AgentTemplate},
		API:    openai.Config{ReasoningParser: "qwen3", MaxRequestMemory: requestMemory},
		Script: scripted.Script{Faults: map[uint64]scripted.Fault{4: scripted.NotANumber}, Replies: map[uint64][]int32{
			1: apitest.Say(`<think>Hm</think>Ok<tool_call>{"name":"art__paint","arguments":{"c":"red"}}</tool_call>`),
			2: apitest.Say("茶!"),
		}},
	})
}

// samePrompt checks that the Responses API makes of some fields the prompt of a chat completion.
func samePrompt(t *testing.T, s *apitest.Server, fields, chat string) {
	t.Helper()
	reply := s.Post(t, responsesRoute, `{"max_output_tokens":8,`+apitest.Unscripted+`,`+fields+`}`)
	s.AssertPromptOf(t, chat, reply.Get("output.0.content.0.text").Str, reply.Get("usage.input_tokens").Int())
}

func TestInputItemsGiveThePromptOfTheSameChat(t *testing.T) {
	s := startResponses(t, 0)
	for _, c := range [][2]string{
		{`"input":"b","instructions":"a","reasoning":{"effort":"low"}`, `"messages":[{"role":"system","content":"a"},{"role":"user","content":"b"}],"reasoning_effort":"low"`},
		{ // These are the fields that Codex sends.
			`"input":[{"type":"message","id":"m","role":"developer","content":[{"type":"input_text","text":"a"}]},{"role":"user","content":"b"},
			{"type":"reasoning","summary":[],"content":[{"type":"reasoning_text","text":"r"}],"encrypted_content":null},
			{"type":"message","role":"assistant","content":[{"type":"output_text","text":"c"}]},
			{"type":"function_call","call_id":"1","namespace":"art","name":"paint","arguments":"{\"k\":1}"},{"type":"function_call_output","call_id":"1","output":"d"}],
			"tools":[{"type":"namespace","name":"art","tools":[{"type":"function","name":"paint","strict":false,"parameters":{}}]},{"type":"web_search","external_web_access":false}],
			"tool_choice":"auto","parallel_tool_calls":true,"reasoning":{"summary":"auto"},"store":false,"include":["reasoning.encrypted_content"],"prompt_cache_key":"k","client_metadata":{}`,
			`"messages":[{"role":"system","content":"a"},{"role":"user","content":"b"},
			{"role":"assistant","reasoning":"r","content":"c","tool_calls":[{"id":"1","function":{"name":"art__paint","arguments":{"k":1}}}]},{"role":"tool","tool_call_id":"1","content":"d"}],
			"tools":[{"type":"function","function":{"name":"art__paint","parameters":{}}}]`,
		},
		{
			`"input":"hi","tools":[{"type":"function","name":"f"},{"type":"function","name":"g"}],"tool_choice":{"type":"allowed_tools","mode":"auto","tools":[{"type":"function","name":"g"}]}`,
			hi + `,"tools":[{"type":"function","function":{"name":"g"}}]`,
		},
		{
			`"input":[{"role":"assistant","status":"incomplete","content":"It is"}]`,
			`"messages":[{"role":"assistant","content":"It is"}],"continue_final_message":true,"add_generation_prompt":false`,
		},
	} {
		samePrompt(t, s, c[0], c[1])
	}
}

func TestReasoningContextCanHideEarlierTurns(t *testing.T) {
	s := startResponses(t, 0)
	const input = `"input":[{"role":"user","content":"a"},{"type":"reasoning","summary":[{"text":"old"}]},{"role":"assistant","content":"b"},
		{"role":"user","content":"c"},{"type":"reasoning","summary":[{"text":"new"}]},
		{"type":"function_call","call_id":"1","name":"f","arguments":"{}"},{"type":"function_call_output","call_id":"1","output":"d"}]`
	for context, shown := range map[string]string{"auto": "old", "current_turn": ""} {
		samePrompt(t, s, input+`,"reasoning":{"context":"`+context+`"}`,
			`"messages":[{"role":"user","content":"a"},{"role":"assistant","reasoning":"`+shown+`","content":"b"},{"role":"user","content":"c"},
			{"role":"assistant","reasoning":"new","tool_calls":[{"id":"1","function":{"name":"f"}}]},{"role":"tool","tool_call_id":"1","content":"d"}]`)
	}
}

func TestAResponseIsItemsWholeOrStreamed(t *testing.T) {
	s := startResponses(t, 0)
	body := `{"input":"hi","seed":1,"metadata":{"a":"<b>"},` + artTools + `}`
	events := s.Events(t, responsesRoute, body)
	var order []string
	for i, e := range events.Array() {
		assert.EqualValues(t, i, e.Get("sequence_number").Int())
		order = append(order, strings.TrimPrefix(e.Get("type").Str, "response.")+e.Get("output_index").Raw)
		if index := e.Get("output_index"); index.Exists() {
			assert.Equal(t, events.Get("@reverse.0.response.output."+index.Raw+".id").Str, cmp.Or(e.Get("item_id").Str, e.Get("item.id").Str))
		}
	}
	assert.Equal(t, []string{
		"created", "in_progress",
		"output_item.added0", "content_part.added0", "reasoning_text.delta0", "reasoning_text.done0", "content_part.done0", "output_item.done0",
		"output_item.added1", "content_part.added1", "output_text.delta1", "output_text.done1", "content_part.done1", "output_item.done1",
		"output_item.added2", "function_call_arguments.delta2", "function_call_arguments.done2", "output_item.done2", "completed",
	}, slices.Compact(order))
	assert.Equal(t, `HmOk{"c":"red"}`, joined(events, "delta"))
	assert.JSONEq(t, `[[],[]]`, events.Get(`#(type=="response.output_item.added")#.item.content`).Raw)
	last := events.Get("@reverse.0.response")
	assert.JSONEq(t, last.Get("output").Raw, events.Get(`#(type=="response.output_item.done")#.item`).Raw)
	assert.JSONEq(t, last.Raw, s.Do(t, http.MethodGet, responsesRoute+"/"+last.Get("id").Str, "").Body)

	const summary = "[object,status,store,metadata,output.#.type,output.#.content.0.text,output.2.[namespace,name,arguments,status],usage.output_tokens,usage.output_tokens_details]"
	want := `["response","completed",true,{"a":"<b>"},["reasoning","message","function_call"],["Hm","Ok"],["art","paint","{\"c\":\"red\"}","completed"],88,{"reasoning_tokens":9}]`
	assert.JSONEq(t, want, last.Get(summary).Raw)
	assert.JSONEq(t, want, s.Post(t, responsesRoute, body).Get(summary).Raw)
}

func TestAResponseThatIsCutShortOrFailsSaysSo(t *testing.T) {
	s := startResponses(t, 0)
	assert.JSONEq(t, `["response.incomplete","incomplete",{"reason":"max_output_tokens"},["incomplete"]]`,
		s.Events(t, responsesRoute, `{"input":"hi","seed":2,"max_output_tokens":3}`).Get("@reverse.0.[type,response.status,response.incomplete_details,response.output.#.status]").Raw)
	events := s.Events(t, responsesRoute, `{"input":"hi","seed":4}`)
	assert.JSONEq(t, `["error","response.failed","failed","server_error"]`, events.Get("[2.type,3.type,3.response.status,3.response.error.code]").Raw)
	assert.Equal(t, http.StatusNotFound, s.Do(t, http.MethodGet, responsesRoute+"/"+events.Get("0.response.id").Str, "").Status)

	// A conversation goes on after a call that was cut short.
	cut := s.Post(t, responsesRoute, `{"input":"hi","seed":1,"max_output_tokens":70,`+artTools+`}`)
	s.Post(t, responsesRoute, `{"input":"Go on.","seed":2,"previous_response_id":`+cut.Get("id").Raw+`}`)
}

func TestLogprobsComeWithTheTextOfTheirTokens(t *testing.T) {
	s := startResponses(t, 0)
	events := s.Events(t, responsesRoute, `{"input":"hi","seed":2,"include":["message.output_text.logprobs"],"top_logprobs":2}`)
	assert.JSONEq(t, `[[[232],[140],[182]],[[33]]]`, events.Get(`#(type=="response.output_text.delta")#.logprobs.#.bytes`).Raw)
	assert.JSONEq(t, `[2,2,2,2]`, events.Get("@reverse.0.response.output.0.content.0.logprobs.#.top_logprobs.#").Raw)
}

func TestAConversationGoesOnFromTheStore(t *testing.T) {
	s := startResponses(t, 0)
	first := s.Do(t, http.MethodPost, responsesRoute, `{"input":"a","instructions":"old","seed":1,`+artTools+`}`, "X-Request-Id", "chosen")
	id, call := first.Get("id"), first.Get("output.2.call_id").Raw
	assert.Regexp(t, `^resp_[a-z2-7]{26}$`, id.Str)
	result := `{"type":"function_call_output","call_id":` + call + `,"output":"b"}`
	history := `{"role":"user","content":"a"},{"role":"assistant","reasoning":"Hm","content":"Ok","tool_calls":[{"id":` + call +
		`,"function":{"name":"art__paint","arguments":{"c":"red"}}}]},{"role":"tool","tool_call_id":` + call + `,"content":"b"}`

	samePrompt(t, s, `"instructions":"new","previous_response_id":`+id.Raw+`,"input":[`+result+`]`, `"messages":[{"role":"system","content":"new"},`+history+`]`)
	references := `"store":false,"input":[{"role":"user","content":"a"},{"type":"item_reference","id":` + first.Get("output.0.id").Raw + `},{"id":` +
		first.Get("output.1.id").Raw + `},` + first.Get("output.2").Raw + `,` + result + `]`
	samePrompt(t, s, references, `"messages":[`+history+`]`)
	second := s.Post(t, responsesRoute, `{"seed":2,"previous_response_id":`+id.Raw+`,"input":[`+result+`]}`)

	assert.JSONEq(t, `{"id":`+id.Raw+`,"object":"response.deleted","deleted":true}`, s.Do(t, http.MethodDelete, responsesRoute+"/"+id.Str, "").Body)
	unstored := s.Post(t, responsesRoute, `{"input":"a","seed":2,"store":false}`).Get("id").Str
	for _, c := range [][4]string{
		{http.MethodGet, "/" + id.Str, "", "response_id"},
		{http.MethodDelete, "/" + id.Str, "", "response_id"},
		{http.MethodGet, "/" + unstored, "", "response_id"},
		{http.MethodGet, "/resp_chosen", "", "response_id"},
		{http.MethodPost, "", `{"input":"a","previous_response_id":` + id.Raw + `}`, "previous_response_id"},
		{http.MethodPost, "", `{` + references + `}`, "input[1]"},
	} {
		assert.JSONEq(t, `[404,"`+c[3]+`"]`, s.Do(t, c[0], responsesRoute+c[1], c[2]).Get("[error.code,error.param]").Raw, c)
	}
	samePrompt(t, s, `"previous_response_id":`+second.Get("id").Raw+`,"input":"c"`,
		`"messages":[`+history+`,{"role":"assistant","content":"茶!"},{"role":"user","content":"c"}]`)
}

func TestTheStoreForgetsWhatHasBeenUnusedForLongest(t *testing.T) {
	s := startResponses(t, 8<<20) // The store has 1 MiB, and so room for five of these.
	padded := func(bytes int) string {
		return `{"seed":2,"input":[{"role":"user","content":"a","padding":"` + strings.Repeat("a", bytes) + `"}]}`
	}
	found := func(id string) bool {
		return s.Do(t, http.MethodGet, responsesRoute+"/"+id, "").Status == http.StatusOK
	}
	var ids []string
	for range 7 {
		ids = append(ids, s.Post(t, responsesRoute, padded(200_000)).Get("id").Str)
		require.True(t, found(ids[0]))
	}
	assert.Equal(t, ids[1:3], slices.DeleteFunc(slices.Clone(ids), found))

	assert.Contains(t, refused(t, s, responsesRoute, padded(300_000), "store"), "limit of 256 KiB")
	refused(t, s, responsesRoute, `{"previous_response_id":"`+ids[0]+`",`+padded(100_000)[1:], "store")
	s.Post(t, responsesRoute, `{"store":false,`+padded(300_000)[1:])
	// This one fits until its output has come.
	long := s.Post(t, responsesRoute, `{"max_output_tokens":900,"ignore_eos":true,`+padded(260_000)[1:])
	assert.JSONEq(t, `false`, long.Get("store").Raw)
	assert.False(t, found(long.Get("id").Str))
	awaitMemory(t, s, none)
}

func TestAChainOfResponsesTakesTheRoomOfOneConversation(t *testing.T) {
	s := startResponses(t, 8<<20) // The store has 1 MiB. Counted in full, the links would take 2.1 MB.
	ids := []string{""}
	for range 20 {
		ids = append(ids, s.Post(t, responsesRoute, `{"seed":2,"previous_response_id":"`+ids[len(ids)-1]+`",
			"input":[{"role":"user","content":"a","padding":"`+strings.Repeat("a", 10_000)+`"}]}`).Get("id").Str)
	}
	for _, id := range ids[1:] {
		require.Equal(t, http.StatusOK, s.Do(t, http.MethodGet, responsesRoute+"/"+id, "").Status)
	}
}

func TestResponsesRefusesByNameWhatWouldChangeTheAnswer(t *testing.T) {
	s := startResponses(t, 0)
	stored := s.Post(t, responsesRoute, `{"input":"a","seed":2}`).Get("id").Raw
	for fields, param := range map[string]string{
		`"input":null`: "input",
		`"input":[]`:   "input",
		`"input":[{"role":"user","content":[{"type":"input_audio"}]}]`: "input[0].content[0].type",
		`"input":[{"type":"web_search_call"}]`:                         "input[0].type",
		`"input":[{"type":"reasoning","encrypted_content":"x"}]`:       "input[0].encrypted_content",
		`"input":"` + strings.Repeat("a", 2000) + `"`:                  "input",
		`"tools":[{"type":"web_search"}]`:                              "tools[0].type",
		`"tools":[{"type":"custom","name":"f"}]`:                       "tools[0].type",
		`"tool_choice":{"type":"file_search"}`:                         "tool_choice.type",
		`"background":true`:                                            "background",
		`"conversation":"c"`:                                           "conversation",
		`"prompt":{"id":"p"}`:                                          "prompt",
		`"truncation":"auto"`:                                          "truncation",
		`"prompt_cache_options":{"prewarm":true}`:                      "prompt_cache_options.prewarm",
		`"reasoning":{"context":"all_turns"}`:                          "reasoning.context",
		`"reasoning":{"mode":"pro"}`:                                   "reasoning.mode",
		`"text":{"verbosity":"low"}`:                                   "text.verbosity",
		`"text":{"format":{"type":"json_schema","schema":{"type":1}}}`: "text.format",
		`"max_output_tokens":2000`:                                     "max_output_tokens",
		`"top_logprobs":21`:                                            "top_logprobs",
		`"n":2`:                                                        "n",
		`"previous_response_id":` + stored + `,"input":` + repeated(`{"role":"user"}`, 16384): "input",
	} {
		refused(t, s, responsesRoute, `{"input":"a",`+fields+`}`, param)
	}
}
