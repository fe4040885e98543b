package chat

import (
	"bytes"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/ardanlabs/jinja"
)

// continueTag follows the final message through the template, to show where to
// cut. If its space is lost, the template trims messages.
const continueTag = "CONTINUE_FINAL_MESSAGE_TAG "

// readConversation returns an Input as the template's variables, with its text
// marked. What it reads adds to the budget.
func (r *renderer) readConversation(in Input) map[string]value {
	var messages []value
	for i, message := range in.Messages {
		messages = append(messages, r.readMessage(message, "message "+strconv.Itoa(i)))
	}
	tools, kwargs := r.decodeJSON(in.Tools, "tools"), r.decodeJSON(in.Kwargs, "chat_template_kwargs")
	switch {
	case len(messages) == 0:
		r.fail("messages is empty: a chat needs at least one")
	case in.AddGenerationPrompt && in.ContinueFinalMessage:
		r.fail("add_generation_prompt and continue_final_message exclude each other; set only one")
	case !tools.IsNone() && (!tools.IsList() || slices.ContainsFunc(tools.AsList().Items, func(v value) bool { return !v.IsDict() })):
		r.fail("tools must be an array of objects")
	case !kwargs.IsNone() && !kwargs.IsDict():
		r.fail("chat_template_kwargs must be an object")
	case !tools.IsTruthy():
		tools = jinja.None()
	}
	variables := map[string]value{"documents": jinja.None()}
	for name, token := range r.specialTokens {
		variables[name] = jinja.NewString(token)
	}
	if kwargs.IsDict() {
		maps.Copy(variables, kwargs.AsDict().Data)
	}
	variables["messages"], variables["tools"] = jinja.NewList(messages), tools
	variables["add_generation_prompt"] = jinja.NewBool(in.AddGenerationPrompt)
	return variables
}

func (r *renderer) readMessage(m Message, name string) value {
	v := jinja.NewDict()
	message := v.AsDict()
	message.Set("role", r.readString(m.Role))
	message.Set("content", r.readContent(m))
	if extra := r.decodeJSON(m.Extra, name); extra.IsDict() {
		for _, key := range extra.AsDict().Keys {
			message.Set(key, extra.AsDict().Data[key])
		}
	} else if !extra.IsNone() {
		r.fail("the extra members of %s are not a JSON object", name)
	}
	maps.DeleteFunc(message.Data, func(_ string, v value) bool { return v.IsNone() })
	message.Keys = slices.DeleteFunc(message.Keys, func(key string) bool { return !message.Has(key) })
	for _, key := range []string{"reasoning_content", "thinking", "reasoning"} {
		if reasoning, ok := message.Get(key); ok {
			if !message.Has("thinking") {
				message.Set("thinking", reasoning)
			}
			message.Set("reasoning_content", reasoning)
			break
		}
	}
	return v
}

// readContent spells parts as transformers' processors do.
func (r *renderer) readContent(m Message) value {
	if len(m.Parts) == 0 {
		return r.readString(m.Content)
	}
	parts := make([]value, len(m.Parts))
	for i, part := range m.Parts {
		if parts[i] = jinja.NewDict(); part.Image {
			parts[i].AsDict().Set("type", r.readString("image"))
		} else {
			parts[i].AsDict().Set("type", r.readString("text"))
			parts[i].AsDict().Set("text", r.readString(part.Text))
		}
	}
	return jinja.NewList(parts)
}

func (r *renderer) readString(text string) value {
	text = r.marker.Mark(strings.ToValidUTF8(text, "\uFFFD"))
	r.budget += budgetPerInputByte * (len(text) + valueCost)
	return jinja.NewString(text)
}

// decodeJSON keeps the order of keys, and integers apart from floats. No data is None.
func (r *renderer) decodeJSON(data []byte, name string) value {
	if len(bytes.TrimSpace(data)) == 0 || !r.spend(1, 1) {
		return jinja.None()
	}
	decoder := jsontext.NewDecoder(bytes.NewBuffer(data), jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	v, err := r.decodeValue(decoder)
	if err != nil {
		return r.fail("%s: invalid JSON: %w", name, err)
	} else if _, err := decoder.ReadToken(); !errors.Is(err, io.EOF) {
		return r.fail("%s: invalid JSON: more data follows the value", name)
	}
	return v
}

func (r *renderer) decodeValue(decoder *jsontext.Decoder) (v value, err error) {
	token, err := decoder.ReadToken()
	switch kind := token.Kind(); {
	case err != nil:
		return v, err
	case decoder.StackDepth() > maxValueDepth:
		return v, fmt.Errorf("nested more than %d deep", maxValueDepth)
	case kind == '"':
		return r.readString(token.String()), nil
	case kind == '0':
		return decodeNumber(token.String()), nil
	case kind == 'n':
		return jinja.None(), nil
	case kind == 't', kind == 'f':
		return jinja.NewBool(token.Bool()), nil
	}
	isList := token.Kind() == '['
	var items []value
	for ; err == nil && decoder.PeekKind() != ']' && decoder.PeekKind() != '}'; items = append(items, v) {
		v, err = r.decodeValue(decoder)
	}
	if err == nil {
		_, err = decoder.ReadToken()
	}
	if isList || err != nil {
		return jinja.NewList(items), err
	}
	v = jinja.NewDict()
	for pair := range slices.Chunk(items, 2) {
		v.AsDict().Set(pair[0].AsString(), pair[1])
	}
	return v, nil
}

func decodeNumber(number string) value {
	if n, err := strconv.ParseInt(number, 10, 64); err == nil {
		return jinja.NewInt(n)
	} else if !strings.ContainsAny(number, ".eE") {
		return jinja.NewString(bigIntPrefix + number)
	}
	f, _ := strconv.ParseFloat(number, 64) // Out of range is infinite, as in Python.
	return jinja.NewFloat(f)
}

// tagFinalMessage adds continueTag to the last text of a message, and returns that text.
func (r *renderer) tagFinalMessage(holder *jinja.Dict) string {
	key := "content"
	if content := holder.Data[key]; content.IsList() {
		for _, part := range content.AsList().Items {
			if part.IsDict() && part.AsDict().Has("text") {
				holder, key = part.AsDict(), "text"
			}
		}
	}
	if !holder.Data[key].IsString() {
		r.fail("continue_final_message is set, but the final message has no text to continue")
	}
	text := r.text(holder.Data[key])
	holder.Set(key, jinja.NewString(text+continueTag))
	return text
}

func (r *renderer) cutAfterFinalMessage(prompt, finalText string) (string, error) {
	end := strings.LastIndex(prompt, strings.TrimSpace(continueTag))
	if end < 0 || !strings.Contains(r.marker.Plain(prompt), strings.TrimFunc(r.marker.Plain(finalText), isSpace)) {
		return "", errors.New("continue_final_message is set, but the chat template drops or alters the final message")
	}
	if strings.HasPrefix(prompt[end:], continueTag) {
		return prompt[:end], nil
	}
	return strings.TrimRightFunc(prompt[:end], isSpace), nil
}
