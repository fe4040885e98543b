// Package nn is what a model is written with. A model is a function that runs once,
// at load: each call names some weights, and appends operators to a flat list.
// Short passes over the list then place the collectives, fuse, check the
// checkpoint and assign buffers, and a step runs what is left from first to last.
//
// The function runs once for each rank, and sees nothing of it: the layers take
// their own share of heads, columns or experts.
package nn

import (
	"cmp"
	"fmt"
	"iter"
	"strconv"

	"github.com/belay-engine/belay/plugin/device"
)

// Model collects a model's operators for one rank. After a call has failed the
// others still work, and [Model.Finish] returns the first error.
type Model struct {
	// Scope is the root, whose names have no prefix.
	Scope

	layout    Layout
	shape     Shape
	nodes     []node
	embedding *embed
	head      *head
	aliases   []alias
	skipped   []string
	err       error
}

// Layout says how a model is laid out on the devices.
type Layout struct {
	// Place is the rank to describe the model for. The zero value is a lone device.
	Place device.Place
	// ExpertParallel gives each rank whole experts, instead of a slice of every one.
	ExpertParallel bool
	// PadHead, if not nil, returns the size to pad attention heads of a size to.
	PadHead func(size int) int
}

// Shape is what the rest of the worker needs to know of one rank's share of a model.
type Shape struct {
	VocabSize, HiddenSize int
	// Mixers lists the attention layers of every kind, in order. A head's size includes any padding.
	Mixers []Mixer
	// MaxPositions and ShortPositions are as in [rope.Embedding], over all of the model's.
	MaxPositions, ShortPositions int
	// Experts lists the distinct shapes of the mixtures of experts.
	Experts []device.ExpertsShape
	// Optional lists the optional operators that the model uses.
	Optional []Optional
}

// New returns an empty model.
func New(layout Layout) *Model {
	layout.Place.Size = max(layout.Place.Size, 1)
	m := &Model{layout: layout}
	m.Scope = Scope{m: m}
	return m
}

// Finish ends the description, which must have had an Embed and a Head.
func (m *Model) Finish() (Shape, error) {
	m.nodes = fuseNorms(placeCollectives(m.nodes))
	m.shape.Optional = optionalOperators(m.nodes)
	return m.shape, m.err
}

// Alias says that a checkpoint may have other in its tensors' names where the model
// has name. Both are whole parts of a name, between its dots.
func (m *Model) Alias(name, other string) { m.aliases = append(m.aliases, alias{name, other}) }

// Skip lets the tensors under a name go unused. Any other unused tensor is refused.
func (m *Model) Skip(name string) { m.skipped = append(m.skipped, name+".") }

func (m *Model) fail(err error) { m.err = cmp.Or(m.err, err) }

// failToSplit records why the ranks cannot share the model.
func (m *Model) failToSplit(format string, args ...any) {
	m.fail(fmt.Errorf("--tensor-parallel-size is %d, but %s", m.layout.Place.Size, fmt.Sprintf(format, args...)))
}

// Scope is a module of the checkpoint. Its methods add layers whose weights are
// named within it.
type Scope struct {
	m      *Model
	prefix string
}

// In returns the module of that name.
func (s Scope) In(name string) Scope { return Scope{s.m, s.prefix + name + "."} }

// Layers yields the n numbered modules under a name.
func (s Scope) Layers(name string, n int) iter.Seq2[int, Scope] {
	return func(yield func(int, Scope) bool) {
		for i := 0; i < n && yield(i, s.In(name).In(strconv.Itoa(i))); i++ {
		}
	}
}

// Value is the result of an operator: a row for each token of a step.
type Value struct {
	m    *Model
	cols int
	// partial marks a value of which each rank has one term, until an all-reduce adds them.
	partial bool
	// kept marks a value that has rows only for the tokens in [Batch.Keep].
	kept bool
}

// node is an entry of the list.
type node struct {
	op      operator
	out, in []*Value
}

// operator enqueues its work on a step's tensors, which match its node's values.
type operator interface {
	run(s *step, out, in []device.Tensor)
}

// weighted is an operator with weights.
type weighted interface {
	// load checks them, and hands them to the loader's device if it has one.
	load(l *loader) error
}

// apply appends an operator with one result.
func (m *Model) apply(op operator, cols int, in ...*Value) *Value {
	return m.applyAll(op, []int{cols}, in...)[0]
}

// applyAll appends an operator with a result for each width.
func (m *Model) applyAll(op operator, widths []int, in ...*Value) []*Value {
	out := make([]*Value, len(widths))
	for i, cols := range widths {
		out[i] = &Value{m: m, cols: cols}
	}
	m.nodes = append(m.nodes, node{op, out, in})
	return out
}
