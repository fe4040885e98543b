package turn

import (
	"context"
	"slices"
	"strings"

	"github.com/belay-engine/belay/host"
)

// maxCustomRoles bounds the different roles of a conversation, beside those that every template knows.
const maxCustomRoles = 64

// checkRolesShow fails if the template leaves out the messages of a custom role, as many do in silence.
func (m *Model) checkRolesShow(ctx context.Context, chat host.Chat) error {
	const content = "probe of a role"
	checked := []string{System, User, Assistant, ToolResult}
	limit := len(checked) + maxCustomRoles
	for i, message := range chat.Messages {
		if slices.Contains(checked, message.Role) {
			continue
		}
		if checked = append(checked, message.Role); len(checked) > limit {
			return refuse("messages", "has more than %d custom roles, which is the limit", maxCustomRoles)
		}
		text, err := render(ctx, m.engine, host.Chat{
			Messages: []host.Message{{Role: User, Content: "?"}, {Role: message.Role, Content: content}}, TemplateArgs: chat.TemplateArgs,
		})
		if err != nil {
			return err
		}
		if text != "" && !strings.Contains(text, content) {
			return refuse("messages", "has the role %.80q in message %d, but the chat template does not show such messages to the model", message.Role, i)
		}
	}
	return nil
}
