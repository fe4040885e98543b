package ebnf

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf8"
)

func (p *parser) literal() (string, error) {
	quote := p.rest[:1]
	p.take(quote)
	var text []rune
	for !p.take(quote) {
		r, err := p.char("string")
		if err != nil {
			return "", err
		}
		if !utf8.ValidRune(r) {
			return "", fmt.Errorf("U+%X is half of a surrogate pair: write the character, or \\U and eight digits", r)
		}
		text = append(text, r)
	}
	return string(text), nil
}

func (p *parser) class() (string, error) {
	class := []byte("[")
	if p.take("^]") {
		return `(?s:.)`, nil
	} else if p.take("^") {
		class = append(class, '^')
	}
	for {
		if strings.HasPrefix(p.rest, "]") && len(class) == 1 {
			return "", errors.New("a class is empty")
		} else if p.take("]") {
			return string(class) + "]", nil
		}
		lo, err := p.char("class")
		hi := lo
		if err == nil && !strings.HasPrefix(p.rest, "-]") && p.take("-") {
			hi, err = p.char("class")
		}
		if err != nil {
			return "", err
		}
		if hi < lo {
			return "", fmt.Errorf("the range from %q to %q runs backwards", lo, hi)
		}
		class = fmt.Appendf(class, `\x{%X}`, lo)
		if hi > lo {
			class = fmt.Appendf(class, `-\x{%X}`, hi)
		}
	}
}

// char reads one character or escape within a string or a class.
func (p *parser) char(within string) (rune, error) {
	escaped := p.take(`\`)
	r, size := utf8.DecodeRuneInString(p.rest)
	switch {
	case size == 0 || r == '\n':
		return 0, fmt.Errorf("a %s is not closed on its line", within)
	case r == utf8.RuneError && size == 1:
		return 0, errors.New("the text is not valid UTF-8")
	}
	if p.rest = p.rest[size:]; !escaped || strings.ContainsRune("\\\"'[](){}^$-/.*+?|", r) {
		return r, nil
	}
	if i := strings.IndexRune("abefnrtv0", r); i >= 0 {
		return rune("\a\b\x1b\f\n\r\t\v\x00"[i]), nil
	}
	i := strings.IndexRune("xuU", r)
	if i < 0 {
		return 0, fmt.Errorf("the escape of %q is unknown", r)
	}
	digits := 2 << i
	code, err := strconv.ParseUint(p.rest[:min(digits, len(p.rest))], 16, 32)
	if err != nil || len(p.rest) < digits || code > utf8.MaxRune {
		return 0, fmt.Errorf(`\%c needs %d hex digits that name a character`, r, digits)
	}
	p.rest = p.rest[digits:]
	return rune(code), nil
}

// regex reads the rest of Lark's /expression/flags.
func (p *parser) regex() (string, error) {
	for i := 0; i < len(p.rest) && p.rest[i] != '\n'; i++ {
		if p.rest[i] == '\\' && !strings.HasPrefix(p.rest[i+1:], "\n") {
			i++
		} else if p.rest[i] == '/' {
			expr, flags := p.rest[:i], leadingName(p.rest[i+1:])
			p.rest = p.rest[i+1+len(flags):]
			return "(?" + flags + ")" + expr, nil
		}
	}
	return "", errors.New("a regex is not closed on its line")
}
