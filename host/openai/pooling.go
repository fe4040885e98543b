package openai

import (
	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/httpapi"
)

// readPooling reads the body of a request to embed or score.
func readPooling(x *httpapi.Exchange, decode func(httpapi.Object)) error {
	return x.ReadRequest(httpapi.BodyLimit{Bytes: httpapi.MaxBodyBytes, Values: httpapi.MaxChatValues}, decode)
}

// decodePoolParams reads the fields that embedding, scoring and reranking share.
func decodePoolParams(body httpapi.Object) host.PoolParams {
	const ownPrefix = "use prompt_name, or put the model's prefix or instruction into the text"
	refuseFields(body, []unsupportedField{
		{"chat_template", "", noRequestTemplate},
		{"mm_processor_kwargs", "{}", "start the server with --mm-processor-kwargs"},
		{"stream", "false", "the response comes whole"},

		// These are other servers'.
		{"input_type", "", ownPrefix},
		{"instruction", `""`, ownPrefix},
		{"late_chunking", "false", "each text is embedded alone"},
		{"raw_scores", "false", "set use_activation to false"},
		{"task", "", ownPrefix},
		{"truncate", "false", "use truncate_prompt_tokens"},
	})
	dimensions := body.Get("dimensions")
	p := host.PoolParams{
		Dimensions: httpapi.Or(dimensions.Integer(), 0),
		Priority:   httpapi.Or(body.Get("priority").Int64(), 0),
		CacheSalt:  body.Get("cache_salt").Name(maxSaltBytes),
		PromptName: body.Get("prompt_name").Name(httpapi.MaxNameBytes),
	}
	dimensions.Is(p.Dimensions >= 1, "at least 1")
	p.Truncate, _ = decodeTruncation(body)
	if side := body.Get("truncation_side"); side.Present() {
		p.TruncateLeft = new(side.Str == "left")
	}

	// The first is vLLM's name, the last Jina's, and the others are vLLM's former ones.
	var first string
	for _, key := range []string{"use_activation", "normalize", "activation", "softmax", "normalized"} {
		switch field := body.Get(key); {
		case !field.Present():
		case p.Activate == nil:
			first, p.Activate = key, new(field.Boolean(false))
		case field.Boolean(false) != *p.Activate:
			field.Fail("contradicts %s, which means the same", first)
		}
	}
	return p
}

// pooledList is the response of /v1/embeddings or /v1/score.
type pooledList[T any] struct {
	ID      string          `json:"id"`
	Object  string          `json:"object"`
	Created int64           `json:"created"`
	Model   string          `json:"model"`
	Data    httpapi.List[T] `json:"data"`
	Usage   poolUsage       `json:"usage"`
}

type poolUsage struct {
	PromptTokens int `json:"prompt_tokens"`
	TotalTokens  int `json:"total_tokens"`
}

func newPoolUsage(x *httpapi.Exchange) poolUsage { return poolUsage{x.Usage.Prompt, x.Usage.Prompt} }

// newPooledList returns a response of n items, which are made as they are written.
func newPooledList[T any](x *httpapi.Exchange, idPrefix string, n int, item func(i int) T) pooledList[T] {
	return pooledList[T]{
		ID: idPrefix + x.ID, Object: "list", Created: x.Began.Unix(), Model: x.Model,
		Data: httpapi.ListOf(indices(n), item), Usage: newPoolUsage(x),
	}
}

func indices(n int) []int {
	list := make([]int, n)
	for i := range list {
		list[i] = i
	}
	return list
}
