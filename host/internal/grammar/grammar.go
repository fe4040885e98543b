// Package grammar constrains generation to a JSON Schema, a regular expression, a list of choices,
// a context-free grammar, or a composition of [Part] values. It reads bytes, allows only valid
// UTF-8, and allows only what can still be completed.
//
// Nesting in JSON is visible in the text, so all readings of a prefix are at the same depth. A
// state is therefore one stack of frames, each with the set of shapes that the value at its depth
// may still have, and ambiguity adds to a frame without multiplying stacks.
//
// A context-free grammar or a composition is a network of rules. Its state is a single frame that
// holds an Earley parse, whose terminals are texts and JSON values with frames of their own.
package grammar

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"sync"
	"unicode/utf8"

	"github.com/belay-engine/belay/host/internal/grammar/dfa"
	"github.com/belay-engine/belay/host/internal/grammar/schema"
)

const (
	maxChoiceBytes = 256 << 10
	// quickSteps of compiling take some milliseconds.
	quickSteps = 200_000
)

// ErrWorkLimit is the error of work that was given up at the limit that its caller set.
var ErrWorkLimit = errors.New("the work passes its limit")

var errOnlyEmpty = errors.New("the constraint allows only the empty text, so there is nothing to generate")

// Spec says what the output must be. Exactly one field is set.
type Spec struct {
	JSONSchema []byte
	// Regex, in Go's syntax, matches the whole output.
	Regex   string
	Choices []string
	// EBNF is a context-free grammar in GBNF or in simple Lark.
	EBNF string
	// Parts match the output one after another.
	Parts []Part
}

// Compiler compiles grammars for one vocabulary. It is safe for concurrent use.
type Compiler struct {
	tokens  [][]byte
	trie    func() *trie
	cache   *cache
	walkers sync.Pool
}

// NewCompiler returns a Compiler that keeps up to cacheBytes of grammars and masks. tokens holds
// the bytes of each token in the model's vocabulary, or nil for one that only a Part may ask for,
// and must not change afterwards.
func NewCompiler(tokens [][]byte, cacheBytes int64) *Compiler {
	c := &Compiler{tokens: tokens, cache: newCache(cacheBytes)}
	c.trie = sync.OnceValue(func() *trie { return newTrie(tokens) })
	c.walkers.New = func() any { return newWalker(c.trie()) }
	return c
}

// Grammar is a compiled Spec. It is immutable.
type Grammar struct {
	compiler *Compiler
	// digest keys the grammar and its masks. Compiling is deterministic, so masks outlive the
	// eviction of their grammar.
	digest  [sha256.Size]byte
	machine machine
	bytes   int64
	start   *frame
	// hasSets says that some array has uniqueItems.
	hasSets bool
}

// exact returns a machine that enforces everything. Without a check, it lets items repeat.
func (g *Grammar) exact() machine {
	m := g.machine
	if g.hasSets {
		m.check = new(setCheck)
	}
	return m
}

// Bytes returns the memory that the grammar takes.
func (g *Grammar) Bytes() int64 { return g.bytes }

// Compile returns the grammar of spec. It refuses a spec that cannot be enforced, that passes a
// limit, or that no text but the empty one satisfies.
func (c *Compiler) Compile(spec Spec) (*Grammar, error) { return c.compile(spec, new(dfa.Budget)) }

// CompileQuickly is like Compile, but returns [ErrWorkLimit] if that would take long.
func (c *Compiler) CompileQuickly(spec Spec) (*Grammar, error) {
	budget := &dfa.Budget{Limit: quickSteps}
	g, err := c.compile(spec, budget)
	if err != nil && budget.Passed() {
		return nil, ErrWorkLimit
	}
	return g, err
}

func (c *Compiler) compile(spec Spec, budget *dfa.Budget) (*Grammar, error) {
	digest, err := spec.digest()
	if err != nil {
		return nil, err
	}
	if g, ok := c.cache.get(digest[:]).(*Grammar); ok {
		return g, nil
	}
	m, start, err := spec.compile(budget, len(c.tokens))
	if err == nil {
		err = budget.Spend(0) // No grammar depends on how much budget there was.
	}
	if err != nil {
		return nil, err
	}
	g := &Grammar{compiler: c, digest: digest, machine: m, start: start, hasSets: m.hasSets()}
	g.bytes = m.bytes() + int64(g.Start().Bytes())
	c.cache.put(digest[:], g, g.bytes)
	return g, nil
}

