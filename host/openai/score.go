package openai

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"

	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/httpapi"
)

// scoreRequest is a request to /v1/score, and most of one to /v1/rerank.
type scoreRequest struct {
	params host.PoolParams
	pairs  []host.Pair
	// field is the client's name for the documents.
	field string
}

func (a *api) score(x *httpapi.Exchange) error {
	var r scoreRequest
	if err := readPooling(x, func(body httpapi.Object) { a.decodeScore(body, &r) }); err != nil {
		return err
	}
	return answerScore(x, &r)
}

// queryFields and documentFields list vLLM's names for the two sides of a score.
func queryFields() []string    { return []string{"queries", "text_1", "data_1"} }
func documentFields() []string { return []string{"documents", "items", "text_2", "data_2"} }

func (a *api) decodeScore(body httpapi.Object, r *scoreRequest) {
	a.decodePairs(body, oneOf(body, queryFields()), oneOf(body, documentFields()), r)
}

// oneOf returns the field that is present under one of its names, or else the first.
func oneOf(body httpapi.Object, names []string) httpapi.Value {
	found := body.Get(names[0])
	for _, name := range names[1:] {
		if field := body.Get(name); !found.Present() && field.Present() {
			found = field
		} else {
			field.Is(false, "absent when there is "+found.Path)
		}
	}
	return found
}

// decodePairs pairs one query with every document, or each of several with its own.
func (a *api) decodePairs(body httpapi.Object, first, second httpapi.Value, r *scoreRequest) {
	refuseFields(body, []unsupportedField{
		{"add_special_tokens", "true", "a pair always has the model's own"},
		{"chat_template_kwargs", "{}", "write the values into --chat-template"},
		{"max_chunks_per_doc", "1", "a document is scored whole"},
		{"rank_fields", `["text"]`, "send each document as one text"},
	})
	// Cohere's clients send a bound that is far beyond a small model's context.
	contextLen := a.Engine.Info().Config.MaxModelLen
	for _, key := range []string{"max_tokens_per_doc", "max_tokens_per_query"} {
		bound := httpapi.Or(body.Get(key).Integer(), 0)
		body.Get(key).Is(bound == 0 || bound >= contextLen, fmt.Sprintf("0 or at least the context's %d tokens: use truncate_prompt_tokens to shorten a pair", contextLen))
	}
	r.params, r.field = decodePoolParams(body), second.Path

	queries, documents := decodeTexts(first), decodeTexts(second)
	if len(queries) != 1 && len(queries) != len(documents) {
		first.Fail("has %d texts, but must have one, or one for each of the %d in %s", len(queries), len(documents), second.Path)
	}
	if body.Err() != nil {
		return
	}
	size := 0
	for i, document := range documents {
		query := queries[i%len(queries)]
		r.pairs, size = append(r.pairs, host.Pair{Query: query, Document: document}), size+len(query)
	}
	if size > maxEchoBytes {
		first.Fail("is read with each document, and so passes the limit of %d MiB", maxEchoBytes>>20)
	}
}

// decodeTexts reads a text or a list of them, each a string or, as Jina and Cohere
// allow, an object with one.
func decodeTexts(v httpapi.Value) (texts []string) {
	items := []httpapi.Value{v}
	if v.IsArray() {
		if items = v.List(maxInputs); len(items) == 0 {
			v.MustBe("at least one text")
		}
	}
	for _, item := range items {
		text := item
		if item.IsObject() {
			object := item.Object()
			text = object.Get("text")
			object.Get("image").Is(false, "absent: Belay scores only text")
		}
		if text.Type != gjson.String {
			text.MustBe("a string")
		}
		texts = append(texts, text.Str)
	}
	return texts
}

type score struct {
	Index  int     `json:"index"`
	Object string  `json:"object"`
	Score  float32 `json:"score"`
}

func answerScore(x *httpapi.Exchange, r *scoreRequest) error {
	scores, err := x.Score(r.field, r.params, r.pairs)
	if err != nil {
		return err
	}
	return x.Respond(http.StatusOK, newPooledList(x, "score-", len(scores), func(i int) score { return score{i, "score", scores[i].Score} }))
}

// rerankRequest is a request to /v1/rerank, in Jina's or Cohere's form.
type rerankRequest struct {
	scoreRequest
	// top is how many results to return, or 0 for all.
	top           int
	withDocuments bool
}

func (a *api) rerank(x *httpapi.Exchange) error {
	var r rerankRequest
	if err := readPooling(x, func(body httpapi.Object) { a.decodeRerank(body, &r) }); err != nil {
		return err
	}
	return answerRerank(x, &r)
}

func (a *api) decodeRerank(body httpapi.Object, r *rerankRequest) {
	query, top := body.Get("query"), oneOf(body, []string{"top_n", "top_k"})
	query.Is(!query.IsArray(), "one text")
	a.decodePairs(body, query, body.Get("documents"), &r.scoreRequest)
	r.top, r.withDocuments = httpapi.Or(top.Integer(), 0), body.Get("return_documents").Boolean(true)
	top.Is(r.top >= 0, "at least 1, or 0 for all")
}

type ranking struct {
	ID      string                       `json:"id"`
	Model   string                       `json:"model"`
	Usage   poolUsage                    `json:"usage"`
	Results httpapi.List[rankedDocument] `json:"results"`
}

type rankedDocument struct {
	Index    int               `json:"index"`
	Document map[string]string `json:"document,omitempty"`
	Score    float32           `json:"relevance_score"`
}

func answerRerank(x *httpapi.Exchange, r *rerankRequest) error {
	scores, err := x.Score(r.field, r.params, r.pairs)
	if err != nil {
		return err
	}
	order := indices(len(scores))
	slices.SortStableFunc(order, func(i, j int) int { return cmp.Compare(scores[j].Score, scores[i].Score) })
	if r.top > 0 {
		order = order[:min(r.top, len(order))]
	}
	return x.Respond(http.StatusOK, ranking{"rerank-" + x.ID, x.Model, newPoolUsage(x), httpapi.ListOf(order, func(i int) rankedDocument {
		result := rankedDocument{Index: i, Score: scores[i].Score}
		if r.withDocuments {
			result.Document = map[string]string{"text": r.pairs[i].Document}
		}
		return result
	})})
}
