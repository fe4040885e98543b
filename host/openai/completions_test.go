package openai_test

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

func TestTextIsTheSameStreamedOrNot(t *testing.T) {
	t.Parallel()
	const p = apitest.FirstPiece
	s := apitest.Start(t, apitest.Options{
		Pieces: []string{" \xe8\x8c", "\xf0\x9f", "\x8d\xb5", "plum", " <E", "D> pear"},
		Files:  map[string]string{"generation_config.json": `{"eos_token_id":[2,9]}`},
		Script: scripted.Script{Replies: replies{
			1: {p, apitest.Spell("\xb6")[0], p + 1, p + 2, apitest.EOS},
			2: {p + 3, p + 4, apitest.Spell("N")[0], p + 5},
			3: {40, 41, 9, 42, 2, 43}, // % & ACK ' EOS (
		}},
	})
	for name, c := range map[string]struct {
		fields, text, ending string
		tokens               int64
	}{
		"characters across tokens": {`"seed":1`, " 茶🍵", `["stop",null]`, 5},
		"cut within a character":   {`"seed":1,"max_tokens":3`, " 茶\ufffd", `["length",null]`, 3},
		"stop across tokens":       {`"seed":2,"stop":["<END>"]`, "plum ", `["stop","<END>"]`, 4},
		"stop included":            {`"seed":2,"stop":"<END>","include_stop_str_in_output":true`, "plum <END>", `["stop","<END>"]`, 4},
		"held text is released":    {`"seed":2,"stop":["<END>"],"max_tokens":2`, "plum <E", `["length",null]`, 2},
		"second EOS id":            {`"seed":3,"max_tokens":6`, "%&", `["stop",null]`, 3},
		"ignore_eos":               {`"seed":3,"max_tokens":6,"ignore_eos":true`, "%&\x06'(", `["length",null]`, 6},
		"special tokens kept":      {`"seed":3,"max_tokens":6,"ignore_eos":true,"skip_special_tokens":false`, "%&\x06'<|im_end|>(", `["length",null]`, 6},
		"ignore_eos keeps stops":   {`"seed":3,"max_tokens":6,"ignore_eos":true,"stop_token_ids":[42]`, "%&\x06", `["stop",42]`, 4},
	} {
		for _, route := range []struct{ path, prompt, whole, piece string }{
			{textRoute, `"prompt":"a"`, "text", "text"}, {chatRoute, hi, "message.content", "delta.content"},
		} {
			t.Run(name+route.path, func(t *testing.T) {
				body := "{" + route.prompt + "," + c.fields + "}"
				whole := s.Post(t, route.path, body)
				assert.Equal(t, c.text, whole.Get("choices.0."+route.whole).Str)
				assert.JSONEq(t, c.ending, whole.Get("choices.0.[finish_reason,stop_reason]").Raw)
				assert.Equal(t, c.tokens, whole.Get("usage.completion_tokens").Int())

				events := s.Stream(t, route.path, body)
				assert.Equal(t, c.text, joined(events, "choices.0."+route.piece))
				assert.JSONEq(t, c.ending, events.Get("@reverse|0.choices.0.[finish_reason,stop_reason]").Raw)
			})
		}
	}
}

