package openai

import (
	"encoding/binary"
	"net/http"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/httpapi"
	"github.com/belay-engine/belay/host/internal/turn"
)

// embeddingRequest is a request to /v1/embeddings. It has inputs, or else a conversation.
type embeddingRequest struct {
	params       host.PoolParams
	inputs       []host.Prompt
	conversation turn.Conversation
	base64       bool
}

func (a *api) embed(x *httpapi.Exchange) error {
	var r embeddingRequest
	if err := readPooling(x, r.decode); err != nil {
		return err
	}
	return a.answerEmbedding(x, &r)
}

func (r *embeddingRequest) decode(body httpapi.Object) {
	const float32Only = "a vector's elements are float32"
	refuseFields(body, []unsupportedField{
		{"embed_dtype", `"float32"`, float32Only},
		{"embedding_type", `"float"`, "use encoding_format"},
		{"output_dimension", "", "use dimensions"},
		{"output_dtype", `"float"`, float32Only},
	})
	r.params = decodePoolParams(body)
	format, order := body.Get("encoding_format"), body.Get("endianness")
	r.base64 = format.Str == "base64"
	format.Is(r.base64 || format.Str == "float", `"float" or "base64"`)
	order.Is(order.Str == "native" || order.Str == "little", `"little" or "native"`)

	switch input := body.Get("input"); {
	case body.Get("messages").Present():
		input.Is(false, "absent when there are messages")
		r.conversation = decodeConversation(body)
		r.conversation.NoGenerationPrompt = !body.Get("add_generation_prompt").Boolean(false)
	case input.Equals("[]"):
		input.MustBe("at least one text")
	default:
		r.inputs = decodePrompts(input, maxInputs, body.Get("add_special_tokens").Boolean(true))
	}
}

type embedding struct {
	Index  int    `json:"index"`
	Object string `json:"object"`
	// Embedding is a list of numbers, or their bytes, which JSON spells in base64.
	Embedding any `json:"embedding"`
}

func (a *api) answerEmbedding(x *httpapi.Exchange, r *embeddingRequest) error {
	field := "input"
	if r.inputs == nil {
		chat, err := a.Model.Chat(x.Request.Context(), r.conversation)
		if err != nil {
			return err
		}
		field, r.inputs = "messages", []host.Prompt{chat}
	}
	embeddings, err := x.Embed(field, r.params, r.inputs)
	if err != nil {
		return err
	}
	return x.Respond(http.StatusOK, newPooledList(x, "embd-", len(embeddings), func(i int) embedding {
		e := embedding{Index: i, Object: "embedding", Embedding: embeddings[i].Vector}
		if r.base64 {
			e.Embedding, _ = binary.Append(nil, binary.LittleEndian, embeddings[i].Vector) // Floats have a fixed size.
		}
		return e
	}))
}
