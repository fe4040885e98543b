package turn

import (
	"context"
	"slices"
	"strings"

	"github.com/belay-engine/belay/host"
)

// Arrange returns the messages of an API that lists the parts of a reply one by one,
// and lets any role follow any other, in an order that the chat template takes.
//
// Neighbouring assistant's messages become one. If the template needs it, so do
// neighbouring user's messages, and all system messages become the first.
func (m *Model) Arrange(messages []Message) (arranged []Message) {
	if !m.anyOrder {
		system := slices.DeleteFunc(slices.Clone(messages), func(m Message) bool { return m.Role != System })
		messages = append(system, slices.DeleteFunc(slices.Clone(messages), func(m Message) bool { return m.Role == System })...)
	}
	for len(messages) > 0 {
		role, n := messages[0].Role, 1
		for joins := role == Assistant || role != ToolResult && !m.anyOrder; joins && n < len(messages) && messages[n].Role == role; {
			n++
		}
		arranged, messages = append(arranged, join(messages[:n])), messages[n:]
	}
	return arranged
}

func join(messages []Message) Message {
	if len(messages) == 1 {
		return messages[0]
	}
	joined := Message{Role: messages[0].Role}
	var thoughts []string
	for _, m := range messages {
		joined.Content, joined.Calls = append(joined.Content, m.Content...), append(joined.Calls, m.Calls...)
		if m.Reasoning != "" {
			thoughts = append(thoughts, m.Reasoning)
		}
	}
	joined.Reasoning = strings.Join(thoughts, "\n")
	return joined
}

// takesAnyOrder reports whether the template shows every message of a conversation whose
// roles repeat, with a system message at its end. Others fail on it, or drop some.
func takesAnyOrder(engine *host.Engine) bool {
	var chat host.Chat
	for _, role := range []string{System, System, User, User, Assistant, User, System} {
		chat.Messages = append(chat.Messages, host.Message{Role: role, Content: "probe"})
	}
	text, _ := render(context.Background(), engine, chat) // With no deadline and no budget, it gives no error.
	return strings.Count(text, "probe") == len(chat.Messages)
}
