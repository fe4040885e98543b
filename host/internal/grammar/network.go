package grammar

import (
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"github.com/belay-engine/belay/host/internal/grammar/dfa"
	"github.com/belay-engine/belay/host/internal/grammar/ebnf"
	"github.com/belay-engine/belay/host/internal/grammar/schema"
)

const (
	maxNodes = 100_000
	nodeCost = 16
)

// network is a context-free grammar as a graph for each rule. Its terminals are whole texts or
// JSON values, each read by a machine of its own. Every node leads to the end of its rule.
type network struct {
	nodes     []node
	terminals []terminal
	// starts has the first node of each rule, and nullable says whether it matches the empty text.
	starts   []int32
	nullable []bool
}

type node struct {
	op        nodeOp
	arg, next int32
}

type nodeOp uint8

const (
	accept nodeOp = iota // ends the whole text
	end                  // ends a rule
	fork                 // goes on at both arg and next
	read                 // reads terminal arg
	call                 // reads rule arg
)

// terminal is a text or a JSON value, or else, without a start, one special token.
type terminal struct {
	machine machine
	start   *frame
	token   int32
}

func (t terminal) nullable() bool { return t.start != nil && t.machine.accepting(t.start) }

func (n *network) bytes() int64 {
	total := int64(cap(n.nodes))*int64(unsafe.Sizeof(node{})) + 5*int64(len(n.starts))
	for _, t := range n.terminals {
		if total += int64(unsafe.Sizeof(t)); t.start != nil {
			total += t.machine.Bytes() + int64(unsafe.Sizeof(*t.machine.Table)) + int64(t.start.bytes())
		}
	}
	return total
}

type networkBuilder struct {
	network
	budget *dfa.Budget
	// shared finds a terminal by its description.
	shared map[string]int32
	// used lists the rules that the root leads to, and calls has the rules that each of them calls.
	used  []int32
	calls map[int32][]int32
	rule  int32
}

func newNetworkBuilder(budget *dfa.Budget) *networkBuilder {
	return &networkBuilder{budget: budget, shared: map[string]int32{}, calls: map[int32][]int32{}}
}

func compileEBNF(budget *dfa.Budget, text string) (machine, *frame, error) {
	rules, root, err := ebnf.Parse(text)
	if err != nil {
		return machine{}, nil, err
	}
	return newNetworkBuilder(budget).finish(rules, int32(root))
}

// finish builds the rules that root leads to, and returns the frame before any text.
func (b *networkBuilder) finish(rules []ebnf.Rule, root int32) (_ machine, _ *frame, err error) {
	b.nodes = []node{{op: accept}, {op: end}, {op: call, arg: root}}
	const ending, first = 1, 2
	b.starts = make([]int32, len(rules))
	b.used, b.calls[root] = []int32{root}, nil
	for i := 0; i < len(b.used); i++ {
		b.rule = b.used[i]
		if b.starts[b.rule], err = b.build(rules[b.rule].Body, ending); err != nil {
			return machine{}, nil, err
		}
	}
	finite := b.rulesThatEnd(func(terminal) bool { return true })
	endless := func(rule int32) bool { return !finite[rule] }
	if i := slices.IndexFunc(b.used, endless); i >= 0 {
		// An endless rule calls another, so following them leads to one that is the cause.
		rule := b.used[i]
		for seen := map[int32]bool{}; !seen[rule]; {
			seen[rule], rule = true, b.calls[rule][slices.IndexFunc(b.calls[rule], endless)]
		}
		return machine{}, nil, fmt.Errorf("line %d: rule %.80q recurses without end", rules[rule].Line, rules[rule].Name)
	}
	b.nullable = b.rulesThatEnd(terminal.nullable)
	n := new(b.network)
	start := &parse{}
	start.once.Do(func() { start.closure = n.close([]thread{{node: first}}) })
	if start.work > maxClosureWork {
		return machine{}, nil, errors.New("its first character has too many alternatives")
	}
	if !slices.ContainsFunc(start.readers, n.canRead) {
		return machine{}, nil, errOnlyEmpty
	}
	return machine{network: n}, &frame{kind: inRules, parse: start}, b.budget.Spend(start.work / nodeCost)
}

// rulesThatEnd reports for each rule whether it can end after only such terminals as pass.
func (b *networkBuilder) rulesThatEnd(passes func(terminal) bool) []bool {
	ends := make([]bool, len(b.nodes))
	waiting := make([][]int32, len(b.nodes))
	var queue []int32
	for id, n := range b.nodes {
		switch waiting[n.next] = append(waiting[n.next], int32(id)); n.op {
		case fork:
			waiting[n.arg] = append(waiting[n.arg], int32(id))
		case call:
			waiting[b.starts[n.arg]] = append(waiting[b.starts[n.arg]], int32(id))
		case end:
			ends[id], queue = true, append(queue, int32(id))
		}
	}
	for i := 0; i < len(queue); i++ {
		for _, id := range waiting[queue[i]] {
			n := b.nodes[id]
			if !ends[id] && (n.op == fork || ends[n.next] &&
				(n.op == call && ends[b.starts[n.arg]] || n.op == read && passes(b.terminals[n.arg]))) {
				ends[id], queue = true, append(queue, id)
			}
		}
	}
	byRule := make([]bool, len(b.starts))
	for rule, start := range b.starts {
		byRule[rule] = ends[start]
	}
	return byRule
}

