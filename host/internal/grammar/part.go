package grammar

import (
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/belay-engine/belay/host/internal/grammar/dfa"
	"github.com/belay-engine/belay/host/internal/grammar/ebnf"
	"github.com/belay-engine/belay/host/internal/grammar/schema"
)

// Part is a piece of a text that is composed of several kinds, such as a tool call. At most one
// field is set besides Optional and Repeated. With none, it is the empty text.
type Part struct {
	// Text is a literal.
	Text string
	// Token is a special token: one that has no bytes for the Compiler.
	Token *int32
	// Regex is in Go's syntax.
	Regex string
	// EBNF is a context-free grammar, as in a Spec.
	EBNF string
	// JSONSchema is a JSON value, with no whitespace around it.
	JSONSchema []byte
	// Until is any text up to and including the first occurrence of this delimiter.
	Until string
	// Without is any text, even the empty one, that holds none of these.
	Without []string
	// Sequence is all of these parts in order, and AnyOf one of these.
	Sequence, AnyOf []Part

	// Optional lets the part be absent, and Repeated lets it come more than once.
	Optional, Repeated bool
}

// writeParts writes an encoding that differs for any two lists of parts.
func writeParts(w io.Writer, parts []Part) {
	_, _ = fmt.Fprintf(w, "%d[", len(parts)) // A hash never fails.
	for _, p := range parts {
		if p.Token != nil {
			_, _ = fmt.Fprintf(w, "<%d>", *p.Token)
		}
		_, _ = fmt.Fprintf(w, "%q%q%q%q%q%t%t%d:%s", p.Text, p.Regex, p.EBNF, p.Until, p.Without, p.Optional, p.Repeated, len(p.JSONSchema), p.JSONSchema)
		writeParts(w, p.Sequence)
		writeParts(w, p.AnyOf)
	}
}

func compileParts(budget *dfa.Budget, parts []Part, vocabSize int) (machine, *frame, error) {
	b := &partBuilder{networkBuilder: newNetworkBuilder(budget), vocabSize: vocabSize}
	body, err := b.list(ebnf.Sequence, parts)
	if err != nil {
		return machine{}, nil, err
	}
	return b.finish(append(b.rules, ebnf.Rule{Body: body}), int32(len(b.rules)))
}

type partBuilder struct {
	*networkBuilder
	vocabSize int
	// rules holds those of all the parts that are grammars.
	rules []ebnf.Rule
}

func (b *partBuilder) list(op ebnf.Op, parts []Part) (*ebnf.Expr, error) {
	list := &ebnf.Expr{Op: op}
	for _, p := range parts {
		e, err := b.part(p)
		if err != nil {
			return nil, err
		}
		if p.Optional || p.Repeated {
			e = &ebnf.Expr{Op: ebnf.Repeat, Subs: []*ebnf.Expr{e}, Min: 1, Max: 1}
		}
		if p.Optional {
			e.Min = 0
		}
		if p.Repeated {
			e.Max = ebnf.Unbounded
		}
		list.Subs = append(list.Subs, e)
	}
	return list, b.budget.Spend(nodeCost * len(parts))
}

func (b *partBuilder) part(p Part) (*ebnf.Expr, error) {
	if p.Token != nil && (*p.Token < 0 || int(*p.Token) >= b.vocabSize) {
		return nil, fmt.Errorf("token %d is outside the model's vocabulary", *p.Token)
	}
	fields := countSet(len(p.Text), len(p.Regex), len(p.EBNF), len(p.JSONSchema), len(p.Until), len(p.Without), len(p.Sequence), len(p.AnyOf))
	var id int32
	var err error
	switch {
	case fields > 1 || fields == 1 && p.Token != nil:
		return nil, errors.New("a part has more than one kind")
	case !utf8.ValidString(p.Text) || slices.Contains(p.Without, ""):
		return nil, errors.New("a part's text must be valid UTF-8, and its delimiters not empty")
	case len(p.Sequence) > 0:
		return b.list(ebnf.Sequence, p.Sequence)
	case len(p.AnyOf) > 0:
		return b.list(ebnf.Choice, p.AnyOf)
	case p.Regex != "":
		return &ebnf.Expr{Op: ebnf.Regex, Text: p.Regex}, nil
	case p.EBNF != "":
		return b.grammar(p.EBNF)
	case p.Token != nil:
		id, err = b.terminal(fmt.Sprint("token ", *p.Token), func() (terminal, error) { return terminal{token: *p.Token}, nil })
	case len(p.JSONSchema) > 0:
		id, err = b.json(p.JSONSchema)
	case p.Until != "":
		ending := `(?s).*` + regexp.QuoteMeta(p.Until)
		id, err = b.except(ending, ending+`.+`)
	case len(p.Without) > 0:
		quoted := make([]string, len(p.Without))
		for i, text := range p.Without {
			quoted[i] = regexp.QuoteMeta(text)
		}
		id, err = b.except(`(?s).*`, `(?s).*(`+strings.Join(quoted, "|")+`).*`)
	default:
		return &ebnf.Expr{Op: ebnf.Literal, Text: p.Text}, nil
	}
	return &ebnf.Expr{Op: ebnf.Terminal, Index: int(id)}, err
}

// grammar adds a grammar's rules after those that are there, and returns a call of its root.
func (b *partBuilder) grammar(text string) (*ebnf.Expr, error) {
	rules, root, err := ebnf.Parse(text)
	if err != nil {
		return nil, fmt.Errorf("grammar: %w", err)
	}
	offset, seen := len(b.rules), map[*ebnf.Expr]bool{}
	var shift func(*ebnf.Expr)
	shift = func(e *ebnf.Expr) {
		if seen[e] {
			return
		} else if seen[e] = true; e.Op == ebnf.Call {
			e.Index += offset
		}
		for _, sub := range e.Subs {
			shift(sub)
		}
	}
	for _, rule := range rules {
		shift(rule.Body)
	}
	b.rules = append(b.rules, rules...)
	return &ebnf.Expr{Op: ebnf.Call, Index: offset + root}, b.budget.Spend(len(text))
}

func (b *partBuilder) json(data []byte) (int32, error) {
	return b.terminal("schema "+string(data), func() (terminal, error) {
		table, err := schema.Compile(b.budget, data)
		if err != nil {
			return terminal{}, fmt.Errorf("JSON schema: %w", err)
		}
		return terminal{machine: machine{Table: table}, start: &frame{kind: inDocument, space: maxLeadingSpace}}, nil
	})
}

// except returns the terminal of the texts that one regex matches and another does not.
func (b *partBuilder) except(expr, other string) (int32, error) {
	return b.automaton(fmt.Sprintf("except %q %q", expr, other), func() (*dfa.DFA, error) {
		all, err := dfa.Regex(b.budget, expr)
		if err != nil {
			return nil, err
		}
		excepted, err := dfa.Regex(b.budget, other)
		if err != nil {
			return nil, err
		}
		return dfa.Subtract(b.budget, all, excepted)
	})
}
