package grammar

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"slices"
	"sync"
	"unsafe"
)

const (
	// The work, in a Meter's units, of following one thread and of digesting one stack.
	threadWork, stackWork = 30, 100
	// maxClosureWork bounds the work between two bytes, which nothing can interrupt.
	maxClosureWork = 10_000_000
	// exactReach makes appendKey tell all counters apart.
	exactReach = 1 << 30
)

// parse is a position in a network: an Earley set whose items point into a graph of stacks. It
// takes any recursion and any ambiguity, and keeps only the stacks that a thread can return to.
type parse struct {
	// moved holds the threads that read the last byte, in a fixed order. They decide the rest,
	// which is computed when it is first needed, since a walker meets most positions many times.
	moved []thread
	once  sync.Once
	closure
}

// closure is all that may happen before the next byte.
type closure struct {
	readers []thread
	accepts bool
	// work is what computing it took. Above maxClosureWork, it is incomplete.
	work int
}

// thread is a node of a rule, and the place to return to when the rule ends.
type thread struct {
	node  int32
	stack *stack
	// leaf is the progress of the node's terminal, if it has begun.
	leaf *frame
}

// stack lists the threads that called one rule at one position, each at its node after the call.
// Left recursion makes a cycle of stacks.
type stack struct {
	returns []thread
	// digest is equal for two stacks only if the same texts may follow both.
	digest [16]byte
	rule   int32
	state  stackState
}

type stackState uint8

const (
	growing stackState = iota
	digesting
	provisional // Its digest leaves out a stack that was still being digested.
	sealed
)

func (n *network) terminal(t thread) *terminal { return &n.terminals[n.nodes[t.node].arg] }

// canRead reports whether a terminal that has not begun can take more than the empty text.
func (n *network) canRead(t thread) bool {
	if t.leaf == nil || t.leaf.kind != inText {
		return true
	}
	return t.leaf.items[0].room > 0 && !n.terminal(t).machine.Shapes[0].Text.OnlyEmptyText()
}

// closed returns p's closure.
func (n *network) closed(p *parse) *closure {
	p.once.Do(func() {
		var finished []thread
		for _, t := range p.moved {
			if t.leaf == nil || n.terminal(t).machine.accepting(t.leaf) {
				finished = append(finished, thread{node: n.nodes[t.node].next, stack: t.stack})
			}
		}
		p.closure = n.close(finished)
		for _, t := range p.moved {
			if t.leaf != nil {
				p.readers = append(p.readers, t)
			}
		}
	})
	return &p.closure
}

// close follows the threads up to the terminals that they may read next.
func (n *network) close(queue []thread) (c closure) {
	seen := map[thread]bool{}
	called := map[int32]*stack{}
	var stacks []*stack
	for len(queue) > 0 && c.work <= maxClosureWork {
		t := queue[len(queue)-1]
		queue = queue[:len(queue)-1]
		if c.work += threadWork; seen[t] {
			continue
		}
		seen[t] = true
		at := n.nodes[t.node]
		after := thread{node: at.next, stack: t.stack}
		switch at.op {
		case accept:
			c.accepts = true
		case end:
			if t.stack.state == sealed { // The caller of an empty rule has gone on by itself.
				queue = append(queue, t.stack.returns...)
			}
		case fork:
			queue = append(queue, after, thread{node: at.arg, stack: t.stack})
		case read:
			t.leaf = n.terminals[at.arg].start
			if c.readers = append(c.readers, t); n.terminals[at.arg].nullable() {
				queue = append(queue, after)
			}
		case call:
			s := called[at.arg]
			if s == nil {
				s = &stack{rule: at.arg}
				called[at.arg], stacks = s, append(stacks, s)
				queue = append(queue, thread{node: n.starts[at.arg], stack: s})
			}
			if s.returns = append(s.returns, after); n.nullable[at.arg] {
				queue = append(queue, after)
			}
		}
	}
	for _, s := range stacks {
		if c.work <= maxClosureWork {
			c.work += stackWork + threadWork*n.skipTailCalls(s)
		}
	}
	if c.work > maxClosureWork {
		return closure{work: c.work}
	}
	for _, s := range stacks {
		s.seal()
	}
	return c
}

// skipTailCalls replaces each return that would only end an earlier rule with that rule's returns,
// so that right recursion does not deepen the stack. It returns how many it has looked at.
func (n *network) skipTailCalls(s *stack) int {
	queue := s.returns
	s.returns = nil
	skipped := map[*stack]bool{}
	for i := 0; i < len(queue); i++ {
		if t := queue[i]; n.nodes[t.node].op != end || t.stack.state != sealed {
			s.returns = append(s.returns, t)
		} else if !skipped[t.stack] {
			skipped[t.stack], queue = true, append(queue, t.stack.returns...)
		}
	}
	return len(queue)
}

