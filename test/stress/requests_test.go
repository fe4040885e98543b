//go:build stress && linux

package stress

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"image"
	"image/png"
	"slices"
	"strings"
)

const (
	textRoute     = "/v1/completions"
	chatRoute     = "/v1/chat/completions"
	responses     = "/v1/responses"
	messages      = "/v1/messages"
	tokenizeRoute = "/tokenize"
	hi            = `"messages":[{"role":"user","content":"hi"}]`
	// largest is as much of a 16 MiB body as one field can have.
	largest = 16<<20 - 4096
)

// manner is how a client behaves.
type manner int

const (
	reads        manner = iota // It sends the request and reads the whole response.
	neverReads                 // It sends the request and reads nothing.
	stopsSending               // It sends all but the last byte.
)

// kind is a form of request. Its body is head, which differs between clients so that
// no cache serves them all, and then tail.
type kind struct {
	name, route string
	head        func(client int) string
	tail        string
	manner      manner
}

func seeded(client int) string { return fmt.Sprintf(`{"seed":%d,"cache_salt":"%d",`, client, client) }

func plain(name, route, fields string) kind { return kind{name, route, seeded, fields + "}", reads} }

// array returns a JSON array of n items.
func array(n int, item func(i int) string) string { return "[" + joined(n, item) + "]" }

func joined(n int, item func(i int) string) string {
	items := make([]string, n)
	for i := range items {
		items[i] = item(i)
	}
	return strings.Join(items, ",")
}

func each(item string) func(int) string { return func(int) string { return item } }

func numbered(format string) func(int) string {
	return func(i int) string { return fmt.Sprintf(format, i) }
}

// text returns a JSON string of about n bytes of piece.
func text(piece string, n int) string { return `"` + strings.Repeat(piece, n/len(piece)) + `"` }

func userSays(content string) string { return `"messages":[{"role":"user","content":` + content + `}]` }

func tool(name, parameters string) string {
	return `{"type":"function","function":{"name":"` + name + `","parameters":` + parameters + `}}`
}

// patterns returns the head of a request for a string that matches any of n patterns.
func patterns(n int) func(int) string {
	return func(client int) string {
		branches := array(n, func(i int) string {
			return fmt.Sprintf(`{"type":"string","pattern":"[%c%c].{3}$"}`, 'a'+i%26, 'A'+i/26)
		})
		return seeded(client) + fmt.Sprintf(`"guided_json":{"title":"%d","anyOf":%s},`, client, branches)
	}
}

