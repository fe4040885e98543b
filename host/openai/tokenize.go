package openai

import (
	"net/http"

	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
)

type tokenized struct {
	Count       int      `json:"count"`
	MaxModelLen int      `json:"max_model_len"`
	Tokens      []int32  `json:"tokens"`
	TokenStrs   []string `json:"token_strs"`
}

func (a *api) tokenize(x *exchange) error {
	body, err := a.readRequest(x, maxTokenizeBytes)
	if err != nil {
		return err
	}
	prompt, withText := decodeTokenize(body, a.templateArgs), body.get("return_token_strs").boolean(false)
	if err := body.err(); err != nil {
		return err
	}
	tokens, err := a.engine.Tokenize(prompt)
	if err != nil {
		return err
	}
	response := tokenized{Count: len(tokens), MaxModelLen: a.engine.Info().Config.MaxModelLen, Tokens: append([]int32{}, tokens...)}
	if withText {
		response.TokenStrs = make([]string, len(tokens))
		for i, token := range tokens {
			response.TokenStrs[i] = vocabulary{engine: a.engine}.name(token)
		}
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
	body, err := a.readRequest(x, maxBodyBytes)
	if err != nil {
		return err
	}
	field := body.get("tokens")
	if !field.present() {
		field.mustBe("an array of token ids")
	}
	tokens := field.tokens(maxDetokenizeTokens)
	if err := body.err(); err != nil {
		return err
	}
	text, err := a.engine.Detokenize(tokens)
	if err != nil {
		return err
	}
	return x.respond(http.StatusOK, map[string]string{"prompt": text})
}
