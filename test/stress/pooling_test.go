//go:build stress && linux

package stress

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// A pooling model has no streams, so the ordinary client tokenizes one text after another.
func TestTheHeaviestPoolingHarmsNoClient(t *testing.T) {
	const embeddings, rerank, most = "/v1/embeddings", "/v1/rerank", 2048
	s := startServer(t, stepTime, "--runner=pooling")
	s.ordinary = func(t *testing.T) []func() time.Duration {
		return []func() time.Duration{s.watchRoute(t, tokenizeRoute, `{"prompt":"hi"}`)}
	}
	shortest := array(most, each(`"a"`))
	kinds := []kind{
		plain("the most vectors", embeddings, `"input":`+shortest),
		{"vectors that are never read", embeddings, seeded, `"input":` + shortest + `}`, neverReads},
		plain("the most token ids", embeddings, `"input":`+array(most, each(array(240, each("500"))))),
		plain("16 MB of texts to truncate", embeddings, `"truncate_prompt_tokens":8,"truncation_side":"left","input":`+array(16, each(text(" ", largest/16)))),
		plain("16 MB of documents to repeat", rerank, `"query":"a","truncate_prompt_tokens":8,"documents":`+array(most, each(text(`\u0001`, largest/most-4)))),
		plain("the most distinct texts to score", "/v1/score", `"queries":`+array(most, numbered(`"q%d"`))+`,"documents":`+array(most, numbered(`"d%d"`))),
	}
	for _, k := range kinds {
		t.Run(k.name, func(t *testing.T) {
			assert.Less(t, s.endure(t, func(ctx context.Context) string { return s.load(ctx, t, []kind{k}) }), maxGap)
		})
	}
}