// seal digests s and the stacks under it. Those on a cycle take in s's digest, which covers them all.
func (s *stack) seal() {
	for _, open := range s.digestAll(nil) {
		if open.state = sealed; open != s {
			sum := sha256.Sum256(slices.Concat(open.digest[:], s.digest[:]))
			copy(open.digest[:], sum[:])
		}
	}
}

// digestAll digests depth first, and appends the stacks whose digests are provisional.
func (s *stack) digestAll(open []*stack) []*stack {
	if s == nil || s.state != growing {
		return open
	}
	// Until it has a digest, a stack goes by its rule, which no other at this position has.
	s.state = digesting
	binary.LittleEndian.PutUint32(s.digest[:], uint32(s.rule)+1)
	state := sealed
	for _, t := range s.returns {
		if open = t.stack.digestAll(open); t.stack != nil && t.stack != s && t.stack.state != sealed {
			state = provisional
		}
	}
	slices.SortFunc(s.returns, compareThreads)
	s.returns = slices.CompactFunc(s.returns, func(a, b thread) bool { return compareThreads(a, b) == 0 })
	key := append(make([]byte, 0, 128), s.digest[:4]...)
	for _, t := range s.returns {
		key = t.appendKey(key)
	}
	sum := sha256.Sum256(key)
	copy(s.digest[:], sum[:])
	if s.state = state; state == provisional {
		open = append(open, s)
	}
	return open
}

func (s *stack) key() []byte {
	if s == nil {
		return nil
	}
	return s.digest[:]
}

func compareThreads(a, b thread) int {
	return cmp.Or(cmp.Compare(a.node, b.node), bytes.Compare(a.stack.key(), b.stack.key()))
}

// appendKey encodes t without its leaf. The node says whether there is a stack.
func (t thread) appendKey(key []byte) []byte {
	return append(binary.AppendUvarint(key, uint64(t.node)), t.stack.key()...)
}

func (n *network) appendLeafKey(key []byte, t thread, reach int32) []byte {
	for f := t.leaf; f != nil; f = f.parent {
		key = n.terminal(t).machine.appendKey(append(key, 1), f, reach)
	}
	return append(key, 0)
}

func (n *network) appendKey(key []byte, p *parse, reach int32) []byte {
	key = binary.AppendUvarint(key, uint64(len(p.moved)))
	for _, t := range p.moved {
		key = n.appendLeafKey(t.appendKey(key), t, reach)
	}
	return key
}

func (m machine) stepRules(f *frame, b byte) *frame {
	var moved []thread
	for _, t := range m.network.closed(f.parse).readers {
		if t.leaf == nil {
			continue
		}
		reader := m.network.terminal(t).machine
		reader.check = m.check
		if t.leaf = reader.step(t.leaf, b); t.leaf != nil {
			moved = append(moved, t)
		}
	}
	return m.network.after(moved)
}

// stepToken is like step for a special token, which has no bytes.
func (m machine) stepToken(f *frame, token int32) *frame {
	if f.kind != inRules {
		return nil
	}
	return m.network.after(slices.DeleteFunc(slices.Clone(m.network.closed(f.parse).readers), func(t thread) bool {
		return t.leaf != nil || m.network.terminal(t).token != token
	}))
}

// after returns the frame of the threads that have moved, each once, or nil if there are none.
func (n *network) after(moved []thread) *frame {
	if len(moved) == 0 {
		return nil
	}
	var x, y []byte
	compare := func(a, b thread) int {
		if order := compareThreads(a, b); order != 0 {
			return order
		}
		x, y = n.appendLeafKey(x[:0], a, exactReach), n.appendLeafKey(y[:0], b, exactReach)
		return bytes.Compare(x, y)
	}
	slices.SortStableFunc(moved, compare)
	moved = slices.CompactFunc(moved, func(a, b thread) bool { return compare(a, b) == 0 })
	return &frame{kind: inRules, parse: &parse{moved: moved}}
}

// parseBytes returns the memory that p keeps.
func (n *network) parseBytes(p *parse) int {
	queue := slices.Clone(n.closed(p).readers)
	total := int(unsafe.Sizeof(*p))
	for _, t := range p.moved {
		total += int(unsafe.Sizeof(t)) + t.leaf.bytes()
	}
	seen := map[*stack]bool{nil: true}
	for i := 0; i < len(queue); i++ {
		if s := queue[i].stack; !seen[s] {
			seen[s], queue = true, append(queue, s.returns...)
			total += int(unsafe.Sizeof(*s))
		}
	}
	return total + len(queue)*int(unsafe.Sizeof(thread{}))
}
