// Package ebnf parses context-free grammars in the two forms that vLLM takes: GBNF, whose rules
// are `name ::= …`, and a simple form of Lark, whose rules are `name: …`.
package ebnf

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

const (
	maxBytes = 256 << 10
	maxDepth = 128
	maxCount = 1_000_000

	// Unbounded is the Max of a Repeat that has none.
	Unbounded = -1
)

// Op is the kind of an Expr.
type Op uint8

// The kinds of expression. Parse makes no Terminal, which is for callers that build their own.
const (
	Sequence Op = iota // of Subs
	Choice             // among Subs
	Repeat             // of Subs[0], from Min to Max times
	Literal            // Text
	Class              // one character that Text, a class in Go's syntax, matches
	Regex              // Text, in Go's syntax
	Call               // of the rule at Index
	Terminal           // the caller's, at Index
)

// Expr is the right side of a rule, or a part of it.
type Expr struct {
	Op       Op
	Text     string
	Subs     []*Expr
	Min, Max int
	Index    int
	Line     int
}

// Rule is a named expression.
type Rule struct {
	Name string
	Line int
	Body *Expr
}

type parser struct {
	rest  string
	line  int
	lark  bool
	rules []Rule
	index map[string]int
	calls []*Expr
	// heads holds the names that begin a line of a Lark grammar, before any rule is parsed.
	heads map[string]bool
}

// Parse returns a grammar's rules, and the index of the one that matches the whole text.
func Parse(text string) (rules []Rule, root int, err error) {
	if len(text) > maxBytes {
		return nil, 0, fmt.Errorf("%d bytes pass the limit of %d", len(text), maxBytes)
	}
	p := &parser{rest: strings.TrimPrefix(text, "\uFEFF"), line: 1, index: map[string]int{}, heads: map[string]bool{}}
	if p.skip(); p.rest == "" {
		return nil, 0, errors.New("it has no rules")
	}
	if name, _ := p.head(); name == "" {
		p.lark = true
		for _, match := range regexp.MustCompile(`(?m)^[ \t]*[?!]?(\w+)[ \t]*:`).FindAllStringSubmatch(p.rest, -1) {
			p.heads[match[1]] = true
		}
	}
	for p.rest != "" {
		if err := p.rule(); err != nil {
			return nil, 0, fmt.Errorf("line %d: %w", p.line, err)
		}
	}
	for _, call := range p.calls {
		var defined bool
		if call.Index, defined = p.index[call.Text]; !defined {
			return nil, 0, fmt.Errorf("line %d: rule %.80q is not defined", call.Line, call.Text)
		}
	}
	if p.lark {
		return p.rules, p.index["start"], nil // or else the first
	}
	root, defined := p.index["root"]
	if !defined {
		return nil, 0, errors.New(`it has no rule named "root"`)
	}
	return p.rules, root, nil
}

// skip passes whitespace and comments.
func (p *parser) skip() {
	for {
		switch {
		case p.take("\n"):
			p.line++
		case p.take(" "), p.take("\t"), p.take("\r"):
		case p.take("#"), p.take("//"):
			comment, _, _ := strings.Cut(p.rest, "\n")
			p.rest = p.rest[len(comment):]
		default:
			return
		}
	}
}

func (p *parser) take(prefix string) (found bool) {
	p.rest, found = strings.CutPrefix(p.rest, prefix)
	return found
}

func leadingName(text string) string {
	rest := strings.TrimLeftFunc(text, func(r rune) bool {
		return 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' || r == '_' || r == '-'
	})
	return text[:len(text)-len(rest)]
}

// head returns the name of the rule that begins here, if one does, and the text after its sign.
func (p *parser) head() (name, body string) {
	text, sign := p.rest, "::="
	if p.lark {
		text, sign = strings.TrimPrefix(strings.TrimPrefix(text, "!"), "?"), ":"
	}
	name = leadingName(text)
	body, found := strings.CutPrefix(strings.TrimLeft(text[len(name):], " \t\r\n"), sign)
	if !found {
		return "", ""
	}
	return name, body
}

func (p *parser) rule() (err error) {
	name, body := p.head()
	if name == "" {
		return p.unexpected("a rule, such as root ::= \"yes\" | \"no\"")
	}
	if i, defined := p.index[name]; defined {
		return fmt.Errorf("rule %.80q is already defined on line %d", name, p.rules[i].Line)
	}
	rule := Rule{Name: name, Line: p.line}
	p.line += strings.Count(p.rest[:len(p.rest)-len(body)], "\n")
	p.rest = body
	rule.Body, err = p.choice(0)
	p.index[name], p.rules = len(p.rules), append(p.rules, rule)
	return err
}

func (p *parser) unexpected(want string) error {
	switch found, _, _ := strings.Cut(p.rest, "\n"); {
	case strings.HasPrefix(found, "%"):
		return fmt.Errorf("Lark's directive %%%.20s is not supported", leadingName(found[1:])) //nolint:staticcheck // Lark is a name.
	case strings.HasPrefix(found, "<"), strings.HasPrefix(found, "!<"):
		return fmt.Errorf("tokens in angle brackets are not supported: %.20q", found)
	default:
		return fmt.Errorf("expected %s, but found %.20q", want, found)
	}
}