func (s Spec) digest() (digest [sha256.Size]byte, err error) {
	h := sha256.New()
	if fields := countSet(len(s.JSONSchema), len(s.Regex), len(s.Choices), len(s.EBNF), len(s.Parts)); fields != 1 {
		return digest, fmt.Errorf("exactly one of a JSON schema, a regex, choices, a grammar and parts is needed, not %d", fields)
	}
	writeParts(h, s.Parts)
	for _, text := range append([]string{string(s.JSONSchema), s.Regex, s.EBNF}, s.Choices...) {
		_, _ = fmt.Fprintf(h, "%d:%s", len(text), text) // A hash never fails.
	}
	h.Sum(digest[:0])
	return digest, nil
}

// countSet returns how many of the lengths are above zero.
func countSet(lengths ...int) (n int) {
	for _, length := range lengths {
		n += min(length, 1)
	}
	return n
}

func (s Spec) compile(budget *dfa.Budget, vocabSize int) (machine, *frame, error) {
	switch {
	case s.Regex != "":
		d, err := dfa.Regex(budget, s.Regex)
		if err != nil {
			return machine{}, nil, fmt.Errorf("regex: %w", err)
		}
		if d.Empty() {
			return machine{}, nil, errors.New("regex: it matches no text")
		}
		return plainText(d)
	case len(s.Choices) > 0:
		d, err := choices(budget, s.Choices)
		if err != nil {
			return machine{}, nil, fmt.Errorf("choices: %w", err)
		}
		return plainText(d)
	case s.EBNF != "":
		m, start, err := compileEBNF(budget, s.EBNF)
		if err != nil {
			return machine{}, nil, fmt.Errorf("grammar: %w", err)
		}
		return m, start, nil
	case len(s.Parts) > 0:
		return compileParts(budget, s.Parts, vocabSize)
	}
	table, err := schema.Compile(budget, s.JSONSchema)
	if err != nil {
		return machine{}, nil, fmt.Errorf("JSON schema: %w", err)
	}
	return machine{Table: table}, &frame{kind: inDocument}, nil
}

func choices(budget *dfa.Budget, texts []string) (*dfa.DFA, error) {
	size := 0
	for i, text := range texts {
		if size += len(text) + 1; size > maxChoiceBytes {
			return nil, fmt.Errorf("together they pass the limit of %d bytes", maxChoiceBytes)
		}
		if !utf8.ValidString(text) {
			return nil, fmt.Errorf("choice %d is not valid UTF-8", i)
		}
	}
	return dfa.Literals(budget, texts...)
}

func plainText(d *dfa.DFA) (machine, *frame, error) {
	if d.OnlyEmptyText() {
		return machine{}, nil, errOnlyEmpty
	}
	t := textTerminal(d, 0, schema.Unbounded)
	return t.machine, t.start, nil
}

// Start returns the state before any output.
func (g *Grammar) Start() State { return State{g, g.start} }

// State is a position in a Grammar. It is an immutable value that any goroutine may use, and it
// does not depend on what the cache holds.
type State struct {
	grammar *Grammar
	top     *frame
}

// Next returns the state after a token. If the token is not allowed, it returns s and false.
func (s State) Next(token int32) (State, bool) {
	tokens := s.grammar.compiler.tokens
	if token < 0 || int(token) >= len(tokens) {
		return s, false
	}
	if len(tokens[token]) > 0 {
		return s.NextBytes(tokens[token])
	}
	if f := s.grammar.machine.stepToken(s.top, token); f != nil {
		return State{s.grammar, f}, true
	}
	return s, false
}

// NextBytes returns the state after b. If b is not allowed, it returns s and false.
func (s State) NextBytes(b []byte) (State, bool) {
	f, m := s.top, s.grammar.exact()
	for _, c := range b {
		if f = m.step(f, c); f == nil {
			return s, false
		}
	}
	return State{s.grammar, f}, true
}

// Bytes returns the memory that s takes besides its grammar, which grows with the text's nesting.
func (s State) Bytes() int {
	if s.top.kind == inRules {
		return s.top.bytes() + s.grammar.machine.network.parseBytes(s.top.parse)
	}
	return s.top.bytes()
}

// Accepting reports whether the text may end here.
func (s State) Accepting() bool { return s.grammar.machine.accepting(s.top) }
