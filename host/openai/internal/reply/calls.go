package reply

import (
	"encoding/json"
	"strings"
)

// CallFormat is the way in which a model writes tool calls.
type CallFormat int

// The formats.
const (
	// NoCalls makes all text content.
	NoCalls CallFormat = iota
	// Tagged is Hermes's and Qwen's: each call is a JSON object within
	// <tool_call> tags, anywhere in the reply.
	Tagged
	// Bare is Llama 3's: the reply begins with JSON objects, which may be
	// separated by semicolons or stand in an array.
	Bare
)

const (
	callOpen  = "<tool_call>"
	callClose = "</tool_call>"
	pythonTag = "<|python_tag|>"
)

type callState int

const (
	inText     callState = iota
	beforeCall           // where an object may begin
	inCall
	afterCall // where a closing tag may stand
)

// callParser drops the white space around calls, except what follows one
// between two stretches of content. It loses no other text.
type callParser struct {
	format CallFormat
	state  callState
	start  finder
	spaces trimmer
	// afterCalls is set from the end of a call until content follows.
	afterCalls bool
	hasContent bool

	// pending is the text that becomes content unless a call comes of it.
	pending []byte
	// tagged counts the bytes at pending's end that begin a tag.
	tagged int
	object objectScanner
	// objectAt is where in pending the object begins.
	objectAt int

	content strings.Builder
	calls   []Call
}

func newCallParser(format CallFormat) callParser {
	p := callParser{format: format, start: finder{tag: callOpen}, spaces: trimmer{set: space}}
	if format == Bare {
		p.state = beforeCall
	}
	return p
}

func (p *callParser) parse(text string, last bool) (content string, calls []Call) {
	if p.format == NoCalls {
		return text, nil
	}
	for text != "" {
		if p.state == inText {
			text = p.readText(text)
		} else if p.readByte(text[0]) {
			text = text[1:]
		}
	}
	if last {
		p.finish()
	}
	content, calls = p.content.String(), p.calls
	p.content.Reset()
	p.calls = nil
	return content, calls
}

// readText reads up to the next opening tag, and returns the rest.
func (p *callParser) readText(text string) string {
	if p.format == Bare {
		p.emit(text)
		return ""
	}
	before, after, found := p.start.cut(text, false)
	p.emit(before)
	if found {
		p.state, p.pending = beforeCall, append(p.pending, callOpen...)
	}
	return after
}

// readByte reports whether c belongs to a call or its surroundings. If not, the
// parser is back in text.
func (p *callParser) readByte(c byte) bool {
	switch {
	case p.state == inCall:
		return p.readObject(c)
	case p.state == beforeCall && p.tagged == 0 && c == '{':
		p.state, p.object, p.objectAt = inCall, objectScanner{}, len(p.pending)
		return p.readObject(c)
	}

	filler, tag := space, ""
	if p.format == Bare {
		filler, tag = space+";,[]", pythonTag
	} else if p.state == afterCall {
		tag = callClose
	}
	switch {
	case p.tagged < len(tag) && c == tag[p.tagged]:
		p.tagged = (p.tagged + 1) % len(tag)
		if p.tagged == 0 && p.state == afterCall {
			p.state, p.pending = inText, p.pending[:0]
			return true
		}
	case p.tagged > 0 || strings.IndexByte(filler, c) < 0:
		p.giveUp()
		return false
	}
	p.pending = append(p.pending, c)
	return true
}

func (p *callParser) readObject(c byte) bool {
	// No JSON has this outside a string, and it may begin the next call's tag.
	if c == '<' && !p.object.quoted {
		p.giveUp()
		return false
	}
	p.pending = append(p.pending, c)
	if !p.object.ends(c) {
		return true
	}
	call, ok := decodeCall(p.pending[p.objectAt:], p.format)
	if !ok {
		p.giveUp()
		return true
	}
	p.calls, p.pending, p.afterCalls = append(p.calls, call), p.pending[:0], true
	p.spaces.release()
	p.state = afterCall
	if p.format == Bare {
		p.state = beforeCall
	}
	return true
}

// giveUp makes the pending text content.
func (p *callParser) giveUp() {
	text := string(p.pending)
	if p.state == afterCall && p.tagged == 1 {
		// What began like the closing tag may be the next opening one.
		text, p.start.held = text[:len(text)-1], "<"
	}
	p.emit(text)
	p.state, p.pending, p.tagged = inText, p.pending[:0], 0
}

func (p *callParser) finish() {
	// What follows the last call is dropped if it only closes it.
	if closing := p.state == afterCall || p.format == Bare && p.state == beforeCall && p.afterCalls; !closing {
		p.giveUp()
	}
	p.emit(p.start.held)
	if !p.afterCalls {
		p.content.WriteString(p.spaces.release())
	}
}

func (p *callParser) emit(text string) {
	if text = p.spaces.pass(text); text == "" {
		return
	}
	if p.afterCalls && !p.hasContent {
		text = strings.TrimLeft(text, space)
	}
	p.content.WriteString(text)
	p.afterCalls, p.hasContent = false, true
}

// decodeCall reads {"name": ..., "arguments": {...}}, where "parameters" may
// stand for "arguments". Only tags tell a call without either from an answer.
func decodeCall(object []byte, format CallFormat) (call Call, ok bool) {
	var members map[string]json.RawMessage
	if json.Unmarshal(object, &members) != nil || json.Unmarshal(members["name"], &call.Name) != nil || call.Name == "" {
		return call, false
	}
	arguments, given := members["arguments"]
	if !given {
		arguments, given = members["parameters"]
	}
	if !given || string(arguments) == "null" {
		call.Arguments = "{}"
		return call, given || format == Tagged
	}
	// Some models write the object out in a string, as OpenAI's API does.
	if json.Unmarshal(arguments, &call.Arguments) != nil {
		call.Arguments = string(arguments)
	}
	return call, strings.HasPrefix(call.Arguments, "{") && json.Valid([]byte(call.Arguments))
}

// objectScanner finds the end of a JSON object without judging it.
type objectScanner struct {
	depth           int
	quoted, escaped bool
}

// ends takes the next byte, and reports whether it closes the object.
func (s *objectScanner) ends(c byte) bool {
	switch {
	case s.escaped:
		s.escaped = false
	case s.quoted:
		s.escaped, s.quoted = c == '\\', c != '"'
	case c == '"':
		s.quoted = true
	case c == '{':
		s.depth++
	case c == '}':
		s.depth--
	}
	return s.depth == 0
}
