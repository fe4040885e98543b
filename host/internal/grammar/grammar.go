// Package grammar constrains generation to a JSON Schema, a regular expression or a list of
// choices. It reads bytes, allows only valid UTF-8, and allows only what can still be completed.
//
// Nesting in JSON is visible in the text, so all readings of a prefix are at the same depth. A
// state is therefore one stack of frames, each with the set of shapes that the value at its depth
// may still have, and ambiguity adds to a frame without multiplying stacks.
package grammar

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"sync"
	"unicode/utf8"
	"unsafe"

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

// Spec says what the output must be. Exactly one field is set.
type Spec struct {
	JSONSchema []byte
	// Regex, in Go's syntax, matches the whole output.
	Regex   string
	Choices []string
}

// Compiler compiles grammars for one vocabulary. It is safe for concurrent use.
type Compiler struct {
	tokens  [][]byte
	trie    func() *trie
	cache   *cache
	walkers sync.Pool
}

// NewCompiler returns a Compiler that keeps up to cacheBytes of grammars and masks. tokens holds
// the bytes of each token in the model's vocabulary, or nil for one that is never allowed, and
// must not change afterwards.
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
	table, start, err := spec.compile(budget)
	if err == nil {
		err = budget.Spend(0) // No grammar depends on how much budget there was.
	}
	if err != nil {
		return nil, err
	}
	g := &Grammar{compiler: c, digest: digest, machine: machine{table}, bytes: table.Bytes(), start: start}
	c.cache.put(digest[:], g, g.bytes)
	return g, nil
}

func (s Spec) digest() (digest [sha256.Size]byte, err error) {
	h := sha256.New()
	fields := 0
	for _, n := range []int{len(s.JSONSchema), len(s.Regex), len(s.Choices)} {
		fields += min(n, 1)
	}
	if fields != 1 {
		return digest, fmt.Errorf("exactly one of a JSON schema, a regex and choices is needed, not %d", fields)
	}
	for _, text := range append([]string{string(s.JSONSchema), s.Regex}, s.Choices...) {
		_, _ = fmt.Fprintf(h, "%d:%s", len(text), text) // A hash never fails.
	}
	h.Sum(digest[:0])
	return digest, nil
}

func (s Spec) compile(budget *dfa.Budget) (*schema.Table, *frame, error) {
	switch {
	case s.Regex != "":
		d, err := dfa.Regex(budget, s.Regex)
		if err != nil {
			return nil, nil, fmt.Errorf("regex: %w", err)
		}
		if d.Empty() {
			return nil, nil, errors.New("regex: it matches no text")
		}
		return plainText(d)
	case len(s.Choices) > 0:
		d, err := choices(budget, s.Choices)
		if err != nil {
			return nil, nil, fmt.Errorf("choices: %w", err)
		}
		return plainText(d)
	}
	table, err := schema.Compile(budget, s.JSONSchema)
	if err != nil {
		return nil, nil, fmt.Errorf("JSON schema: %w", err)
	}
	return table, &frame{kind: inDocument}, nil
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

func plainText(d *dfa.DFA) (*schema.Table, *frame, error) {
	if len(d.Edges(0, 0, utf8.MaxRune)) == 0 {
		return nil, nil, errors.New("the constraint allows only the empty text, so there is nothing to generate")
	}
	table := &schema.Table{Shapes: []schema.Shape{{Text: dfa.Unmeasured(d), Max: schema.Unbounded}}}
	return table, &frame{kind: inText, items: []item{{room: schema.Unbounded}}}, nil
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
	if token < 0 || int(token) >= len(tokens) || len(tokens[token]) == 0 {
		return s, false
	}
	return s.NextBytes(tokens[token])
}

// NextBytes returns the state after b. If b is not allowed, it returns s and false.
func (s State) NextBytes(b []byte) (State, bool) {
	f := s.top
	for _, c := range b {
		if f = s.grammar.machine.step(f, c); f == nil {
			return s, false
		}
	}
	return State{s.grammar, f}, true
}

// Bytes returns the memory that s takes besides its grammar, which grows with the text's nesting.
func (s State) Bytes() (n int) {
	for f := s.top; f != nil; f = f.parent {
		n += int(unsafe.Sizeof(*f)) + cap(f.items)*int(unsafe.Sizeof(item{}))
	}
	return n
}

// Accepting reports whether the text may end here.
func (s State) Accepting() bool { return s.grammar.machine.accepting(s.top) }
