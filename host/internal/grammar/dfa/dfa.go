// Package dfa builds deterministic automata over Unicode scalar values. Every automaton is
// trimmed, so that any state can reach an accepting one, and is built within a Budget.
package dfa

import (
	"cmp"
	"fmt"
	"slices"
	"sort"
	"unicode"
)

const (
	maxStates = 100_000
	// maxSteps takes a few tenths of a second. A step also stands for about four bytes kept.
	maxSteps  = 8_000_000
	stateCost = 16
	edgeCost  = 3

	surrogateLo, surrogateHi = 0xD800, 0xDFFF
)

// Budget bounds the time and memory of one compilation. The zero value is a full budget.
type Budget struct {
	// Limit is the most steps, if it is not zero.
	Limit int
	spent int
}

// Passed reports whether more steps have been spent than the budget has.
func (b *Budget) Passed() bool { return b.spent > cmp.Or(b.Limit, maxSteps) }

// Spend charges for n steps of work, and fails from the moment that the budget is passed.
func (b *Budget) Spend(n int) error {
	if b.spent += n; b.Passed() {
		return fmt.Errorf("compiling passes the limit of %d steps", cmp.Or(b.Limit, maxSteps))
	}
	return nil
}

// Edge leads to a state on the characters from Lo to Hi, inclusive.
type Edge struct {
	Lo, Hi rune
	To     int32
}

type state struct {
	edges  []Edge // sorted and disjoint
	accept bool
}

// DFA is an immutable automaton that starts in state 0, unless it is empty.
type DFA struct{ states []state }

// Any returns the automaton of all texts.
func Any() *DFA {
	edges := []Edge{{0, surrogateLo - 1, 0}, {surrogateHi + 1, unicode.MaxRune, 0}}
	return &DFA{[]state{{edges, true}}}
}

// Empty reports whether d accepts no text.
func (d *DFA) Empty() bool { return len(d.states) == 0 }

// OnlyEmptyText reports whether d, which is not empty, accepts no text that has a character.
func (d *DFA) OnlyEmptyText() bool { return len(d.states[0].edges) == 0 }

// Accepts reports whether a text may end in state q.
func (d *DFA) Accepts(q int32) bool { return d.states[q].accept }

// Edges returns the edges of state q that take some character from lo to hi.
func (d *DFA) Edges(q int32, lo, hi rune) []Edge {
	edges := d.states[q].edges
	edges = edges[sort.Search(len(edges), func(i int) bool { return edges[i].Hi >= lo }):]
	return edges[:sort.Search(len(edges), func(i int) bool { return edges[i].Lo > hi })]
}

// Match reports whether d accepts text.
func (d *DFA) Match(text string) bool {
	if d.Empty() {
		return false
	}
	var q int32
	for _, r := range text {
		edges := d.Edges(q, r, r)
		if len(edges) == 0 {
			return false
		}
		q = edges[0].To
	}
	return d.Accepts(q)
}

// Build makes the automaton of the states that start leads to. visit reports whether a state
// accepts, and calls edge for its edges in rising order.
func Build[S comparable](budget *Budget, start S, visit func(s S, edge func(lo, hi rune, to S)) bool) (*DFA, error) {
	ids := map[S]int32{start: 0}
	queue := []S{start}
	var edges []Edge
	add := func(lo, hi rune, to S) {
		id, ok := ids[to]
		if !ok {
			id = int32(len(queue))
			ids[to] = id
			queue = append(queue, to)
		}
		if n := len(edges) - 1; n >= 0 && edges[n].To == id && edges[n].Hi+1 == lo {
			edges[n].Hi = hi
		} else {
			edges = append(edges, Edge{lo, hi, id})
		}
	}
	var states []state
	for i := 0; i < len(queue); i++ {
		edges = edges[:0]
		accept := visit(queue[i], add)
		states = append(states, state{slices.Clone(edges), accept})
		if len(queue) > maxStates {
			return nil, fmt.Errorf("the automaton passes the limit of %d states", maxStates)
		}
		if err := budget.Spend(stateCost + edgeCost*len(edges)); err != nil {
			return nil, err
		}
	}
	return &DFA{trim(states)}, nil
}

