package openai

import (
	"iter"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/httpapi"
	"github.com/belay-engine/belay/plugin"
)

// logprobFloor stands for minus infinity, which JSON lacks.
const logprobFloor = -9999

func floored(logprob float32) float32 {
	if logprob > logprobFloor {
		return logprob
	}
	return logprobFloor
}

func likeliest(scores plugin.Logprobs, top int) []plugin.TokenLogprob {
	return scores.Top[:min(top, len(scores.Top))]
}

// vocabulary names the tokens in a response.
type vocabulary struct {
	engine *host.Engine
	asIDs  bool
}

// name is valid UTF-8, so that names which differ here still differ as JSON keys.
func (v vocabulary) name(token int32) string {
	if v.asIDs {
		return "token_id:" + strconv.Itoa(int(token))
	}
	return strings.ToValidUTF8(string(v.engine.TokenBytes(token)), "\ufffd")
}

// textLogprobs is the logprobs of a text completion: four lists of one length.
type textLogprobs struct {
	Tokens        httpapi.List[string]             `json:"tokens"`
	TokenLogprobs httpapi.List[*float32]           `json:"token_logprobs"`
	TopLogprobs   httpapi.List[map[string]float32] `json:"top_logprobs"`
	TextOffset    httpapi.List[int]                `json:"text_offset"`
}

// textLogprobs lists an output's tokens, after its prompt's with echo. offset counts
// the characters of the tokens so far, and advances as the lists are written.
func (v vocabulary) textLogprobs(out host.Output, echo bool, top int, offset *int) *textLogprobs {
	positions := func(yield func(token int32, scores *plugin.Logprobs) bool) {
		scored := [][]plugin.Logprobs{out.Logprobs}
		if echo {
			if !yield(out.PromptTokens[0], nil) { // Nothing predicts the first token.
				return
			}
			scored = [][]plugin.Logprobs{out.PromptLogprobs, out.Logprobs}
		}
		for _, part := range scored {
			for i := range part {
				if !yield(part[i].Token, &part[i]) {
					return
				}
			}
		}
	}
	return &textLogprobs{
		Tokens: column(positions, func(token int32, _ *plugin.Logprobs) string { return v.name(token) }),
		TokenLogprobs: column(positions, func(_ int32, scores *plugin.Logprobs) *float32 {
			if scores == nil {
				return nil
			}
			return new(floored(scores.Logprob))
		}),
		TopLogprobs: column(positions, func(_ int32, scores *plugin.Logprobs) map[string]float32 { return v.byName(scores, top) }),
		TextOffset: column(positions, func(token int32, _ *plugin.Logprobs) int {
			start := *offset
			for _, b := range v.engine.TokenBytes(token) {
				if utf8.RuneStart(b) {
					*offset++
				}
			}
			return start
		}),
	}
}

func column[T any](positions iter.Seq2[int32, *plugin.Logprobs], cell func(int32, *plugin.Logprobs) T) httpapi.List[T] {
	return func(yield func(T) bool) {
		positions(func(token int32, scores *plugin.Logprobs) bool { return yield(cell(token, scores)) })
	}
}

// byName keeps the larger value where two tokens have one name:
// lm-evaluation-harness calls a token greedy if it equals the map's largest.
func (v vocabulary) byName(scores *plugin.Logprobs, top int) map[string]float32 {
	if scores == nil {
		return nil
	}
	named := map[string]float32{v.name(scores.Token): floored(scores.Logprob)}
	for _, other := range likeliest(*scores, top) {
		name, logprob := v.name(other.Token), floored(other.Logprob)
		if known, ok := named[name]; !ok || logprob > known {
			named[name] = logprob
		}
	}
	return named
}

type chatLogprobs struct {
	Content httpapi.List[chatPosition] `json:"content"`
}

type chatPosition struct {
	chatLogprob
	TopLogprobs []chatLogprob `json:"top_logprobs"`
}

type chatLogprob struct {
	Token   string  `json:"token"`
	Logprob float32 `json:"logprob"`
	Bytes   []int   `json:"bytes"`
}

func (v vocabulary) chatLogprobs(positions []plugin.Logprobs) *chatLogprobs {
	return &chatLogprobs{httpapi.ListOf(positions, func(scores plugin.Logprobs) chatPosition {
		position := chatPosition{v.chatLogprob(scores.TokenLogprob), make([]chatLogprob, len(scores.Top))}
		for rank, other := range scores.Top {
			position.TopLogprobs[rank] = v.chatLogprob(other)
		}
		return position
	})}
}

func (v vocabulary) chatLogprob(t plugin.TokenLogprob) chatLogprob {
	l := chatLogprob{Token: v.name(t.Token), Logprob: floored(t.Logprob), Bytes: []int{}}
	for _, b := range v.engine.TokenBytes(t.Token) {
		l.Bytes = append(l.Bytes, int(b))
	}
	return l
}

// rankedLogprob is an entry of vLLM's prompt_logprobs.
type rankedLogprob struct {
	Logprob      float32 `json:"logprob"`
	Rank         int     `json:"rank"`
	DecodedToken string  `json:"decoded_token"`
}

// promptLogprobs begins with null, for the prompt's first token.
func (v vocabulary) promptLogprobs(positions []plugin.Logprobs, top int) httpapi.List[map[int32]rankedLogprob] {
	rest := httpapi.ListOf(positions, func(scores plugin.Logprobs) map[int32]rankedLogprob {
		ranked := map[int32]rankedLogprob{scores.Token: {floored(scores.Logprob), scores.Rank, v.name(scores.Token)}}
		for i, other := range likeliest(scores, top) {
			ranked[other.Token] = rankedLogprob{floored(other.Logprob), i + 1, v.name(other.Token)}
		}
		return ranked
	})
	return func(yield func(map[int32]rankedLogprob) bool) {
		if yield(nil) {
			rest(yield)
		}
	}
}