func (b *networkBuilder) add(op nodeOp, arg, next int32) int32 {
	b.nodes = append(b.nodes, node{op, arg, next})
	return int32(len(b.nodes) - 1)
}

// build returns the first node of e, which goes on at next.
func (b *networkBuilder) build(e *ebnf.Expr, next int32) (_ int32, err error) {
	if err := b.budget.Spend(nodeCost + len(e.Subs)); err != nil {
		return 0, onLine(e, err)
	}
	if len(b.nodes) > maxNodes {
		return 0, onLine(e, fmt.Errorf("with repeats expanded, it passes the limit of %d elements", maxNodes))
	}
	switch {
	case e.Op == ebnf.Sequence:
		for _, sub := range slices.Backward(e.Subs) {
			if next, err = b.build(sub, next); err != nil {
				return 0, err
			}
		}
		return next, nil
	case e.Op == ebnf.Choice:
		return b.choice(e, next)
	case e.Op == ebnf.Repeat && e.Subs[0].Op != ebnf.Class:
		return b.repeat(e, next)
	case e.Op == ebnf.Call:
		rule := int32(e.Index)
		if _, used := b.calls[rule]; !used {
			b.used, b.calls[rule] = append(b.used, rule), nil
		}
		b.calls[b.rule] = append(b.calls[b.rule], rule)
		return b.add(call, rule, next), nil
	case e.Op == ebnf.Terminal:
		return b.add(read, int32(e.Index), next), nil
	case e.Op == ebnf.Literal && e.Text == "":
		return next, nil
	}
	id, err := b.text(e)
	return b.add(read, id, next), onLine(e, err)
}

func onLine(e *ebnf.Expr, err error) error {
	if err == nil || e.Line == 0 {
		return err
	}
	return fmt.Errorf("line %d: %w", e.Line, err)
}

// choice makes one terminal of all the options that are literals, so a long list is one reader.
func (b *networkBuilder) choice(e *ebnf.Expr, next int32) (int32, error) {
	var literals []string
	var options []int32
	for _, sub := range e.Subs {
		if sub.Op == ebnf.Literal && sub.Text != "" {
			literals = append(literals, sub.Text)
			continue
		}
		option, err := b.build(sub, next)
		if err != nil {
			return 0, err
		}
		options = append(options, option)
	}
	if literals != nil {
		id, err := b.literals(literals...)
		if err != nil {
			return 0, onLine(e, err)
		}
		options = append(options, b.add(read, id, next))
	}
	first := options[0]
	for _, option := range options[1:] {
		first = b.add(fork, option, first)
	}
	return first, nil
}

func (b *networkBuilder) repeat(e *ebnf.Expr, after int32) (next int32, err error) {
	next, copies := after, e.Max
	if e.Max == ebnf.Unbounded {
		loop := b.add(fork, after, after)
		if next, err = b.build(e.Subs[0], loop); err != nil {
			return 0, err
		}
		if b.nodes[loop].arg, copies = next, e.Min-1; e.Min == 0 {
			return loop, nil
		}
	}
	for ; copies > 0; copies-- {
		if next, err = b.build(e.Subs[0], next); err != nil {
			return 0, err
		}
		if copies > e.Min {
			next = b.add(fork, next, after)
		}
	}
	return next, nil
}

// text returns the terminal of a literal, a regex, a class or a repeated class. The last has
// counters and no copies, so it shares its masks between lengths as a JSON string does.
func (b *networkBuilder) text(e *ebnf.Expr) (int32, error) {
	if e.Op == ebnf.Literal {
		return b.literals(e.Text)
	}
	expr, least, most := e.Text, 0, schema.Unbounded
	if e.Op == ebnf.Repeat {
		if expr, least = e.Subs[0].Text+"*", e.Min; e.Max != ebnf.Unbounded {
			most = e.Max
		}
	}
	return b.terminal(fmt.Sprint("regex ", least, most, " ", expr), func() (terminal, error) {
		d, err := dfa.Regex(b.budget, expr)
		if err != nil {
			return terminal{}, err
		}
		if d.Empty() || e.Op == ebnf.Repeat && d.OnlyEmptyText() {
			return terminal{}, errors.New("a class or regex matches no text")
		}
		return textTerminal(d, int32(least), int32(most)), nil
	})
}

func (b *networkBuilder) literals(texts ...string) (int32, error) {
	return b.automaton(fmt.Sprintf("literals %q", texts), func() (*dfa.DFA, error) { return dfa.Literals(b.budget, texts...) })
}

func (b *networkBuilder) automaton(description string, build func() (*dfa.DFA, error)) (int32, error) {
	return b.terminal(description, func() (terminal, error) {
		d, err := build()
		return textTerminal(d, 0, schema.Unbounded), err
	})
}

// terminal returns the terminal with a description, making it the first time.
func (b *networkBuilder) terminal(description string, build func() (terminal, error)) (int32, error) {
	if err := b.budget.Spend(len(description)); err != nil {
		return 0, err
	}
	id, ok := b.shared[description]
	if !ok {
		t, err := build()
		if err != nil {
			return 0, err
		}
		id = int32(len(b.terminals))
		b.shared[description], b.terminals = id, append(b.terminals, t)
	}
	return id, nil
}

func textTerminal(d *dfa.DFA, least, most int32) terminal {
	table := &schema.Table{Shapes: []schema.Shape{{Text: dfa.Unmeasured(d), Min: least, Max: most}}}
	return terminal{machine: machine{Table: table}, start: &frame{kind: inText, items: []item{{need: least, room: most}}}}
}
