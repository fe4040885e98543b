package chat

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/ardanlabs/jinja"
)

// A render pays from one budget, counted in bytes, for the text and values that
// it reads or builds and for the code that it runs. That bounds its memory and
// its time alike, and by the same amount on every machine.
const (
	baseBudget         = 64 << 20
	budgetPerInputByte = 32
	valueCost          = 48
	stepCost           = 16 // a token of the template

	maxCallDepth  = 64
	maxValueDepth = 200
	maxRange      = 100_000 // as in jinja2's sandbox
)

var errOverBudget = errors.New("it does too much work or builds too much text; it may loop without end")

type value = jinja.Value

// renderer is the state of one render. Its methods record the first error and
// return a harmless result; the render stops when control is back in the library.
type renderer struct {
	ctx        context.Context
	budget     int
	callDepth  int
	namespaces map[*jinja.Dict]bool
	now        func() time.Time
	err        error
}

// arguments are those of a call from the template.
type arguments struct {
	positional []value
	keyword    map[string]value
}

// at returns a positional argument, or Undefined.
func (a arguments) at(i int) value {
	if i < len(a.positional) {
		return a.positional[i]
	}
	return jinja.Undefined()
}

// get returns an argument given by position or by name, or Undefined.
func (a arguments) get(i int, name string) value {
	if v, ok := a.keyword[name]; ok {
		return v
	}
	return a.at(i)
}

// from drops the first n positional arguments.
func (a arguments) from(n int) arguments {
	return arguments{a.positional[min(n, len(a.positional)):], a.keyword}
}

func given(v value) bool { return !v.IsUndefined() && !v.IsNone() }

func (r *renderer) function(body func(arguments) value) value {
	return jinja.NewCallable("function", func(positional []value, keyword map[string]value) (value, error) {
		result := body(arguments{positional, keyword})
		return result, r.err
	})
}

func (r *renderer) fail(format string, args ...any) value {
	if r.err == nil {
		r.err = fmt.Errorf(format, args...)
	}
	return jinja.Undefined()
}

// spend pays for count things of a size, and reports whether to go on.
func (r *renderer) spend(count, size int) bool {
	if err := r.ctx.Err(); err != nil {
		r.fail("%w", err)
	} else if size > 0 && count > r.budget/size {
		r.fail("%w", errOverBudget)
	} else if count > 0 {
		r.budget -= count * size
	}
	return r.err == nil
}

// descend pays for a visit to a value at some depth inside another. A namespace
// can hold itself, and a list can hold the same list twice at every level.
func (r *renderer) descend(depth int) bool {
	if depth > maxValueDepth {
		r.fail("a value contains itself, or is nested more than %d deep", maxValueDepth)
	}
	return r.spend(1, valueCost)
}

// weigh pays for the whole of v, before the library walks it.
func (r *renderer) weigh(v value, depth int) {
	switch {
	case !r.descend(depth):
	case v.IsString():
		r.text(v)
	case v.IsList():
		for _, item := range v.AsList().Items {
			r.weigh(item, depth+1)
		}
	case v.IsDict():
		for key, item := range v.AsDict().Data {
			r.spend(len(key), 1)
			r.weigh(item, depth+1)
		}
	case v.IsCallable():
		r.spend(len(v.AsCallable().Name), 1)
	}
}

// text returns a string value, paying to read or copy it once.
func (r *renderer) text(v value) string {
	if !v.IsString() {
		r.fail("expected a string, got %s", typeName(v))
	} else if r.spend(len(v.AsString()), 1) {
		return v.AsString()
	}
	return ""
}

// integer returns an integer argument, or fallback if none was given.
func (r *renderer) integer(v value, fallback int) int {
	if n, ok := asInt(v); ok {
		return int(n)
	}
	if given(v) {
		r.fail("expected an integer, got %s", typeName(v))
	}
	return fallback
}

