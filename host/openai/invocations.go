package openai

import (
	"slices"

	"github.com/belay-engine/belay/host/internal/httpapi"
)

// invoke serves SageMaker's route, whose body is that of a completion or a pooling route.
func (a *api) invoke(x *httpapi.Exchange) error {
	var answer func() error
	if err := x.ReadRequest(httpapi.BodyLimit{Bytes: httpapi.MaxBodyBytes, Values: httpapi.MaxChatValues}, func(body httpapi.Object) {
		switch has := func(key string) bool { return body.Get(key).Present() }; {
		case has("messages") && a.Engine.Info().Config.Pooling == "":
			var r chatRequest
			r.decode(body)
			answer = func() error { return a.answerChat(x, &r) }
		case has("prompt"):
			var r textRequest
			a.decodeText(body, &r)
			answer = func() error { return a.answerText(x, &r) }
		case has("input"), has("messages"):
			var r embeddingRequest
			r.decode(body)
			answer = func() error { return a.answerEmbedding(x, &r) }
		case has("query"):
			var r rerankRequest
			a.decodeRerank(body, &r)
			answer = func() error { return answerRerank(x, &r) }
		case slices.ContainsFunc(queryFields(), has):
			var r scoreRequest
			a.decodeScore(body, &r)
			answer = func() error { return answerScore(x, &r) }
		default:
			body.Fail("has neither messages nor a prompt, nor an input, a query or queries")
		}
	}); err != nil {
		return err
	}
	return answer()
}
