package openai

import (
	"math"
	"net/http"

	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/budget"
	"github.com/belay-engine/belay/host/internal/httpapi"
	"github.com/belay-engine/belay/host/internal/turn"
)

type tokenized struct {
	Count       int     `json:"count"`
	MaxModelLen int     `json:"max_model_len"`
	Tokens      []int32 `json:"tokens"`
	// TokenStrs is a list of strings, or null.
	TokenStrs any `json:"token_strs"`
}

func (a *api) tokenize(x *httpapi.Exchange) error {
	var prompt host.Prompt
	var conversation turn.Conversation
	var withText bool
	limit := httpapi.BodyLimit{Bytes: maxTokenizeBytes, Values: httpapi.MaxChatValues}
	if a.Engine.Info().MaxImages > 0 {
		limit.Bytes = httpapi.MaxBodyBytes // The engine still bounds the text.
	}
	if err := x.ReadRequest(limit, func(body httpapi.Object) {
		prompt, conversation = decodeTokenize(body)
		withText = body.Get("return_token_strs").Boolean(false)
	}); err != nil {
		return err
	}
	if prompt == nil {
		chat, err := a.Model.Chat(x.Request.Context(), conversation)
		if err != nil {
			return err
		}
		prompt = chat
	}
	tokens, err := a.Engine.TokenizeContext(x.Request.Context(), prompt)
	if err != nil {
		return err
	}
	if err := x.Account.Hold(4*int64(cap(tokens)), "its tokens"); err != nil {
		return err
	}
	response := tokenized{Count: len(tokens), MaxModelLen: a.Engine.Info().Config.MaxModelLen, Tokens: tokens}
	if tokens == nil {
		response.Tokens = []int32{}
	}
	if withText {
		response.TokenStrs = httpapi.ListOf(tokens, vocabulary{engine: a.Engine}.name)
	}
	return x.Respond(http.StatusOK, response)
}

// decodeTokenize returns a prompt, or else a conversation.
func decodeTokenize(body httpapi.Object) (host.Prompt, turn.Conversation) {
	refuseUnsupported(body)
	body.Get("truncate_prompt_tokens").Is(false, "absent: this route returns every token")
	prompt := body.Get("prompt")
	if body.Get("messages").Present() {
		prompt.Is(false, "absent when there are messages")
		return nil, decodeConversation(body)
	}
	if prompt.Type != gjson.String {
		prompt.MustBe("a string, unless there are messages")
	}
	return textPrompt(prompt.Str, body.Get("add_special_tokens").Boolean(true)), turn.Conversation{}
}

func (a *api) detokenize(x *httpapi.Exchange) error {
	var tokens []int32
	var size int
	if err := x.ReadRequest(httpapi.BodyLimit{Bytes: httpapi.MaxBodyBytes, Values: math.MaxInt}, func(body httpapi.Object) {
		field := body.Get("tokens")
		if !field.Present() {
			field.MustBe("an array of token ids")
		}
		tokens = field.Tokens(maxDetokenizeTokens)
		size = a.textBytes(tokens)
	}); err != nil {
		return err
	}
	if err := holdText(x, size); err != nil {
		return err
	}
	work, err := x.Account.Turn(x.Request.Context(), budget.TextCost(len(tokens)+size/8))
	if err != nil {
		return err
	}
	defer work.End()
	text, err := a.Engine.Detokenize(tokens)
	work.End() // The response waits for the client.
	if err != nil {
		return err
	}
	return x.Respond(http.StatusOK, map[string]string{"prompt": text})
}

// textBytes returns about the size of the text of tokens.
func (a *api) textBytes(tokens []int32) (n int) {
	for _, token := range tokens {
		n += len(a.Engine.TokenBytes(token))
	}
	return n
}

// holdText counts a text that is made from tokens for the response. It is in memory
// as a string and in JSON, where a control character takes six bytes, until it is read.
func holdText(x *httpapi.Exchange, bytes int) error {
	return x.Account.Hold(8*int64(bytes), "its text")
}