// bindPrimitives adds the functions that a rewritten template calls.
func (r *renderer) bindPrimitives(variables map[string]value) {
	for name, body := range map[string]func(arguments) value{
		"step":      func(a arguments) value { r.spend(r.integer(a.at(0), 0), stepCost); return jinja.Undefined() },
		"weigh":     func(a arguments) value { r.weigh(a.at(0), 0); return a.at(0) },
		"print":     func(a arguments) value { return jinja.NewString(r.str(a.at(0))) },
		"iterate":   func(a arguments) value { return jinja.NewList(r.elements(a.at(0))) },
		"unpack":    func(a arguments) value { return r.unpack(a.at(0), r.integer(a.at(1), 0)) },
		"attribute": func(a arguments) value { return r.attribute(a.at(0), a.at(1).AsString()) },
		"item":      func(a arguments) value { return r.item(a.at(0), a.at(1)) },
		"slice":     func(a arguments) value { return r.slice(a.at(0), a.at(1), a.at(2), a.at(3)) },
		"binary":    func(a arguments) value { return r.binary(a.at(0), a.at(1).AsString(), a.at(2)) },
		"filter":    func(a arguments) value { return r.filter(a.at(0).AsString(), a.at(1), a.from(2)) },
		"test":      func(a arguments) value { return jinja.NewBool(r.test(a.at(0).AsString(), a.at(1), a.at(2))) },
		"compare":   r.compareChain,
		"dict":      r.dictLiteral,
		"call":      r.call,
	} {
		variables[reservedPrefix+name] = r.function(body)
	}
}

func (r *renderer) call(a arguments) value {
	function := a.at(0)
	if !function.IsCallable() || isBigInt(function) {
		return r.fail("it calls %s, which is not a function that templates may use", typeName(function))
	}
	if r.callDepth == maxCallDepth {
		return r.fail("its macros call each other more than %d deep; it may recurse without end", maxCallDepth)
	}
	r.callDepth++
	result, err := function.AsCallable().Fn(a.from(1).positional, a.keyword)
	r.callDepth--
	if err != nil {
		return r.fail("%w", err)
	}
	return result
}

// globals returns the functions that transformers gives to a template.
func (r *renderer) globals() map[string]value {
	r.namespaces = map[*jinja.Dict]bool{}
	return map[string]value{
		"dict":            r.function(r.mergeDicts),
		"joiner":          r.function(r.joiner),
		"range":           r.function(r.rangeOf),
		"raise_exception": r.function(func(a arguments) value { return r.fail("%s", r.str(a.at(0))) }),
		"strftime_now":    r.function(func(a arguments) value { return r.strftime(r.text(a.at(0))) }),
		"namespace": r.function(func(a arguments) value {
			namespace := r.mergeDicts(a)
			r.namespaces[namespace.AsDict()] = true
			return namespace
		}),
	}
}

func (r *renderer) newDict() value {
	r.spend(10, valueCost) // Go allocates map slots eight at a time
	return jinja.NewDict()
}

func (r *renderer) dictLiteral(a arguments) value {
	dict := r.newDict()
	for i := 0; i < len(a.positional) && r.spend(2, valueCost); i += 2 {
		dict.AsDict().Set(r.str(a.at(i)), a.at(i+1))
	}
	return dict
}

func (r *renderer) mergeDicts(a arguments) value {
	merged := r.newDict()
	for _, source := range a.positional {
		if source.IsDict() {
			source = r.pairs(source)
		}
		for _, pair := range r.elements(source) {
			if pair = r.unpack(pair, 2); r.err == nil {
				merged.AsDict().Set(r.str(pair.AsList().Get(0)), pair.AsList().Get(1))
			}
		}
	}
	for _, key := range slices.Sorted(maps.Keys(a.keyword)) {
		merged.AsDict().Set(key, a.keyword[key])
	}
	return merged
}

func (r *renderer) joiner(a arguments) value {
	separator, next := a.get(0, "sep"), jinja.NewString("")
	if separator.IsUndefined() {
		separator = jinja.NewString(", ")
	}
	return r.function(func(arguments) value {
		result := next
		next = separator
		return result
	})
}

func (r *renderer) rangeOf(a arguments) value {
	start, stop, step := r.integer(a.at(0), 0), r.integer(a.at(1), 0), r.integer(a.at(2), 1)
	if len(a.positional) == 1 {
		start, stop = 0, start
	}
	var items []value
	for i := start; (step >= 0 && i < stop || step < 0 && i > stop) && r.spend(1, valueCost); i += step {
		if len(items) == maxRange {
			return r.fail("a range has more than %d numbers", maxRange)
		}
		items = append(items, jinja.NewInt(int64(i)))
	}
	return jinja.NewList(items)
}

func typeName(v value) string {
	switch {
	case v.IsUndefined():
		return "an undefined value"
	case v.IsNone():
		return "None"
	case v.IsBool():
		return "a boolean"
	case v.IsNumber(), isBigInt(v):
		return "a number"
	case v.IsString():
		return "a string"
	case v.IsList():
		return "a list"
	case v.IsDict():
		return "a dict"
	}
	return "a function"
}
