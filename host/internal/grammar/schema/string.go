package schema

import (
	"fmt"
	"slices"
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

func (b *builder) strings(r *rules) (Union, error) { return b.stringsWithin(r, nil, nil) }

// stringsWithin returns the strings of r that within accepts, unless it is nil, less some.
func (b *builder) stringsWithin(r *rules, within *dfa.DFA, except []string) (Union, error) {
	if r.types&text == 0 {
		return nil, nil
	}
	parts, length, err := b.stringAutomata(r)
	if err != nil || length.empty() {
		return nil, err
	}
	if within != nil {
		parts = append(parts, within)
	}
	listed := r.listed(text)
	except = append(spellings(r.unlisted, text), except...)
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
	for i, v := range slices.Concat(r.patterns, r.unmatched) {
		expr, _ := v.token.(string)
		d, err := b.pattern(v, expr)
		if err != nil {
			return nil, length, err
		}
		if i >= len(r.patterns) {
			halves, err := b.split(nil, d)
			if err != nil {
				return nil, length, err
			}
			d = halves[1]
		}
		parts = append(parts, d)
	}
	for _, v := range r.formats {
		name, _ := v.token.(string)
		f, known := formatNamed(name)
		if !known {
			continue
		}
		d, err := b.automaton(v, "format "+name, func() (*dfa.DFA, error) { return f.automaton(b.budget) })
		if err != nil {
			return nil, length, err
		}
		if parts = append(parts, d); f.maxLength > 0 {
			length.max = min(length.max, f.maxLength)
		}
	}
	return parts, length, nil
}

func (b *builder) pattern(v *value, expr string) (*dfa.DFA, error) {
	return b.automaton(v, "pattern "+expr, func() (*dfa.DFA, error) { return pattern(b.budget, expr) })
}

// automaton builds the automaton of a pattern or a format once.
func (b *builder) automaton(v *value, key string, build func() (*dfa.DFA, error)) (*dfa.DFA, error) {
	if err := b.budget.Spend(16 + len(key)/4); err != nil {
		return nil, err
	}
	if d, ok := b.automata[key]; ok {
		return d, nil
	}
	if len(b.automata) == maxPatterns {
		return nil, v.errorf("passes the limit of %d distinct patterns and formats", maxPatterns)
	}
	d, err := build()
	if err != nil {
		return nil, v.errorf("cannot be enforced: %w", err)
	}
	b.automata[key] = d
	return d, nil
}