// distances returns the length of each state's shortest way to acceptance, or never.
func distances(states []state) []int32 {
	sources := make([][]int32, len(states))
	dist := make([]int32, len(states))
	var queue []int32
	for q, s := range states {
		for _, e := range s.edges {
			if from := sources[e.To]; len(from) == 0 || from[len(from)-1] != int32(q) {
				sources[e.To] = append(from, int32(q))
			}
		}
		if dist[q] = never; s.accept {
			dist[q] = 0
			queue = append(queue, int32(q))
		}
	}
	for i := 0; i < len(queue); i++ {
		for _, q := range sources[queue[i]] {
			if dist[q] == never {
				dist[q] = dist[queue[i]] + 1
				queue = append(queue, q)
			}
		}
	}
	return dist
}

// trim drops the states that cannot reach acceptance. All states are reachable from the start.
func trim(states []state) []state {
	ids := distances(states)
	var live int32
	for q := range ids {
		if ids[q] != never {
			ids[q] = live
			live++
		}
	}
	kept := make([]state, 0, live)
	for q, s := range states {
		if ids[q] == never {
			continue
		}
		s.edges = slices.DeleteFunc(s.edges, func(e Edge) bool { return ids[e.To] == never })
		for i := range s.edges {
			s.edges[i].To = ids[s.edges[i].To]
		}
		kept = append(kept, s)
	}
	return kept
}

// Literals returns the automaton of the given texts, which must be valid UTF-8.
func Literals(budget *Budget, texts ...string) (*DFA, error) {
	sorted := make([][]rune, len(texts))
	for i, text := range texts {
		sorted[i] = []rune(text)
	}
	slices.SortFunc(sorted, slices.Compare)
	// A state is the run of texts that share their first depth characters.
	type run struct{ from, to, depth int }
	return Build(budget, run{0, len(sorted), 0}, func(s run, edge func(lo, hi rune, to run)) bool {
		i := s.from
		for i < s.to && len(sorted[i]) == s.depth {
			i++
		}
		accept := i > s.from
		for i < s.to {
			from, r := i, sorted[i][s.depth]
			for i < s.to && sorted[i][s.depth] == r {
				i++
			}
			edge(r, r, run{from, i, s.depth + 1})
		}
		return accept
	})
}

// Intersect returns the automaton of the texts that both a and b accept.
func Intersect(budget *Budget, a, b *DFA) (*DFA, error) {
	if b.Empty() {
		return b, nil
	}
	return product(budget, a, b, false)
}

// Subtract returns the automaton of the texts that a accepts and b does not.
func Subtract(budget *Budget, a, b *DFA) (*DFA, error) {
	if b.Empty() {
		return a, nil
	}
	return product(budget, a, b, true)
}

func product(budget *Budget, a, b *DFA, subtract bool) (*DFA, error) {
	if a.Empty() {
		return a, nil
	}
	const rejected = -1 // by b
	type pair struct{ a, b int32 }
	return Build(budget, pair{}, func(s pair, edge func(lo, hi rune, to pair)) bool {
		_ = budget.Spend(len(a.states[s.a].edges)) // Build checks the budget after each state.
		for _, e := range a.states[s.a].edges {
			var others []Edge
			if s.b != rejected {
				others = b.Edges(s.b, e.Lo, e.Hi)
			}
			lo := e.Lo
			for _, o := range others {
				if subtract && lo < o.Lo {
					edge(lo, o.Lo-1, pair{e.To, rejected})
				}
				edge(max(lo, o.Lo), min(e.Hi, o.Hi), pair{e.To, o.To})
				lo = o.Hi + 1
			}
			if subtract && lo <= e.Hi {
				edge(lo, e.Hi, pair{e.To, rejected})
			}
		}
		return a.Accepts(s.a) && (s.b != rejected && b.Accepts(s.b)) != subtract
	})
}