// heaviest returns the heaviest form of each kind of request that is within the limits
// on single fields. stored makes a response of some fields, and returns its id.
func heaviest(stored func(fields string) string) []kind {
	longTokens := array(contextLen-64, each("500"))
	stops := `"stop":` + array(64, numbered(`"%0256d"`))
	lists := `"allowed_token_ids":` + array(16384, func(i int) string { return fmt.Sprint(2000 + i) }) + `,"stop_token_ids":` + array(1024, numbered("%d")) +
		`,"logit_bias":{` + joined(1024, numbered(`"%d":1`)) + `}`
	call := `{"role":"assistant","tool_calls":[{"function":{"name":"f","arguments":"{\"a\":[1,2,3]}"}}]}`
	nested := strings.Repeat(`{"items":`, 120) + `{"title":` + text("a", 1000_000) + `}` + strings.Repeat(`}`, 120)
	indented := func(n int) string {
		return `{"a":` + strings.Repeat("[", 118) + array(n, each("0")) + strings.Repeat("]", 118) + `}`
	}
	return slices.Concat(heaviestOfAgents(stored), heaviestOfImages(), []kind{
		plain("prompt logprobs for 1,024 samples", textRoute, `"prompt":`+array(8, each(array(500, each("500"))))+`,"n":128,"echo":true,"logprobs":20,"prompt_logprobs":20`),
		plain("the largest response", textRoute, `"prompt":`+array(1500, each("500"))+`,"n":128,"echo":true,"logprobs":20,"max_tokens":1`),
		plain("prompt logprobs of a whole context", textRoute, `"prompt":`+longTokens+`,"prompt_logprobs":20,"max_tokens":1`),
		plain("128 samples of a whole context", textRoute, `"prompt":`+longTokens+`,"n":128,"return_token_ids":true`),
		plain("output logprobs for 1,024 samples", textRoute, `"prompt":`+array(8, each("[500]"))+`,"n":128,"logprobs":20,"max_tokens":100000`),
		plain("stops and token lists for 1,024 prompts", textRoute, `"prompt":`+array(1024, each("[500]"))+`,`+stops+`,`+lists+`,"bad_words":`+array(1024, numbered(`"%0256d"`))),
		plain("16 MB of token ids", textRoute, `"prompt":`+array(64, each(array(contextLen-64, each("5"))))),
		plain("16 MB of prompts", textRoute, `"prompt":`+array(64, each(text("word ", largest/64)))),
		plain("16 MB of one word", textRoute, `"prompt":`+text("a", largest)),
		plain("16 MB of spaces", textRoute, `"prompt":`+array(8, each(text(" ", largest/8)))),
		plain("16 MB of padding on a long generation", chatRoute, hi+`,"stream":true,"ignore_eos":true,"guided_regex":"[a-z]+","user":`+text("a", largest)),
		plain("16 MB of special tokens", chatRoute, userSays(text("<|im_start|>", largest))),
		plain("16 MB of escapes", chatRoute, `"messages":[{"role":"assistant","name":`+text("<", largest/2)+`,"content":`+text(`\u0001`, largest/2)+`}]`),
		plain("16 MB of empty objects", chatRoute, hi+`,"tools":[`+tool("f", `{"anyOf":`+array(largest/3, each("{}"))+`}`)+`]`),
		plain("the most JSON values", chatRoute, hi+`,"tools":[`+tool("f", `{"anyOf":`+array(249_000, each("{}"))+`}`)+`]`),
		plain("the most messages", chatRoute, `"messages":`+array(16384, each(call))),
		plain("1 MB of template arguments", chatRoute, hi+`,"tools":[`+tool("f", "{}")+`],"chat_template_kwargs":{"notes":`+array(240_000, each("[]"))+`}`),
		plain("a small tool that indents to megabytes", tokenizeRoute, hi+`,"tools":[`+tool("f", indented(10_000))+`]`),
		plain("the most indentation", chatRoute, hi+`,"tools":[`+tool("f", indented(33_000))+`]`),
		plain("a forced call of a deep schema", chatRoute, hi+`,"tool_choice":"required","tools":[`+tool("f", nested)+`]`),
		plain("tokenizing 4 MB", tokenizeRoute, `"return_token_strs":true,"prompt":`+text("q7#", 4<<20-200)),
		plain("detokenizing a million tokens", "/detokenize", `"tokens":`+array(1<<20, each("49151"))),
		{"20 patterns", chatRoute, patterns(20), hi + `,"n":128,"max_tokens":1000}`, reads},
		{"200 patterns", chatRoute, patterns(200), hi + `,"n":128,"max_tokens":1000}`, reads},
		{"20 patterns, one sample each", chatRoute, patterns(20), hi + `,"max_tokens":1000}`, reads},
		{"the slowest regex to compile", chatRoute, func(client int) string {
			return seeded(client) + fmt.Sprintf(`"guided_regex":"%d[ab]*a[ab]{15}",`, client)
		}, hi + `}`, reads},
		{"streams that are never read", chatRoute, seeded, hi + `,"n":128,"stream":true,"logprobs":true,"top_logprobs":20,"ignore_eos":true}`, neverReads},
		{"finished streams that are never read", chatRoute, seeded, hi + `,"n":40,"stream":true,"logprobs":true,"top_logprobs":20,"max_tokens":400}`, neverReads},
		{"responses that are never read", textRoute, seeded, `"prompt":` + longTokens + `,"echo":true,"logprobs":20,"max_tokens":1}`, neverReads},
		{"bodies that never end", textRoute, seeded, `"prompt":` + text("a", largest) + `}`, stopsSending},
	})
}

