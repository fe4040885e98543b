package openai

import (
	"cmp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host/internal/httpapi"
	"github.com/belay-engine/belay/host/internal/turn"
)

// responseInput is the fields of a request that make its conversation. They are decoded
// in a turn of their own, since a small body can name a long stored conversation.
type responseInput struct {
	body  httpapi.Object
	items []inputItem
}

// inputItemBytes is the memory of an [inputItem], in two lists that have room to grow.
const inputItemBytes = 512

// inputItem is an item of a conversation, and the field that stands for it in errors.
type inputItem struct {
	field httpapi.Value
	// text is the item's JSON. Until a reference is resolved it is "".
	text, reference string
	// stored means that text is the store's, and no part of the body.
	stored bool
}

func newResponseInput(body httpapi.Object) responseInput {
	in, field := responseInput{body: body}, body.Get("input")
	body.Get("instructions").Text()
	body.Get("previous_response_id").Text()
	switch {
	case field.Type == gjson.String:
		in.items = []inputItem{{field: field, text: `{"role":"user","content":` + field.Raw + `}`}}
	case field.IsArray():
		for _, value := range field.List(httpapi.MaxItems) {
			item := value.Object()
			if kind := item.Get("type"); kind.Str == "item_reference" || !kind.Present() && !item.Get("role").Present() && item.Get("id").Present() {
				in.items = append(in.items, inputItem{field: value, reference: item.Get("id").Text()})
			} else {
				in.items = append(in.items, inputItem{field: value, text: value.Raw})
			}
		}
	case field.Present() || !body.Get("previous_response_id").Present():
		field.MustBe("a string or an array of items")
	}
	return in
}

// resolve returns the previous response's conversation, and its items followed by the input's.
func (in responseInput) resolve(store *responseStore) (previous *link, items []inputItem, err error) {
	if field := in.body.Get("previous_response_id"); field.Str != "" {
		entry := store.get(field.Str)
		if entry == nil {
			return nil, nil, notStored(field.Path, "response", field.Str)
		}
		previous = entry.conversation
		for _, text := range previous.all() {
			items = append(items, inputItem{field: field, text: text, stored: true})
		}
	}
	for _, item := range in.items {
		if item.text == "" {
			if item.text, item.stored = store.output(item.reference); !item.stored {
				return nil, nil, notStored(item.field.Path, "item", item.reference)
			}
		}
		items = append(items, item)
	}
	return previous, items, nil
}

// decode gives c a message for the instructions, and one for each item.
func (in responseInput) decode(items []inputItem, c *turn.Conversation) error {
	if text := in.body.Get("instructions").Str; text != "" {
		c.Messages = []turn.Message{{Role: turn.System, Content: []turn.Part{{Text: text}}}}
	}
	for _, item := range items {
		value := item.field
		if item.stored || !value.IsObject() {
			value = value.Parse(item.text)
		}
		o := value.Object()
		m := decodeItem(o)
		if err := o.Err(); err != nil {
			return err
		}
		// As in vLLM, a client has the model go on with a message by sending it unfinished.
		status := o.Get("status").Str
		c.ContinueFinalMessage = !item.stored && m.Role == turn.Assistant && len(m.Content) > 0 && (status == inProgress || status == incomplete)
		c.Messages = append(c.Messages, m)
	}
	if c.NoGenerationPrompt = c.ContinueFinalMessage; len(c.Messages) == 0 {
		in.body.Get("input").MustBe("a string or an array of at least one item")
	}
	return in.body.Err()
}

// dropEarlierReasoning clears the reasoning that precedes the last user's message.
func dropEarlierReasoning(messages []turn.Message) {
	earlier := false
	for i, m := range slices.Backward(messages) {
		if earlier = earlier || m.Role == turn.User; earlier {
			messages[i].Reasoning = ""
		}
	}
}

func decodeItem(item httpapi.Object) (m turn.Message) {
	switch kind := item.Get("type"); cmp.Or(kind.Text(), "message") {
	case "message":
		switch m.Role = item.Get("role").Str; m.Role {
		case turn.System, turn.User, turn.Assistant:
		case "developer":
			m.Role = turn.System
		default:
			item.Get("role").MustBe("system, developer, user or assistant")
		}
		m.Content = decodeContent(item.Get("content"))
	case "reasoning":
		m = turn.Message{Role: turn.Assistant, Reasoning: cmp.Or(joinTexts(item.Get("content")), joinTexts(item.Get("summary")))}
		if sealed := item.Get("encrypted_content"); m.Reasoning == "" && sealed.Text() != "" {
			sealed.Fail("is not supported: only the server that wrote it can read it. Leave the item out")
		}
	case "function_call":
		call := turn.Call{ID: item.Get("call_id").Text(), Name: decodeFlatName(item), Arguments: item.Get("arguments").CallArguments()}
		m = turn.Message{Role: turn.Assistant, Calls: []turn.Call{call}}
	case "function_call_output":
		m = turn.Message{Role: turn.ToolResult, CallID: item.Get("call_id").Text(), Content: decodeContent(item.Get("output"))}
	default:
		kind.MustBe(`"message", "reasoning", "function_call", "function_call_output" or "item_reference"`)
	}
	return m
}

func joinTexts(parts httpapi.Value) string {
	var texts []string
	for _, part := range parts.List(httpapi.MaxItems) {
		texts = append(texts, part.Object().Get("text").Text())
	}
	return strings.Join(texts, "\n")
}
