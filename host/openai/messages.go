package openai

import (
	"cmp"
	"encoding/json"

	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/httpapi"
	"github.com/belay-engine/belay/host/internal/turn"
)

// decodeConversation reads the fields that reach the chat template.
func decodeConversation(body httpapi.Object) turn.Conversation {
	generationPrompt := body.Get("add_generation_prompt")
	chat := turn.Conversation{
		TemplateArgs:         decodeTemplateArgs(body.Get("chat_template_kwargs").Object()),
		ReasoningEffort:      body.Get("reasoning_effort").Name(httpapi.MaxNameBytes),
		NoGenerationPrompt:   !generationPrompt.Boolean(true),
		ContinueFinalMessage: body.Get("continue_final_message").Boolean(false),
		AddSpecialTokens:     body.Get("add_special_tokens").Boolean(false),
	}
	if chat.ContinueFinalMessage {
		generationPrompt.Is(chat.NoGenerationPrompt, "false when continue_final_message is true")
	}
	for _, item := range body.Get("messages").List(httpapi.MaxItems) {
		chat.Messages = append(chat.Messages, decodeMessage(item.Object()))
	}
	if len(chat.Messages) == 0 {
		body.Get("messages").MustBe("an array of at least one message")
	}
	chat.Tools = decodeTools(body.Get("tools"))
	return chat
}

func decodeTemplateArgs(kwargs httpapi.Object) turn.TemplateArgs {
	if len(kwargs.Raw) > maxTemplateBytes {
		kwargs.Fail("is larger than %d MiB, which is the limit", maxTemplateBytes>>20)
	}
	args := turn.TemplateArgs{}
	for key, member := range kwargs.Members {
		if member.Type != gjson.Null {
			args[key] = json.RawMessage(member.Raw)
		}
	}
	return args
}

func decodeMessage(m httpapi.Object) turn.Message {
	message := turn.Message{Role: m.Get("role").Name(httpapi.MaxNameBytes), Content: decodeContent(m.Get("content")), Name: m.Get("name").Text()}
	switch message.Role {
	case "":
		m.Get("role").MustBe("a role, such as system, user, assistant or tool")
	case "developer":
		message.Role = turn.System // Most templates would drop it in silence.
	case turn.ToolResult:
		message.CallID = m.Get("tool_call_id").Text()
	case turn.Assistant:
		message.Reasoning = cmp.Or(m.Get("reasoning").Text(), m.Get("reasoning_content").Text())
		for _, call := range m.Get("tool_calls").List(httpapi.MaxTools) {
			message.Calls = append(message.Calls, decodePastCall(call.Object()))
		}
		if legacy := m.Get("function_call"); legacy.Present() {
			legacy.Fail("is not supported: use tool_calls")
		}
	}
	return message
}

func decodeContent(v httpapi.Value) (parts []turn.Part) {
	if !v.IsArray() {
		v.Is(v.Type == gjson.String, "a string or an array of content parts")
		return []turn.Part{{Text: v.Str}}
	}
	for _, item := range v.List(httpapi.MaxItems) {
		parts = append(parts, decodePart(item))
	}
	return parts
}

func decodePart(item httpapi.Value) turn.Part {
	if item.Type == gjson.String {
		return turn.Part{Text: item.Str}
	}
	part := item.Object()
	text := part.Get("text")
	switch kind := part.Get("type"); kind.Str {
	case "text", "input_text", "output_text":
	case "refusal":
		text = part.Get("refusal")
	case "image_url", "input_image":
		return turn.Part{Image: decodeImage(part)}
	default:
		kind.MustBe(`"text", "image_url" or "input_image": Belay reads no audio, video, files or embeddings`)
	}
	if text.Type != gjson.String {
		text.MustBe("a string")
	}
	return turn.Part{Text: text.Str}
}

// decodeImage takes the URL bare, as the Responses API has it, or in an object, as a chat has.
func decodeImage(part httpapi.Object) *host.Image {
	if file := part.Get("file_id"); file.Present() {
		file.Fail("is not supported: Belay stores no files. Send the image as a data URL")
	}
	url := part.Get("image_url")
	if url.IsObject() {
		url = url.Object().Get("url")
	}
	if url.Str == "" {
		url.MustBe("the URL of an image")
	}
	return &host.Image{URL: url.Str}
}

func decodePastCall(o httpapi.Object) turn.Call {
	id, function := o.Get("id").Text(), o.Get("function").Object()
	return turn.Call{ID: id, Name: decodeFunctionName(function), Arguments: function.Get("arguments").CallArguments()}
}