// heaviestOfAgents is like [heaviest], for the Responses and Messages APIs.
func heaviestOfAgents(stored func(fields string) string) []kind {
	const input, once = `"input":"hi"`, `"max_tokens":1,`
	item := `{"type":"function_call","call_id":"1","name":"f","arguments":"{\"a\":[1,2,3]}"}`
	namespace := `{"type":"namespace","name":"n","tools":` + array(1024, numbered(`{"type":"function","name":"%0250d"}`)) + `}`
	allowed := `{"type":"allowed_tools","mode":"none","tools":` + array(1024, numbered(`{"type":"function","namespace":"n","name":"%0250d"}`)) + `}`
	uses := `{"role":"assistant","content":` + array(1024, each(`{"type":"tool_use","id":"1","name":"f","input":{}}`)) + `}`
	signed := `{"role":"assistant","content":[{"type":"thinking","thinking":"","signature":"belay:` + strings.Repeat("////", largest/4) + `"}]}`
	change := `{"type":"tool_addition","tool":{"type":"tool_definition","definition":{"name":"f","input_schema":{}}}}`
	// The kind that names this comes first, before the others push it out of the store.
	// The template leaves reasoning out, so the prompt is short.
	previous := stored(`"max_output_tokens":1,"input":` + array(15, each(`{"type":"reasoning","summary":[{"text":`+text("a", 1<<20)+`}]}`)))
	return []kind{
		plain("small requests that follow 15 MB of stored items", responses, input+`,"max_output_tokens":1,"previous_response_id":"`+previous+`"`),
		plain("16 MB of input to store", responses, `"input":`+text("word ", largest)),
		plain("16 MB that every response repeats", responses, input+`,"stream":true,"max_output_tokens":1,"metadata":{"a":`+text("<", largest)+`}`),
		plain("the most items", responses, `"max_output_tokens":1,"input":`+array(16384, each(item))),
		plain("the most allowed tools in a namespace", responses, input+`,"tools":[`+namespace+`],"tool_choice":`+allowed),
		plain("a stored response with logprobs", responses, input+`,"stream":true,"top_logprobs":20,"ignore_eos":true,"max_output_tokens":1000`),
		{"responses' streams that are never read", responses, seeded, input + `,"stream":true,"top_logprobs":20,"ignore_eos":true}`, neverReads},
		plain("the most tool results", messages, once+userSays(array(16384, each(`{"type":"tool_result","tool_use_id":"1","is_error":true,"content":"a"}`)))),
		plain("the most calls in one turn", messages, once+`"messages":`+array(40, each(uses))),
		plain("the most changes of tools", messages, once+hi+`,"system":`+array(16384, each(change))),
		plain("16 MB of omitted thinking", messages, once+`"messages":[`+signed+`]`),
		plain("counting 4 MB", messages+"/count_tokens", userSays(text("q7#", 4<<20-200))),
		{"messages' streams that are never read", messages, seeded, hi + `,"stream":true,"ignore_eos":true,"max_tokens":100000}`, neverReads},
	}
}

// blanks returns the fields of a chat with square pictures. A blank one is the smallest
// file for its pixels.
func blanks(count, side int) string {
	var file bytes.Buffer
	_ = png.Encode(&file, image.NewNRGBA(image.Rect(0, 0, side, side))) // A buffer takes any picture.
	part := `{"type":"image_url","image_url":"data:image/png;base64,` + base64.StdEncoding.EncodeToString(file.Bytes()) + `"}`
	return `"max_tokens":1,` + userSays(array(count, each(part)))
}

// heaviestOfImages is like [heaviest], for decoding and counting images.
func heaviestOfImages() []kind {
	return []kind{
		plain("the most pixels to decode", chatRoute, blanks(2, 7000)), // It needs nearly all the memory that one request may have.
		plain("counting the most images", tokenizeRoute, blanks(100, 2000)),
	}
}
