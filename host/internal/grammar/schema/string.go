package schema

import (
	"fmt"
	"unicode/utf8"

	"github.com/belay-engine/belay/host/internal/grammar/dfa"
)

// shared returns the shape with a description, making it the first time. Equal scalars then share
// their masks. build returns a shape without Text if no value fits.
func (b *builder) shared(description string, build func() (Shape, error)) (Union, error) {
	if err := b.budget.Spend(len(description)); err != nil {
		return nil, err
	}
	shapes, ok := b.scalars[description]
	if !ok {
		s, err := build()
		if err != nil {
			return nil, err
		}
		if s.Text != nil && !s.Text.Empty() && s.Text.CanEnd(0, s.Min, s.Max) {
			shapes = Union{b.add(s)}
		}
		b.scalars[description] = shapes
	}
	return shapes, nil
}

func (s *Shape) holds(content string) bool {
	n := int32(utf8.RuneCountInString(content))
	return s.Min <= n && n <= s.Max && s.Text.Match(content)
}

func (b *builder) strings(r *rules) (Union, error) { return b.stringsExcept(r, nil) }

func (b *builder) stringsExcept(r *rules, except []string) (Union, error) {
	if r.types&text == 0 {
		return nil, nil
	}
	parts, length, err := b.stringAutomata(r)
	if err != nil || length.empty() {
		return nil, err
	}
	listed := r.listed(text)
	description := fmt.Sprintf("string %v %q %q", length, listed, except)
	for _, part := range parts {
		description += fmt.Sprintf(" %p", part)
	}
	return b.shared(description, func() (Shape, error) {
		s := Shape{Kind: String, Min: length.min, Max: length.max}
		if s.Free = len(parts)+len(listed)+len(except) == 0; s.Free {
			s.Text = dfa.Unmeasured(dfa.Any())
			return s, nil
		}
		d, err := b.content(parts, listed, except)
		if err != nil {
			return s, err
		}
		if s.Text = dfa.Unmeasured(d); length != (span{0, Unbounded}) {
			if s.Text, err = dfa.Measure(b.budget, d, length.min); err != nil {
				return s, fmt.Errorf("a \"minLength\" of %d on a string with other constraints: %w", length.min, err)
			}
		}
		return s, nil
	})
}

// content returns the automaton of the texts that all parts accept and that are listed, if any
// are, less the exceptions.
func (b *builder) content(parts []*dfa.DFA, listed, except []string) (d *dfa.DFA, err error) {
	if d = dfa.Any(); listed != nil {
		if d, err = dfa.Literals(b.budget, listed...); err != nil {
			return nil, err
		}
	}
	for _, part := range parts {
		if d, err = dfa.Intersect(b.budget, d, part); err != nil {
			return nil, err
		}
	}
	excepted, err := dfa.Literals(b.budget, except...)
	if err != nil {
		return nil, err
	}
	return dfa.Subtract(b.budget, d, excepted)
}

// stringAutomata returns the automata of r's patterns and formats, and the lengths they allow.
func (b *builder) stringAutomata(r *rules) (parts []*dfa.DFA, length span, err error) {
	length = r.length
	for _, v := range r.patterns {
		d, err := b.automaton(v, func(expr string) (*dfa.DFA, error) { return pattern(b.budget, expr) })
		if err != nil {
			return nil, length, err
		}
		parts = append(parts, d)
	}
	for _, v := range r.formats {
		name, _ := v.token.(string)
		f, known := formatNamed(name)
		if !known {
			if assertsNothing(name, v.parent.byName["pattern"] != nil) {
				continue
			}
			return nil, length, v.errorf("is %.80q, which is not supported", name)
		}
		d, err := b.automaton(v, func(string) (*dfa.DFA, error) { return f.automaton(b.budget) })
		if err != nil {
			return nil, length, err
		}
		if parts = append(parts, d); f.maxLength > 0 {
			length.max = min(length.max, f.maxLength)
		}
	}
	return parts, length, nil
}

// automaton builds the automaton of a pattern or a format once.
func (b *builder) automaton(v *value, build func(string) (*dfa.DFA, error)) (*dfa.DFA, error) {
	source, _ := v.token.(string)
	if err := b.budget.Spend(16 + len(source)/4); err != nil {
		return nil, err
	}
	key := v.name + " " + source
	if d, ok := b.automata[key]; ok {
		return d, nil
	}
	if len(b.automata) == maxPatterns {
		return nil, v.errorf("passes the limit of %d distinct patterns and formats", maxPatterns)
	}
	d, err := build(source)
	if err != nil {
		return nil, v.errorf("cannot be enforced: %w", err)
	}
	b.automata[key] = d
	return d, nil
}