// join returns the only one of subs, or else an expression of them all.
func (p *parser) join(op Op, subs []*Expr) *Expr {
	if len(subs) == 1 {
		return subs[0]
	}
	return &Expr{Op: op, Subs: subs, Line: p.line}
}

func (p *parser) choice(depth int) (*Expr, error) {
	var options, sequence []*Expr
	for {
		p.skip()
		if name, _ := p.head(); name != "" || p.rest == "" || strings.ContainsAny(p.rest[:1], "|)]") {
			if options, sequence = append(options, p.join(Sequence, sequence)), nil; !p.take("|") {
				return p.join(Choice, options), nil
			}
			continue
		}
		e, err := p.atom(depth)
		if err == nil {
			e, err = p.repeats(e, depth)
		}
		if err != nil {
			return nil, err
		}
		sequence = append(sequence, e)
	}
}

func (p *parser) atom(depth int) (e *Expr, err error) {
	e = &Expr{Line: p.line}
	switch name := leadingName(p.rest); {
	case strings.HasPrefix(p.rest, "(="):
		return nil, errors.New("the lookahead (=…) is not supported")
	case p.take("("):
		return p.group(")", depth+1)
	case p.lark && p.opensOption():
		p.take("[")
		inner, err := p.group("]", depth+1)
		return &Expr{Op: Repeat, Subs: []*Expr{inner}, Max: 1, Line: e.Line}, err
	case p.take("["):
		e.Op = Class
		e.Text, err = p.class()
	case p.rest[0] == '"', p.rest[0] == '\'':
		e.Op = Literal
		e.Text, err = p.literal()
	case p.lark && p.take("/"):
		e.Op = Regex
		e.Text, err = p.regex()
	case p.lark && strings.HasPrefix(p.rest, ".."):
		return nil, errors.New(`the range ".." is not supported: use a class, such as [a-z]`)
	case p.take("."):
		e.Op, e.Text = Class, `(?s:.)`
	case name != "" && name[0] != '-':
		p.take(name)
		e.Op, e.Text, p.calls = Call, name, append(p.calls, e)
	default:
		return nil, p.unexpected("a string, a class, a group or a rule's name")
	}
	return e, err
}

// opensOption tells Lark's optional group, which begins with a string or a rule, from a class.
func (p *parser) opensOption() bool {
	inside, found := strings.CutPrefix(p.rest, "[")
	if inside = strings.TrimLeft(inside, " ("); !found || inside == "" {
		return false
	}
	if quote := inside[:1]; quote == `"` || quote == `'` {
		end := strings.IndexAny(inside[1:], quote+"]\n")
		return end > 0 && inside[1+end] == quote[0]
	}
	return p.heads[leadingName(inside)]
}

func (p *parser) group(closer string, depth int) (*Expr, error) {
	if depth > maxDepth {
		return nil, fmt.Errorf("nesting passes the limit of %d levels", maxDepth)
	}
	line := p.line
	e, err := p.choice(depth)
	if err == nil && !p.take(closer) {
		p.line, err = line, fmt.Errorf("a group lacks its closing %q", closer)
	}
	return e, err
}

// repeats applies the operators that follow e.
func (p *parser) repeats(e *Expr, depth int) (_ *Expr, err error) {
	for ; depth <= maxDepth; depth++ {
		p.skip()
		repeat := &Expr{Op: Repeat, Subs: []*Expr{e}, Max: Unbounded, Line: p.line}
		switch name, _ := p.head(); {
		case name != "" && (p.rest[0] != '?' || p.line > e.Line): // Lark's next rule may begin with "?".
			return e, nil
		case p.take("*"):
		case p.take("+"):
			repeat.Min = 1
		case p.take("?"):
			repeat.Max = 1
		case p.take("{"):
			if repeat.Min, repeat.Max, err = p.bounds(); err != nil {
				return nil, err
			}
		default:
			return e, nil
		}
		e = repeat
	}
	return nil, fmt.Errorf("nesting passes the limit of %d levels", maxDepth)
}

// bounds reads the rest of {n}, {m,}, {,n} or {m,n}.
func (p *parser) bounds() (least, most int, err error) {
	inside, rest, closed := strings.Cut(p.rest, "}")
	from, to, ranged := strings.Cut(inside, ",")
	count := func(digits string, absent int) int {
		if digits = strings.Trim(digits, " \t"); digits == "" && ranged {
			return absent
		}
		n, err := strconv.ParseUint(digits, 10, 31)
		closed = closed && err == nil && n <= maxCount
		return int(n)
	}
	least = count(from, 0)
	if most = least; ranged {
		most = count(to, Unbounded)
	}
	if !closed || most != Unbounded && most < least {
		return 0, 0, fmt.Errorf("a repeat must be {n}, {m,} or {m,n}, with m ≤ n ≤ %d", maxCount)
	}
	p.rest = rest
	return least, most, nil
}
