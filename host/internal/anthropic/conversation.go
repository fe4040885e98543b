package anthropic

import (
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/httpapi"
	"github.com/belay-engine/belay/host/internal/turn"
)

// billingHeader begins a system block that Claude Code writes for Anthropic's servers.
// It differs between requests, so in a prompt it would defeat the prefix cache.
const billingHeader = "x-anthropic-billing-header"

// conversation gathers the messages, which are yet to be arranged, and their changes to the tools.
type conversation struct {
	messages []turn.Message
	tools    *toolset
	// prefilled means that the last message is the start of the reply.
	prefilled bool
}

func (c *conversation) decode(body httpapi.Object) {
	c.addSystem(body.Get("system"))
	for _, item := range body.Get("messages").List(httpapi.MaxItems) {
		message := item.Object()
		content := message.Get("content")
		if !content.Present() {
			content.MustBe("a string or an array of blocks")
		}
		switch role := message.Get("role"); role.Str {
		case turn.System:
			c.addSystem(content)
		case turn.User:
			c.addUser(content)
		case turn.Assistant:
			c.addAssistant(content)
		default:
			role.MustBe("user, assistant or system")
		}
		if len(c.messages) > httpapi.MaxItems {
			message.Fail("passes the limit of %d messages and tool results", httpapi.MaxItems)
			return
		}
	}
	if !slices.ContainsFunc(c.messages, func(m turn.Message) bool { return m.Role != turn.System }) {
		body.Get("messages").MustBe("an array with at least one message of the user's")
		return
	}
	last := c.messages[len(c.messages)-1]
	c.prefilled = last.Role == turn.Assistant && len(last.Calls) == 0 && len(last.Content) > 0
}

// blocks returns the texts of some content, and its images if it may have any. It passes
// each other block to take, which reports whether that kind may stand there.
func blocks(content httpapi.Value, images bool, take func(kind string, block httpapi.Object) bool) (parts []turn.Part) {
	if !content.IsArray() {
		if content.Is(content.Type == gjson.String, "a string or an array of blocks") {
			parts = []turn.Part{{Text: content.Str}}
		}
		return parts
	}
	for _, item := range content.List(httpapi.MaxItems) {
		block := item.Object()
		switch kind := block.Get("type"); {
		case kind.Str == "text":
			if block.Get("text").Type != gjson.String {
				block.Get("text").MustBe("a string")
			}
			parts = append(parts, turn.Part{Text: block.Get("text").Str})
		case kind.Str == "image" && images:
			parts = append(parts, turn.Part{Image: decodeImage(block.Get("source"))})
		case kind.Str == "document":
			kind.Fail("is %s, which is not supported: Belay reads only text and images", kind.Raw)
		case !take(kind.Str, block):
			kind.MustBe(`"text", or another kind of block that Belay reads in this place`)
		}
	}
	return parts
}

func decodeImage(field httpapi.Value) *host.Image {
	source := field.Object()
	kind, key, prefix := source.Get("type"), "url", ""
	if kind.Str == "base64" {
		key, prefix = "data", "data:;base64," // The bytes themselves say what media_type does.
	} else if kind.Str != "url" {
		kind.MustBe(`"base64" or "url"`)
	}
	if source.Get(key).Str == "" {
		source.Get(key).MustBe("a string that is not empty")
	}
	return &host.Image{URL: prefix + source.Get(key).Str}
}

func (c *conversation) addSystem(content httpapi.Value) {
	parts := blocks(content, false, func(kind string, block httpapi.Object) bool {
		if kind != "tool_addition" && kind != "tool_removal" {
			return false
		}
		c.tools.change(block.Get("tool").Object(), kind == "tool_addition")
		return true
	})
	parts = slices.DeleteFunc(parts, func(p turn.Part) bool {
		return p.Text == "" || strings.HasPrefix(p.Text, billingHeader) && !strings.Contains(strings.TrimSpace(p.Text), "\n")
	})
	if len(parts) > 0 {
		c.messages = append(c.messages, turn.Message{Role: turn.System, Content: parts})
	}
}

// addUser puts the results of tools first, where templates want them.
func (c *conversation) addUser(content httpapi.Value) {
	before := len(c.messages)
	parts := blocks(content, true, func(kind string, block httpapi.Object) bool {
		if kind == "tool_result" {
			c.addResult(block)
		}
		return kind == "tool_result"
	})
	if len(parts) > 0 || len(c.messages) == before {
		c.messages = append(c.messages, turn.Message{Role: turn.User, Content: parts})
	}
}

func (c *conversation) addResult(result httpapi.Object) {
	var found []turn.Part
	parts := blocks(result.Get("content"), true, func(kind string, block httpapi.Object) bool {
		if kind != "tool_reference" {
			return false
		}
		name := decodeName(block.Get("tool_name"))
		c.tools.load(name)
		found = append(found, turn.Part{Text: name})
		return true
	})
	var mark []turn.Part
	if result.Get("is_error").Boolean(false) {
		mark = []turn.Part{{Text: "Error:"}} // Templates have no field for it.
	}
	c.messages = append(c.messages, turn.Message{Role: turn.ToolResult, CallID: result.Get("tool_use_id").Text(), Content: slices.Concat(mark, parts, found)})
}

func (c *conversation) addAssistant(content httpapi.Value) {
	m := turn.Message{Role: turn.Assistant}
	var thoughts []string
	m.Content = blocks(content, false, func(kind string, block httpapi.Object) bool {
		switch kind {
		case "thinking":
			text := block.Get("thinking").Text()
			if text == "" {
				text = omittedThinking(block.Get("signature").Text())
			}
			thoughts = append(thoughts, text)
		case "redacted_thinking": // Only Anthropic can read it.
		case "tool_use":
			m.Calls = append(m.Calls, turn.Call{ID: block.Get("id").Text(), Name: decodeName(block.Get("name")), Arguments: block.Get("input").EmbeddedObject().Raw})
		default:
			return false
		}
		return true
	})
	if len(m.Calls) > httpapi.MaxTools {
		content.Fail("has more than %d calls, which is the limit", httpapi.MaxTools)
	}
	m.Reasoning = strings.Join(thoughts, "\n")
	m.Content = slices.DeleteFunc(m.Content, turn.IsEmpty)
	if m.Reasoning != "" || len(m.Content)+len(m.Calls) > 0 {
		c.messages = append(c.messages, m)
	}
}
