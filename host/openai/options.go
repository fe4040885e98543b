package openai

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/pretty"

	"github.com/belay-engine/belay/host"
)

// options holds the fields that both completion routes have.
type options struct {
	params    host.Params
	spellings spellings

	stream, includeUsage, continuousUsage bool
	// promptLogprobs is vLLM's field of that name. Echo may ask the engine for more.
	promptLogprobs *int
	tokenIDs       bool
	tokensAsIDs    bool
	// promptOnly discards the one token that the engine must generate.
	promptOnly bool
}

func decodeOptions(body object) options {
	refuseUnsupported(body)
	streamOptions := body.get("stream_options").object()
	o := options{
		params:         decodeParams(body),
		spellings:      spellings{},
		stream:         body.get("stream").boolean(false),
		includeUsage:   streamOptions.get("include_usage").boolean(false),
		promptLogprobs: body.get("prompt_logprobs").integer(),
		tokenIDs:       body.get("return_token_ids").boolean(false),
		tokensAsIDs:    body.get("return_tokens_as_token_ids").boolean(false),
	}
	o.continuousUsage = streamOptions.get("continuous_usage_stats").boolean(false) && o.includeUsage
	o.params.PromptLogprobs = o.promptLogprobs
	if o.stream && o.promptLogprobs != nil {
		body.get("prompt_logprobs").fail("cannot be streamed")
	}
	if bestOf := body.get("best_of"); or(bestOf.integer(), 1) != 1 {
		bestOf.is(bestOf.Int() == int64(o.params.N), "equal to n: Belay does not rank samples")
	}
	o.decodeConstraint(body)
	return o
}

func decodeParams(body object) host.Params {
	p := host.Params{
		N:                 or(body.get("n").integer(), 1),
		MinTokens:         or(body.get("min_tokens").integer(), 0),
		Temperature:       body.get("temperature").number(),
		TopP:              body.get("top_p").number(),
		TopK:              body.get("top_k").integer(),
		MinP:              body.get("min_p").number(),
		RepetitionPenalty: body.get("repetition_penalty").number(),
		FrequencyPenalty:  or(body.get("frequency_penalty").number(), 0),
		PresencePenalty:   or(body.get("presence_penalty").number(), 0),
		LogitBias:         decodeLogitBias(body.get("logit_bias")),
		AllowedTokens:     body.get("allowed_token_ids").tokens(maxAllowedTokens),
		Stop:              decodeStops(body.get("stop")),
		IncludeStop:       body.get("include_stop_str_in_output").boolean(false),
		StopTokens:        body.get("stop_token_ids").tokens(maxStopTokens),
		IgnoreEOS:         body.get("ignore_eos").boolean(false),
		KeepSpecialTokens: !body.get("skip_special_tokens").boolean(true),
		CacheSalt:         body.get("cache_salt").name(),
	}
	body.get("n").is(p.N >= 1 && p.N <= maxN, fmt.Sprintf("from 1 to %d", maxN))
	body.get("allowed_token_ids").is(len(p.AllowedTokens) > 0, "a list of at least one token id")
	if seed := body.get("seed").int64(); or(seed, -1) != -1 {
		p.Seed = seed
	}
	return p
}

// decodeMaxTokens reads the bound on the output, under either of its names.
func (o *options) decodeMaxTokens(body object, absent, least int) {
	field := body.get("max_tokens")
	if newer := body.get("max_completion_tokens"); newer.present() {
		field, o.spellings["max_tokens"] = newer, newer.path
	}
	o.params.MaxTokens = or(field.integer(), absent)
	field.is(o.params.MaxTokens >= least, fmt.Sprintf("at least %d", least))
}

func decodeStops(v value) (stops []string) {
	items := []value{v}
	if v.Type != gjson.String {
		v.is(v.IsArray(), "a string or an array of strings")
		items = v.list(maxStops)
	}
	for _, item := range items {
		if item.Str == "" || len(item.Str) > maxStopBytes {
			item.mustBe(fmt.Sprintf("a string of 1 to %d bytes", maxStopBytes))
		}
		stops = append(stops, strings.Clone(item.Str))
	}
	return stops
}

func decodeLogitBias(v value) map[int32]float64 {
	if !v.is(v.IsObject(), "an object of token ids and biases") {
		return nil
	}
	biases := map[int32]float64{}
	v.each(maxLogitBiases, func(key, bias gjson.Result) {
		id, err := strconv.ParseInt(key.Str, 10, 32)
		if err != nil {
			v.fail("has the key %s, which is not a token id", excerpt(key.Raw))
		} else if bias.Type != gjson.Number {
			v.fail("has the bias %s, which is not a number", excerpt(bias.Raw))
		}
		biases[int32(id)] = bias.Num
	})
	return biases
}

// refuseUnsupported fails a request with a field of OpenAI's or vLLM's that
// would change the answer, unless its value asks for nothing.
func refuseUnsupported(body object) {
	for _, f := range []struct{ field, neutral, why string }{
		{"audio", "", "Belay generates only text"},
		{"bad_words", "[]", "use logit_bias"},
		{"chat_template", "", "a request cannot supply a template; start the server with --chat-template"},
		{"documents", "[]", "pass them in chat_template_kwargs"},
		{"function_call", `"none"`, "use tool_choice"},
		{"functions", "[]", "use tools"},
		{"guided_grammar", "", "use a JSON schema, a regex or a list of choices"},
		{"guided_whitespace_pattern", "", "the white space in JSON is bounded already"},
		{"kv_transfer_params", "{}", "Belay has no disaggregated prefill"},
		{"logits_processors", "[]", "Belay runs no code from a request"},
		{"mm_processor_kwargs", "{}", "Belay reads only text"},
		{"modalities", `["text"]`, "Belay generates only text"},
		{"priority", "0", "requests are served in order of arrival"},
		{"prompt_embeds", "", "send text or token ids"},
		{"structural_tag", "", "use a JSON schema, a regex or a list of choices"},
		{"suffix", `""`, "write the model's fill-in-the-middle tokens into the prompt"},
		{"thinking_token_budget", "", "max_tokens bounds the thinking and the answer together"},
		{"truncate_prompt_tokens", "", "Belay never drops input; shorten the prompt"},
		{"use_beam_search", "false", "Belay has no beam search"},
		{"vllm_xargs", "{}", "Belay has no custom sampling arguments"},
		{"web_search_options", "", "Belay has no built-in tools"},
	} {
		if v := body.get(f.field); v.present() && string(pretty.Ugly([]byte(v.Raw))) != f.neutral {
			v.fail("is not supported: %s", f.why)
		}
	}
}
