package chat

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode"
)

const (
	maxSourceSize = 256 << 10
	// maxTagOperators bounds the depth of an expression, and so the stack.
	maxTagOperators = 1024
)

type tokenKind int

const (
	tokenEOF tokenKind = iota
	tokenText
	tokenOutput    // {{
	tokenStatement // {%
	tokenClose     // }} or %}
	tokenName
	tokenString
	tokenNumber
	tokenSymbol
)

type token struct {
	kind tokenKind
	text string
	line int
}

var (
	openerPattern   = regexp.MustCompile(`\{[{%#][-+]?`)
	rawPattern      = regexp.MustCompile(`^\s*raw\s*(-%\}\s*|%\})`)
	endRawPattern   = regexp.MustCompile(`(\{%[-+]?)\s*endraw\s*([-+]?%\})`)
	commentPattern  = regexp.MustCompile(`[-+]?#\}`)
	closerPattern   = regexp.MustCompile(`^([-+]?%\}|-?\}\})`)
	namePattern     = regexp.MustCompile(`^[A-Za-z_]\w*`)
	numberPattern   = regexp.MustCompile(`^\d+(\.\d+)?([eE][-+]?\d+)?`)
	stringPattern   = regexp.MustCompile(`(?s)^("([^"\\]|\\.)*"|'([^'\\]|\\.)*')`)
	symbolPattern   = regexp.MustCompile(`^(\*\*|//|[=!<>]=|[-+*/%~|.,:<>=()\[\]{}])`)
	escapesPattern  = regexp.MustCompile(`\\([abfnrtv\\'"\n]|[0-7]{1,3}|x[[:xdigit:]]{2}|u[[:xdigit:]]{4}|U[[:xdigit:]]{8})`)
	newlinesPattern = regexp.MustCompile(`\r\n?`)
)

// scanner splits a template into tokens. It treats whitespace as jinja2 does
// with trim_blocks and lstrip_blocks.
type scanner struct {
	rest      string
	line      int
	lineStart bool // rest begins a line
	tokens    []token
}

func scan(source string) ([]token, error) {
	if len(source) > maxSourceSize {
		return nil, fmt.Errorf("it has %d bytes, over the limit of %d", len(source), maxSourceSize)
	}
	source = strings.TrimSuffix(newlinesPattern.ReplaceAllString(source, "\n"), "\n")
	s := &scanner{rest: source, line: 1, lineStart: true}
	for {
		at := openerPattern.FindStringIndex(s.rest)
		if at == nil {
			s.emit(tokenText, s.take(len(s.rest)))
			s.emit(tokenEOF, "")
			return s.tokens, nil
		}
		opener := s.rest[at[0]:at[1]]
		s.text(at[0], opener)
		s.take(len(opener))
		if err := s.tag(opener[1]); err != nil {
			return nil, fmt.Errorf("line %d: %w", s.line, err)
		}
	}
}

func (s *scanner) take(n int) string {
	taken := s.rest[:n]
	s.rest = s.rest[n:]
	s.line += strings.Count(taken, "\n")
	if n > 0 {
		s.lineStart = taken[n-1] == '\n'
	}
	return taken
}

func (s *scanner) emit(kind tokenKind, text string) {
	if kind != tokenText || text != "" {
		s.tokens = append(s.tokens, token{kind, text, s.line})
	}
}

func (s *scanner) skipSpace() {
	s.take(len(s.rest) - len(strings.TrimLeftFunc(s.rest, isSpace)))
}

// text emits the n bytes before opener, less what opener strips.
func (s *scanner) text(n int, opener string) {
	atLineStart := s.lineStart
	text := s.take(n)
	switch opener {
	case "{{-", "{%-", "{#-":
		text = strings.TrimRightFunc(text, isSpace)
	case "{%", "{#":
		indent := strings.LastIndexByte(text, '\n') + 1
		if (indent > 0 || atLineStart) && strings.TrimFunc(text[indent:], isSpace) == "" {
			text = text[:indent]
		}
	}
	s.emit(tokenText, text)
}

// stripAfter drops the whitespace that closer strips.
func (s *scanner) stripAfter(closer string) {
	if closer[0] == '-' {
		s.skipSpace()
	} else if (closer == "%}" || closer == "#}") && strings.HasPrefix(s.rest, "\n") {
		s.take(1)
	}
}

func (s *scanner) tag(kind byte) error {
	switch {
	case kind == '{':
		s.emit(tokenOutput, "{{")
		return s.code("}}")
	case kind == '#':
		at := commentPattern.FindStringIndex(s.rest)
		if at == nil {
			return errors.New("the comment is not closed")
		}
		s.stripAfter(s.take(at[1])[at[0]:])
		return nil
	case rawPattern.MatchString(s.rest):
		s.take(len(rawPattern.FindString(s.rest)))
		at := endRawPattern.FindStringSubmatchIndex(s.rest)
		if at == nil {
			return errors.New("the raw block is not closed")
		}
		opener, closer := s.rest[at[2]:at[3]], s.rest[at[4]:at[5]]
		s.text(at[0], opener)
		s.take(at[1] - at[0])
		s.stripAfter(closer)
		return nil
	}
	s.emit(tokenStatement, "{%")
	return s.code("%}")
}

// code emits the tokens of a tag, through its closer.
func (s *scanner) code(closer string) error {
	for braces, operators := 0, 0; operators <= maxTagOperators; {
		s.skipSpace()
		if found := closerPattern.FindString(s.rest); braces == 0 && strings.HasSuffix(found, closer) {
			s.emit(tokenClose, closer)
			s.stripAfter(s.take(len(found)))
			return nil
		}
		if found := stringPattern.FindString(s.rest); found != "" {
			s.emit(tokenString, unescape(s.take(len(found))[1:len(found)-1]))
		} else if found := numberPattern.FindString(s.rest); found != "" {
			s.emit(tokenNumber, s.take(len(found)))
		} else if found := namePattern.FindString(s.rest); found != "" {
			s.emit(tokenName, s.take(len(found)))
			operators++
		} else if found := symbolPattern.FindString(s.rest); found != "" {
			s.emit(tokenSymbol, s.take(len(found)))
			braces += strings.Count(found, "{") - strings.Count(found, "}")
			if found != "," && found != ":" {
				operators++
			}
		} else {
			return fmt.Errorf("expected %s, found %.12q", closer, s.rest)
		}
	}
	return fmt.Errorf("the tag has more than %d names and operators", maxTagOperators)
}

// unescape decodes Python's backslash escapes, leaving unknown ones in place.
func unescape(literal string) string {
	return escapesPattern.ReplaceAllStringFunc(literal, func(escape string) string {
		switch c := escape[1]; {
		case c == '\n':
			return ""
		case c >= '0' && c <= '7':
			code, _ := strconv.ParseInt(escape[1:], 8, 32)
			return string(rune(code))
		}
		char, _, _, err := strconv.UnquoteChar(escape, escape[1])
		if err != nil {
			char = unicode.ReplacementChar
		}
		return string(char)
	})
}

// isSpace is Python's str.isspace.
func isSpace(r rune) bool {
	return unicode.IsSpace(r) || r >= 0x1c && r <= 0x1f
}