func TestCompletions(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{Script: scripted.Script{
		Replies: replies{1: apitest.Say("ok"), 2: {apitest.EOS}, 5: apitest.Spell("\xe8\x8c\xb6!")},
		Faults:  map[uint64]scripted.Fault{3: scripted.Impossible, 4: scripted.NotANumber},
	}})

	t.Run("response", func(t *testing.T) {
		response := s.Do(t, http.MethodPost, textRoute, `{"model":"tiny","prompt":"abc","seed":1}`, "X-Request-Id", "trace-7")
		assert.Equal(t, "trace-7", response.Header.Get("X-Request-Id"))
		assert.JSONEq(t, fmt.Sprintf(`{"id":"cmpl-trace-7","object":"text_completion","created":%d,"model":"tiny",
			"choices":[{"index":0,"text":"ok","logprobs":null,"finish_reason":"stop","stop_reason":null,"token_ids":null,"prompt_logprobs":null,"prompt_token_ids":null}],
			"usage":{"prompt_tokens":3,"completion_tokens":3,"total_tokens":6,"prompt_tokens_details":{"cached_tokens":0}}}`,
			response.Get("created").Int()), response.Body)
	})
	t.Run("16 tokens by default", func(t *testing.T) {
		assert.EqualValues(t, 16, s.Post(t, textRoute, `{"prompt":"a"}`).Get("usage.completion_tokens").Int())
	})
	t.Run("choices go by prompt, then sample", func(t *testing.T) {
		for _, prompts := range []string{`["a","bc"]`, `[[100],[101,102]]`} {
			response := s.Post(t, textRoute, `{"prompt":`+prompts+`,"n":2,"echo":true,"seed":1}`)
			assert.JSONEq(t, `[[0,"aok"],[1,"aok"],[2,"bcok"],[3,"bcok"]]`, response.Get("choices.#.[index,text]").Raw)
			assert.JSONEq(t, `[3,12]`, response.Get("usage.[prompt_tokens,completion_tokens]").Raw)
		}
	})
	t.Run("scoring has an entry per prompt token and one for EOS", func(t *testing.T) {
		// The plugin gives a token -1, and the next id -2.
		const body = `{"prompt":[[100,101,102]],"max_tokens":1,"logprobs":2,"echo":true,"temperature":0,"seed":2}`
		const want = `{"tokens":["a","b","c","<|im_end|>"],"token_logprobs":[null,-1,-1,-1],"text_offset":[0,1,2,3],
			"top_logprobs":[null,{"b":-1,"c":-2},{"c":-1,"d":-2},{"<|im_end|>":-1,"\u0000":-2}]}`
		assert.JSONEq(t, want, s.Post(t, textRoute, body).Get("choices.0.logprobs").Raw)
		assert.JSONEq(t, want, s.Stream(t, textRoute, body).Get("0.choices.0.logprobs").Raw)
	})
	t.Run("scoring a cached prompt", func(t *testing.T) {
		for range 2 {
			response := s.Post(t, textRoute, `{"prompt":`+repeated("77", 40)+`,"max_tokens":1,"logprobs":1,"echo":true}`)
			assert.EqualValues(t, 41, response.Get("choices.0.logprobs.token_logprobs.#").Int())
		}
	})
	t.Run("the prompt alone", func(t *testing.T) {
		response := s.Post(t, textRoute, `{"prompt":"ab","max_tokens":0,"echo":true,"logprobs":0}`)
		assert.JSONEq(t, `["ab","length",[null,{"b":-1}]]`, response.Get("choices.0.[text,finish_reason,logprobs.top_logprobs]").Raw)
		assert.JSONEq(t, `[2,0]`, response.Get("usage.[prompt_tokens,completion_tokens]").Raw)
	})
	t.Run("tokens of one text keep the larger logprob, and offsets count characters", func(t *testing.T) {
		const body = `{"prompt":"a","max_tokens":4,"logprobs":2,"seed":5}`
		assert.JSONEq(t, `[{"\ufffd":-1},[0,1,1,1]]`, s.Post(t, textRoute, body).Get("choices.0.logprobs.[top_logprobs.0,text_offset]").Raw)
		assert.JSONEq(t, `[0,1,1,1]`, s.Stream(t, textRoute, body).Get("#.choices.0.logprobs.text_offset.0").Raw)
	})
	t.Run("minus infinity", func(t *testing.T) {
		response := s.Post(t, textRoute, `{"prompt":[5,6,7],"echo":true,"logprobs":3,"top_k":1,"max_tokens":1,"seed":3}`)
		assert.JSONEq(t, `[null,-9999,-9999,-1]`, response.Get("choices.0.logprobs.token_logprobs").Raw)
	})
	t.Run("NaN fails one request", func(t *testing.T) {
		response := s.Do(t, http.MethodPost, textRoute, `{"prompt":"a","seed":4}`)
		assert.Equal(t, http.StatusInternalServerError, response.Status)
		assert.Contains(t, response.Get("error.message").Str, "NaN")
		assert.JSONEq(t, `[500]`, s.Stream(t, textRoute, `{"prompt":"a","seed":4}`).Get("#.error.code").Raw)
		assert.Equal(t, "ok", s.Post(t, textRoute, `{"prompt":"a","seed":1}`).Get("choices.0.text").Str)
	})
	t.Run("vLLM's token ids and prompt logprobs", func(t *testing.T) {
		response := s.Post(t, textRoute, `{"prompt":"ab","seed":2,"return_token_ids":true,"prompt_logprobs":2,"logprobs":0,"return_tokens_as_token_ids":true}`)
		assert.JSONEq(t, `[[100,101],[2],["token_id:2"],[null,{
			"101":{"logprob":-1,"rank":1,"decoded_token":"token_id:101"},"102":{"logprob":-2,"rank":2,"decoded_token":"token_id:102"}}]]`,
			response.Get("choices.0.[prompt_token_ids,token_ids,logprobs.tokens,prompt_logprobs]").Raw)
	})
	t.Run("cached tokens, by salt", func(t *testing.T) {
		var cached []int64
		for _, salt := range []string{"a", "a", "b"} {
			response := s.Post(t, textRoute, `{"prompt":`+repeated("88", 35)+`,"max_tokens":1,"cache_salt":"`+salt+`"}`)
			cached = append(cached, response.Get("usage.prompt_tokens_details.cached_tokens").Int())
		}
		assert.Equal(t, []int64{0, 2 * scripted.BlockSize, 0}, cached)
	})
	t.Run("seeded samples differ and repeat", func(t *testing.T) {
		const body = `{"prompt":"a","seed":31,"temperature":1,"max_tokens":24,"n":3}`
		texts := s.Post(t, textRoute, body).Get("choices.#.text")
		assert.Len(t, map[string]bool{texts.Get("0").Str: true, texts.Get("1").Str: true, texts.Get("2").Str: true}, 3)
		assert.Equal(t, texts.Raw, s.Post(t, textRoute, body).Get("choices.#.text").Raw)
	})
	t.Run("usage comes last, in a chunk without choices", func(t *testing.T) {
		events := s.Stream(t, textRoute, `{"prompt":"a","seed":1,"stream_options":{"include_usage":true}}`)
		require.Len(t, events.Array(), 4)
		assert.JSONEq(t, `[[3],[]]`, events.Get("[#.usage.completion_tokens,3.choices]").Raw)

		events = s.Stream(t, textRoute, `{"prompt":"a","seed":1,"stream_options":{"include_usage":true,"continuous_usage_stats":true}}`)
		assert.JSONEq(t, `[2,3,4,4]`, events.Get("#.usage.total_tokens").Raw)
	})
}
