package dfa

import (
	"encoding/binary"
	"errors"
	"fmt"
	"regexp/syntax"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

const (
	maxRegexBytes   = 16 << 10
	maxInstructions = 50_000
	regexByteCost   = 32
)

// Regex returns the automaton of the texts that expr, in Go's syntax, matches as a whole.
func Regex(budget *Budget, expr string) (*DFA, error) { return determinize(budget, expr, false) }

// Search returns the automaton of the texts that hold a match of expr, in Go's syntax.
func Search(budget *Budget, expr string) (*DFA, error) { return determinize(budget, expr, true) }

func parse(budget *Budget, expr string) (*syntax.Prog, error) {
	if len(expr) > maxRegexBytes {
		return nil, fmt.Errorf("%d bytes pass the limit of %d", len(expr), maxRegexBytes)
	}
	if err := budget.Spend(regexByteCost*len(expr) + foldingCost(expr)); err != nil {
		return nil, err
	}
	re, err := syntax.Parse(expr, syntax.Perl)
	if bad, ok := errors.AsType[*syntax.Error](err); ok {
		return nil, fmt.Errorf("%s: %.40q", bad.Code, bad.Expr)
	} else if err != nil {
		return nil, err
	}
	size := instructions(re)
	if size > maxInstructions {
		return nil, fmt.Errorf("its repeats expand past the limit of %d instructions", maxInstructions)
	}
	if err := budget.Spend(stateCost * size); err != nil {
		return nil, err
	}
	return syntax.Compile(re.Simplify())
}

// foldingCost bounds the parser's work on the ranges of an expression that may ignore case: it
// folds them a character at a time, up to the last one that has a case.
func foldingCost(expr string) int {
	const flags, lastCased = "imsU-", 0x1E943
	folds := slices.ContainsFunc(strings.Split(expr, "(?")[1:], func(group string) bool {
		return strings.Contains(strings.TrimSuffix(group, strings.TrimLeft(group, flags)), "i")
	})
	if !folds {
		return 0
	}
	cost := 0
	for _, upper := range strings.Split(expr, "-")[1:] {
		last, _ := utf8.DecodeRuneInString(upper)
		if escaped, ok := strings.CutPrefix(upper, `\x{`); ok {
			digits, _, _ := strings.Cut(escaped, "}")
			n, _ := strconv.ParseUint(digits, 16, 21) // The parser reports bad digits.
			last = rune(n)
		}
		if upper != "" {
			cost += 2 * int(min(last, lastCased))
		}
	}
	return cost
}

// instructions estimates the size of re's program. The parser has bounded its depth.
func instructions(re *syntax.Regexp) int {
	n := 1
	if re.Op == syntax.OpLiteral {
		n = len(re.Rune)
	}
	for _, sub := range re.Sub {
		n += instructions(sub)
	}
	if re.Op == syntax.OpRepeat {
		n *= max(re.Min, re.Max, 1)
	}
	return min(n, maxInstructions+1)
}

// subset is a state of the subset construction.
type subset struct {
	// threads holds sorted program counters, four bytes each, before empty transitions: which of
	// those apply depends on the next character.
	threads string
	// previous stands for the last character, as far as assertions can tell it from others.
	previous rune
	// found is set once a search has matched, after which any text will do.
	found bool
}

type determinizer struct {
	budget   *Budget
	prog     *syntax.Prog
	search   bool
	alphabet *alphabet
	seen     []int // by program counter, the last closure that reached it
	closures int
	stack    []uint32
	targets  [][]uint32 // by class
	next     []subset   // by class
}

func determinize(budget *Budget, expr string, search bool) (*DFA, error) {
	prog, err := parse(budget, expr)
	if err != nil {
		return nil, err
	}
	a, err := newAlphabet(budget, prog)
	if err != nil {
		return nil, err
	}
	d := &determinizer{
		budget: budget, prog: prog, search: search, alphabet: a, seen: make([]int, len(prog.Inst)),
		targets: make([][]uint32, len(a.context)), next: make([]subset, len(a.context)),
	}
	return Build(budget, subset{threads: pack([]uint32{uint32(prog.Start)}), previous: -1}, d.visit)
}

func (d *determinizer) visit(s subset, edge func(lo, hi rune, to subset)) bool {
	if s.found {
		for _, e := range Any().states[0].edges {
			edge(e.Lo, e.Hi, s)
		}
		return true
	}
	for _, context := range d.alphabet.contexts {
		if d.advance(s, context) != nil {
			return false // Build reports the spent budget.
		}
	}
	for _, span := range d.alphabet.spans {
		if to := d.next[span.To]; to.found || to.threads != "" {
			edge(span.Lo, span.Hi, to)
		}
	}
	_, matched := d.closure(s, -1)
	return matched
}

// advance sets d.next for the classes of one context.
func (d *determinizer) advance(s subset, context rune) error {
	readers, matched := d.closure(s, context)
	for _, pc := range readers {
		if err := d.budget.Spend(len(d.alphabet.classes[pc])); err != nil {
			return err
		}
		for _, class := range d.alphabet.classes[pc] {
			if d.alphabet.context[class] == context {
				d.targets[class] = append(d.targets[class], d.prog.Inst[pc].Out)
			}
		}
	}
	for class, targets := range d.targets {
		if d.alphabet.context[class] != context {
			continue
		}
		if d.search {
			targets = append(targets, uint32(d.prog.Start))
		}
		if d.search && matched {
			d.next[class] = subset{found: true}
		} else {
			d.next[class] = subset{threads: pack(targets), previous: context}
		}
		d.targets[class] = targets[:0]
	}
	return d.budget.Spend(len(d.alphabet.spans))
}

// closure follows the empty transitions that hold before next, or -1 for the end of the text. It
// returns the instructions that read a character, and whether the program has matched.
func (d *determinizer) closure(s subset, next rune) (readers []uint32, matched bool) {
	d.closures++
	for threads := []byte(s.threads); len(threads) > 0; threads = threads[4:] {
		d.stack = append(d.stack, binary.LittleEndian.Uint32(threads))
	}
	holds := syntax.EmptyOpContext(s.previous, next)
	for len(d.stack) > 0 {
		pc := d.stack[len(d.stack)-1]
		d.stack = d.stack[:len(d.stack)-1]
		if d.seen[pc] == d.closures {
			continue
		}
		d.seen[pc] = d.closures
		d.budget.spent++
		switch inst := &d.prog.Inst[pc]; inst.Op {
		case syntax.InstAlt, syntax.InstAltMatch:
			d.stack = append(d.stack, inst.Out, inst.Arg)
		case syntax.InstCapture, syntax.InstNop:
			d.stack = append(d.stack, inst.Out)
		case syntax.InstEmptyWidth:
			if syntax.EmptyOp(inst.Arg)&^holds == 0 {
				d.stack = append(d.stack, inst.Out)
			}
		case syntax.InstMatch:
			matched = true
		case syntax.InstFail:
		default:
			readers = append(readers, pc)
		}
	}
	return readers, matched
}

func pack(pcs []uint32) string {
	slices.Sort(pcs)
	packed := make([]byte, 0, 4*len(pcs))
	for _, pc := range slices.Compact(pcs) {
		packed = binary.LittleEndian.AppendUint32(packed, pc)
	}
	return string(packed)
}
