package turn

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/belay-engine/belay/host"
)

const (
	// probeTools is a tool whose name no template prints by itself.
	probeTools = `[{"type":"function","function":{"name":"probe","description":"A probe.",` +
		`"parameters":{"type":"object","properties":{"depth":{"type":"integer","description":"How deep."}},"required":["depth"]}}}]`
	// probeText has a second space, which no template writes by itself.
	probeText = `{"depth":  1}`
)

// habits is what a chat template shows of itself in small conversations.
type habits struct {
	// text is all that it made of them. Signatures are looked for in it.
	text      string
	arguments argumentForm
	// shortIDs means that it refuses a call's id unless that has nine characters.
	shortIDs bool
	// hidesCalls means that it prints nothing of past calls.
	hidesCalls bool
	// ownSwitch means that the variable thinking does what enable_thinking does elsewhere.
	ownSwitch bool
}

// probe learns a template's habits. render returns "" if the template fails.
func probe(render func(host.Chat) string) (h habits) {
	question := host.Message{Role: User, Content: "?"}
	withCall := func(id, arguments string) string {
		return render(host.Chat{Tools: json.RawMessage(probeTools), Messages: []host.Message{
			question,
			{Role: Assistant, Extra: fmt.Appendf(nil, `{"reasoning_content":"Hm.","tool_calls":`+
				`[{"id":%q,"type":"function","function":{"name":"probe","arguments":%s}}]}`, id, arguments)},
			{Role: ToolResult, Content: "!", Extra: fmt.Appendf(nil, `{"tool_call_id":%q}`, id)},
		}})
	}
	const id = "123456789"
	arguments, asText := `{"depth":1}`, `"`+escape(probeText)+`"`
	h.text = withCall(id, arguments)
	if text := withCall(id, asText); strings.Contains(text, probeText) {
		if h.arguments = eitherArguments; h.text == "" || strings.Contains(h.text, "{'depth': 1}") {
			h.text, h.arguments, arguments = text, textArguments, asText
		}
	}
	h.hidesCalls = h.text != "" && h.text == withCall(id, strings.Replace(arguments, "1", "2", 1))
	h.shortIDs = h.text != "" && withCall("call_"+id, arguments) == ""

	with := func(args string) string {
		return render(host.Chat{Messages: []host.Message{question}, TemplateArgs: json.RawMessage(args)})
	}
	on, off, ownOn, ownOff := with(`{"enable_thinking":true}`), with(`{"enable_thinking":false}`), with(`{"thinking":true}`), with(`{"thinking":false}`)
	h.text += on + off + ownOn
	h.ownSwitch = on == off && ownOn != ownOff

	// Some templates know of reasoning only in that they cut it from past replies.
	past := render(host.Chat{Messages: []host.Message{question, {Role: Assistant, Content: "<think>Hm.</think>So."}, question}})
	if strings.Contains(past, "So.") && !strings.Contains(past, "Hm.") {
		h.text += "</think>"
	}
	return h
}

// probeEngine learns the habits of an engine's template.
func probeEngine(engine *host.Engine) habits {
	return probe(func(chat host.Chat) string {
		text, _ := render(context.Background(), engine, chat) // With no deadline and no budget, there is no error.
		return text
	})
}
