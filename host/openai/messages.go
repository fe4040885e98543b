package openai

import (
	"cmp"
	"encoding/json"
	"encoding/json/jsontext"
	jsonv2 "encoding/json/v2"
	"maps"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
)

// templateArgs holds variables for the chat template.
type templateArgs map[string]json.RawMessage

// decodeConversation reads the fields that reach the chat template.
func decodeConversation(body object, defaults templateArgs) (host.Chat, []tool) {
	generationPrompt := body.get("add_generation_prompt")
	chat := host.Chat{
		TemplateArgs:         decodeTemplateArgs(body, defaults),
		NoGenerationPrompt:   !generationPrompt.boolean(true),
		ContinueFinalMessage: body.get("continue_final_message").boolean(false),
		AddSpecialTokens:     body.get("add_special_tokens").boolean(false),
	}
	if chat.ContinueFinalMessage {
		generationPrompt.is(chat.NoGenerationPrompt, "false when continue_final_message is true")
	}
	for _, item := range body.get("messages").list(maxItems) {
		chat.Messages = append(chat.Messages, decodeMessage(item.object()))
	}
	if len(chat.Messages) == 0 {
		body.get("messages").mustBe("an array of at least one message")
	}
	tools := decodeTools(body.get("tools"))
	if len(tools) > 0 {
		chat.Tools = json.RawMessage(body.get("tools").Raw)
	}
	return chat, tools
}

// decodeTemplateArgs lays reasoning_effort over the defaults, and chat_template_kwargs over both.
func decodeTemplateArgs(body object, defaults templateArgs) json.RawMessage {
	kwargs := body.get("chat_template_kwargs").object()
	if len(kwargs.Raw) > maxTemplateBytes {
		kwargs.fail("is larger than %d MiB, which is the limit", maxTemplateBytes>>20)
	}
	args := templateArgs{}
	maps.Copy(args, defaults)
	if effort := body.get("reasoning_effort"); effort.name(maxNameBytes) != "" {
		args["reasoning_effort"] = json.RawMessage(effort.Raw)
		args["enable_thinking"] = strconv.AppendBool(nil, effort.Str != "none")
	}
	for key, member := range kwargs.members {
		if member.Type != gjson.Null {
			args[key] = json.RawMessage(member.Raw)
		}
	}
	if len(args) == 0 {
		return nil
	}
	return kwargs.marshal(args)
}

// messageExtra is what a template may read of a message, besides its role and content.
type messageExtra struct {
	Name             string     `json:"name,omitempty"`
	ToolCallID       string     `json:"tool_call_id,omitempty"`
	ReasoningContent string     `json:"reasoning_content,omitempty"`
	ToolCalls        []pastCall `json:"tool_calls,omitempty"`
}

// pastCall is a tool call as templates expect it, with an object for arguments.
type pastCall struct {
	ID       string `json:"id,omitempty"`
	Type     string `json:"type"`
	Function struct {
		Name      string          `json:"name"`
		Arguments json.RawMessage `json:"arguments"`
	} `json:"function"`
}

func decodeMessage(m object) host.Message {
	message := host.Message{Role: m.get("role").Str, Content: decodeContent(m.get("content"))}
	extra := messageExtra{Name: m.get("name").text()}
	switch message.Role {
	case "system", "user":
	case "developer":
		message.Role = "system" // Most templates would drop it in silence.
	case "tool":
		extra.ToolCallID = m.get("tool_call_id").text()
	case "assistant":
		extra.ReasoningContent = cmp.Or(m.get("reasoning").text(), m.get("reasoning_content").text())
		for _, call := range m.get("tool_calls").list(maxTools) {
			extra.ToolCalls = append(extra.ToolCalls, decodePastCall(call.object()))
		}
		if legacy := m.get("function_call"); legacy.present() {
			legacy.fail("is not supported: use tool_calls")
		}
	default:
		m.get("role").mustBe("system, developer, user, assistant or tool")
	}
	message.Extra = m.marshal(extra)
	return message
}

func decodeContent(v value) string {
	if !v.IsArray() {
		v.is(v.Type == gjson.String, "a string or an array of content parts")
		return v.Str
	}
	var texts []string
	for _, item := range v.list(maxItems) {
		if item.Type == gjson.String {
			texts = append(texts, item.Str)
			continue
		}
		part := item.object()
		kind := part.get("type")
		text := part.get("text")
		switch kind.Str {
		case "text", "input_text", "output_text":
		case "refusal":
			text = part.get("refusal")
		default:
			kind.mustBe(`"text": Belay reads only text`)
		}
		if text.Type != gjson.String {
			text.mustBe("a string")
		}
		texts = append(texts, text.Str)
	}
	return strings.Join(texts, "\n")
}

func decodePastCall(o object) pastCall {
	call := pastCall{ID: o.get("id").text(), Type: "function"}
	function := o.get("function").object()
	call.Function.Name = decodeFunctionName(function)
	call.Function.Arguments = json.RawMessage(cmp.Or(function.get("arguments").embeddedObject().Raw, "{}"))
	return call
}

// embeddedObject reads an object that may come written out in a string. An empty
// string is absent.
func (v value) embeddedObject() value {
	if v.Type == gjson.String {
		text := cmp.Or(strings.TrimSpace(v.Str), "null")
		if err := v.check(text); err != nil {
			v.fail("%v", err)
			text = "null"
		}
		v.Result = gjson.Parse(text)
	}
	if !v.is(v.IsObject(), "a JSON object") {
		v.Result = gjson.Result{}
	}
	return v
}

// marshal returns the JSON of something that was built from v.
func (v value) marshal(built any) json.RawMessage {
	// Escaping HTML would make a text of "<" six times as long.
	data, err := jsonv2.Marshal(built, json.DefaultOptionsV1(), jsontext.EscapeForHTML(false))
	if err != nil {
		v.fail("is not valid: %v", err)
	}
	return data
}
