package chat

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/ardanlabs/jinja"
)

// continueMarker follows the final message through the template, to show where
// to cut. If its space is lost, the template trims messages.
const continueMarker = "CONTINUE_FINAL_MESSAGE_TAG "

// conversation is an Input as template values.
type conversation struct {
	messages, tools, kwargs value
	addGenerationPrompt     bool
	finalText               string // of the message to continue
}

func readConversation(in Input) (*conversation, error) {
	if in.AddGenerationPrompt && in.ContinueFinalMessage {
		return nil, errors.New("add_generation_prompt and continue_final_message exclude each other; set only one")
	}
	c := &conversation{addGenerationPrompt: in.AddGenerationPrompt}
	var err error
	if c.messages, err = decodeJSON(in.Messages); err != nil {
		return nil, fmt.Errorf("messages: %w", err)
	}
	if c.tools, err = decodeJSON(in.Tools); err != nil {
		return nil, fmt.Errorf("tools: %w", err)
	}
	if c.kwargs, err = decodeJSON(in.Kwargs); err != nil {
		return nil, fmt.Errorf("chat_template_kwargs: %w", err)
	}
	switch {
	case !isListOfDicts(c.messages) || !c.messages.IsTruthy():
		return nil, errors.New("messages must be an array of at least one object")
	case !isListOfDicts(c.tools) && !c.tools.IsNone():
		return nil, errors.New("tools must be an array of objects")
	case !c.kwargs.IsDict() && !c.kwargs.IsNone():
		return nil, errors.New("chat_template_kwargs must be an object")
	}
	if !c.tools.IsTruthy() {
		c.tools = jinja.None()
	}
	messages := c.messages.AsList().Items
	for _, message := range messages {
		normalizeMessage(message.AsDict())
	}
	if in.ContinueFinalMessage {
		return c, c.markFinalMessage(messages[len(messages)-1].AsDict())
	}
	return c, nil
}

func isListOfDicts(v value) bool {
	return v.IsList() && !slices.ContainsFunc(v.AsList().Items, func(item value) bool { return !item.IsDict() })
}

func normalizeMessage(message *jinja.Dict) {
	maps.DeleteFunc(message.Data, func(_ string, v value) bool { return v.IsNone() })
	message.Keys = slices.DeleteFunc(message.Keys, func(key string) bool { return !message.Has(key) })
	for _, key := range []string{"reasoning_content", "thinking", "reasoning"} {
		if reasoning, ok := message.Get(key); ok {
			if !message.Has("thinking") {
				message.Set("thinking", reasoning)
			}
			message.Set("reasoning_content", reasoning)
			return
		}
	}
}

func (c *conversation) bind(variables map[string]value) {
	variables["documents"] = jinja.None()
	if c.kwargs.IsDict() {
		maps.Copy(variables, c.kwargs.AsDict().Data)
	}
	variables["messages"] = c.messages
	variables["tools"] = c.tools
	variables["add_generation_prompt"] = jinja.NewBool(c.addGenerationPrompt)
}

func (c *conversation) markFinalMessage(message *jinja.Dict) error {
	holder, key := message, "content"
	if content := message.Data[key]; content.IsList() {
		for _, part := range content.AsList().Items {
			if part.IsDict() && part.AsDict().Has("text") {
				holder, key = part.AsDict(), "text"
			}
		}
	}
	if !holder.Data[key].IsString() {
		return errors.New("continue_final_message is set, but the final message has no text to continue")
	}
	c.finalText = holder.Data[key].AsString()
	holder.Set(key, jinja.NewString(c.finalText+continueMarker))
	return nil
}

func (c *conversation) cutAfterFinalMessage(prompt string) (string, error) {
	end := strings.LastIndex(prompt, strings.TrimSpace(continueMarker))
	if end < 0 || !strings.Contains(prompt, strings.TrimFunc(c.finalText, isSpace)) {
		return "", errors.New("continue_final_message is set, but the chat template drops or alters the final message")
	}
	if strings.HasPrefix(prompt[end:], continueMarker) {
		return prompt[:end], nil
	}
	return strings.TrimRightFunc(prompt[:end], isSpace), nil
}

// decodeJSON keeps the order of keys, and integers apart from floats. No data
// is None.
func decodeJSON(data []byte) (value, error) {
	if len(bytes.TrimSpace(data)) == 0 {
		return jinja.None(), nil
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	v, err := decodeValue(decoder, 0)
	if err != nil {
		return v, fmt.Errorf("invalid JSON: %w", err)
	}
	if _, err := decoder.Token(); err != io.EOF {
		return v, errors.New("invalid JSON: more data follows the value")
	}
	return v, nil
}

func decodeValue(decoder *json.Decoder, depth int) (value, error) {
	if depth > maxValueDepth {
		return value{}, fmt.Errorf("nested more than %d deep", maxValueDepth)
	}
	token, err := decoder.Token()
	if err != nil {
		return value{}, err
	}
	var container value
	switch token {
	case json.Delim('['):
		container = jinja.NewList(nil)
	case json.Delim('{'):
		container = jinja.NewDict()
	default:
		if number, ok := token.(json.Number); ok {
			return decodeNumber(number), nil
		}
		return jinja.FromGoValue(token), nil
	}
	for decoder.More() {
		var key json.Token
		if container.IsDict() {
			if key, err = decoder.Token(); err != nil {
				return value{}, err
			}
		}
		item, err := decodeValue(decoder, depth+1)
		if err != nil {
			return value{}, err
		}
		if name, ok := key.(string); ok {
			container.AsDict().Set(name, item)
		} else {
			container.AsList().Append(item)
		}
	}
	_, err = decoder.Token()
	return container, err
}

func decodeNumber(number json.Number) value {
	if strings.ContainsAny(string(number), ".eE") {
		f, _ := number.Float64() // out of range is infinite, as in Python
		return jinja.NewFloat(f)
	}
	if n, err := number.Int64(); err == nil {
		return jinja.NewInt(n)
	}
	return newBigInt(string(number))
}

// newBigInt holds an integer beyond int64, such as a tool schema's maximum of
// 2^64-1. It can only be printed.
func newBigInt(digits string) value { return jinja.NewCallable(digits, nil) }

func isBigInt(v value) bool { return v.IsCallable() && v.AsCallable().Fn == nil }
