package openai

import "github.com/belay-engine/belay/host/internal/httpapi"

// invoke serves SageMaker's route, whose body is that of either completion route.
func (a *api) invoke(x *httpapi.Exchange) error {
	var chat chatRequest
	var text textRequest
	var isChat bool
	if err := x.ReadRequest(httpapi.BodyLimit{Bytes: httpapi.MaxBodyBytes, Values: httpapi.MaxChatValues}, func(body httpapi.Object) {
		switch isChat = body.Get("messages").Present(); {
		case isChat:
			chat.decode(body)
		case body.Get("prompt").Present():
			a.decodeText(body, &text)
		default:
			body.Fail("has neither messages nor a prompt")
		}
	}); err != nil {
		return err
	}
	if isChat {
		return a.answerChat(x, &chat)
	}
	return a.answerText(x, &text)
}
