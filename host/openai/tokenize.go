package openai

import (
	"math"
	"net/http"

	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/budget"
)

type tokenized struct {
	Count       int     `json:"count"`
	MaxModelLen int     `json:"max_model_len"`
	Tokens      []int32 `json:"tokens"`
	// TokenStrs is a list of strings, or null.
	TokenStrs any `json:"token_strs"`
}

func (a *api) tokenize(x *exchange) error {
	var prompt host.Prompt
	var withText bool
	if err := a.readRequest(x, bodyLimit{maxTokenizeBytes, maxChatValues}, func(body object) {
		prompt, withText = decodeTokenize(body, a.templateArgs), body.get("return_token_strs").boolean(false)
	}); err != nil {
		return err
	}
	tokens, err := a.engine.TokenizeContext(x.r.Context(), prompt)
	if err != nil {
		return err
	}
	if err := x.account.Hold(4*int64(cap(tokens)), "its tokens"); err != nil {
		return err
	}
	response := tokenized{Count: len(tokens), MaxModelLen: a.engine.Info().Config.MaxModelLen, Tokens: tokens}
	if tokens == nil {
		response.Tokens = []int32{}
	}
	if withText {
		response.TokenStrs = listOf(tokens, vocabulary{engine: a.engine}.name)
	}
	return x.respond(http.StatusOK, response)
}

func decodeTokenize(body object, defaults templateArgs) host.Prompt {
	refuseUnsupported(body)
	prompt := body.get("prompt")
	if body.get("messages").present() {
		prompt.is(false, "absent when there are messages")
		chat, _ := decodeConversation(body, defaults)
		return chat
	}
	if prompt.Type != gjson.String {
		prompt.mustBe("a string, unless there are messages")
	}
	return textPrompt(prompt.Str, body.get("add_special_tokens").boolean(true))
}

func (a *api) detokenize(x *exchange) error {
	var tokens []int32
	var size int
	if err := a.readRequest(x, bodyLimit{maxBodyBytes, math.MaxInt}, func(body object) {
		field := body.get("tokens")
		if !field.present() {
			field.mustBe("an array of token ids")
		}
		tokens = field.tokens(maxDetokenizeTokens)
		size = a.textBytes(tokens)
	}); err != nil {
		return err
	}
	if err := x.holdText(size); err != nil {
		return err
	}
	turn, err := x.account.Turn(x.r.Context(), budget.TextCost(len(tokens)+size/8))
	if err != nil {
		return err
	}
	defer turn.End()
	text, err := a.engine.Detokenize(tokens)
	turn.End() // The response waits for the client.
	if err != nil {
		return err
	}
	return x.respond(http.StatusOK, map[string]string{"prompt": text})
}

// textBytes returns about the size of the text of tokens.
func (a *api) textBytes(tokens []int32) (n int) {
	for _, token := range tokens {
		n += len(a.engine.TokenBytes(token))
	}
	return n
}

// holdText counts a text that is made from tokens for the response. It is in memory
// as a string and in JSON, where a control character takes six bytes, until it is read.
func (x *exchange) holdText(bytes int) error { return x.account.Hold(8*int64(bytes), "its text") }
