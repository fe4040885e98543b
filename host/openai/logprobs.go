package openai

import (
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/belay-engine/belay/host"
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
	Tokens        []string             `json:"tokens"`
	TokenLogprobs []*float32           `json:"token_logprobs"`
	TopLogprobs   []map[string]float32 `json:"top_logprobs"`
	TextOffset    []int                `json:"text_offset"`

	vocabulary vocabulary
	top        int
	offset     *int // carried from chunk to chunk
}

func (l *textLogprobs) add(token int32, logprob *float32, top map[string]float32) {
	l.Tokens = append(l.Tokens, l.vocabulary.name(token))
	l.TokenLogprobs = append(l.TokenLogprobs, logprob)
	l.TopLogprobs = append(l.TopLogprobs, top)
	l.TextOffset = append(l.TextOffset, *l.offset)
	for _, b := range l.vocabulary.engine.TokenBytes(token) {
		if utf8.RuneStart(b) {
			*l.offset++
		}
	}
}

// addScored keeps the larger value where two tokens have one name:
// lm-evaluation-harness calls a token greedy if it equals the map's largest.
func (l *textLogprobs) addScored(positions []plugin.Logprobs) {
	for _, scores := range positions {
		own := floored(scores.Logprob)
		top := map[string]float32{l.vocabulary.name(scores.Token): own}
		for _, other := range likeliest(scores, l.top) {
			name, logprob := l.vocabulary.name(other.Token), floored(other.Logprob)
			if known, ok := top[name]; !ok || logprob > known {
				top[name] = logprob
			}
		}
		l.add(scores.Token, &own, top)
	}
}

type chatLogprobs struct {
	Content []chatPosition `json:"content"`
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
	content := make([]chatPosition, len(positions))
	for i, scores := range positions {
		content[i] = chatPosition{v.chatLogprob(scores.TokenLogprob), make([]chatLogprob, len(scores.Top))}
		for rank, other := range scores.Top {
			content[i].TopLogprobs[rank] = v.chatLogprob(other)
		}
	}
	return &chatLogprobs{content}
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
func (v vocabulary) promptLogprobs(positions []plugin.Logprobs, top int) []map[int32]rankedLogprob {
	all := make([]map[int32]rankedLogprob, 1, 1+len(positions))
	for _, scores := range positions {
		ranked := map[int32]rankedLogprob{scores.Token: {floored(scores.Logprob), scores.Rank, v.name(scores.Token)}}
		for i, other := range likeliest(scores, top) {
			ranked[other.Token] = rankedLogprob{floored(other.Logprob), i + 1, v.name(other.Token)}
		}
		all = append(all, ranked)
	}
	return all
}
