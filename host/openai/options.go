package openai

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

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
	// fillContext says that a MaxTokens of 0 means no bound, not the prompt alone.
	fillContext bool
	// echo repeats the prompt, and so needs the body until the response is written.
	echo bool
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
	if !body.get("repetition_penalty").present() && body.get("repeat_penalty").present() {
		o.spellings["repetition_penalty"] = "repeat_penalty"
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
		RepetitionPenalty: cmp.Or(body.get("repetition_penalty").number(), body.get("repeat_penalty").number()),
		FrequencyPenalty:  or(body.get("frequency_penalty").number(), 0),
		PresencePenalty:   or(body.get("presence_penalty").number(), 0),
		LogitBias:         decodeLogitBias(body.get("logit_bias")),
		AllowedTokens:     body.get("allowed_token_ids").tokens(maxAllowedTokens),
		Stop:              decodeStops(body.get("stop")),
		IncludeStop:       body.get("include_stop_str_in_output").boolean(false),
		StopTokens:        body.get("stop_token_ids").tokens(maxStopTokens),
		IgnoreEOS:         body.get("ignore_eos").boolean(false),
		KeepSpecialTokens: !body.get("skip_special_tokens").boolean(true),
		CacheSalt:         body.get("cache_salt").name(maxSaltBytes),
	}
	body.get("n").is(p.N >= 1 && p.N <= maxN, fmt.Sprintf("from 1 to %d", maxN))
	body.get("allowed_token_ids").is(len(p.AllowedTokens) > 0, "a list of at least one token id")
	if seed := body.get("seed").int64(); or(seed, -1) != -1 {
		p.Seed = seed
	}
	return p
}

// decodeMaxTokens reads the bound on the output, under any of its names.
func (o *options) decodeMaxTokens(body object, absent, least int) {
	field := body.get("max_tokens")
	if newer := body.get("max_completion_tokens"); newer.present() {
		field, o.spellings["max_tokens"] = newer, newer.path
	} else if llama := body.get("n_predict"); !field.present() && llama.present() {
		if llama.Num == -1 { // For llama.cpp that is as many as the context holds.
			o.fillContext = true
			return
		}
		field, o.spellings["max_tokens"] = llama, llama.path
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
