package chat

import (
	"context"
	"fmt"
	"strings"

	"github.com/ardanlabs/jinja"

	"github.com/belay-engine/belay/host/internal/literal"
)

// A render pays from one budget, counted in bytes, for what it builds, reads
// and runs. That bounds its memory and its time, alike on every machine.
const (
	baseBudget         = 64 << 20
	budgetPerInputByte = 16
	budgetPerMessage   = 256 << 10 // Some templates look at all earlier messages for each one.
	maxBudget          = 512 << 20

	valueCost    = 48
	dictCost     = 512 // Go allocates map slots eight at a time.
	tokenCost    = 8
	blockCost    = 32
	readDiscount = 8 // Reading this many bytes costs as much as writing one.

	// maxIndentation bounds the white space that tojson adds in a render. It grows with
	// the depth of each value, and is copied several times.
	maxIndentation = 16 << 20
	maxCallDepth   = 64
	maxValueDepth  = 200
	maxRange       = 100_000 // as in jinja2's sandbox
)

// QuickBudget is the part of the budget that takes about ten milliseconds to spend.
const QuickBudget = 1 << 20

type value = jinja.Value

// renderer is the state of one render. Its methods record the first error and
// return a harmless result; the render stops when control is back in the library.
type renderer struct {
	*Template
	ctx                                   context.Context
	marker                                *literal.Marker
	slow                                  func() error // nil once it has been called
	budget, spent, indentation, callDepth int
	lastAttribute                         string // names a missing method in an error
	err                                   error

	namespaces map[*jinja.Dict]bool
	// keys holds the keys that are not strings, which the library's dicts cannot.
	keys map[dictKey]value
	// generator is the latest list that in jinja2 would be a generator.
	generator *jinja.List
	// textTails and listTails let a sum grow in place; see concatenate.
	textTails map[int]*strings.Builder
	listTails map[*value]int
}

// arguments are those of a call from the template.
type arguments struct {
	positional []value
	keyword    map[string]value
}

// get returns an argument given by position or by name, or Undefined.
func (a arguments) get(i int, name string) value {
	if v, ok := a.keyword[name]; ok || i >= len(a.positional) {
		return v
	}
	return a.positional[i]
}

func (a arguments) at(i int) value { return arguments{positional: a.positional}.get(i, "") }

// from drops the first n positional arguments.
func (a arguments) from(n int) arguments {
	return arguments{a.positional[min(n, len(a.positional)):], a.keyword}
}

func given(v value) bool { return !v.IsUndefined() && !v.IsNone() }

// hooks returns the functions that an instrumented template calls, and those
// that transformers gives to any template.
func (r *renderer) hooks() map[string]value {
	variables := map[string]value{"cycler": jinja.Undefined()}
	for name, body := range map[string]func(arguments) value{
		"__step":          func(a arguments) value { r.spend(r.integer(a.at(0)), 1); return jinja.None() },
		"__weigh":         func(a arguments) value { r.weigh(a.at(0), 0); return a.at(0) },
		"__print":         func(a arguments) value { return r.newString(r.marker.Splice(r.str(a.at(0)))) },
		"__iterate":       func(a arguments) value { return r.iterate(a.at(0), r.integer(a.at(1))) },
		"__assign":        r.assign,
		"__attribute":     func(a arguments) value { return r.attribute(a.at(0), a.at(1).AsString()) },
		"__filter":        func(a arguments) value { return r.filter(a.at(1).AsString(), a.at(0), a.from(2)) },
		"__test":          r.applyTest,
		"__item":          r.subscript,
		"__operate":       r.operate,
		"__call":          r.call,
		"__mapping":       func(a arguments) value { return r.newDict(a.positional) },
		"__dict":          r.copyDict,
		"namespace":       func(a arguments) value { v := r.copyDict(a); r.namespaces[v.AsDict()] = true; return v },
		"range":           r.rangeOf,
		"joiner":          func(a arguments) value { return r.library("joiner(a)", r.newString(r.strOr(a.get(0, "sep"), ", "))) },
		"raise_exception": func(a arguments) value { return r.fail("%s", r.marker.Plain(r.str(a.at(0)))) },
		"strftime_now":    func(a arguments) value { return r.strftime(r.text(a.at(0))) },
	} {
		// The library keeps the order of keywords for a function named "dict".
		variables[name] = r.function(strings.TrimPrefix(name, "__"), body)
	}
	variables["dict"] = variables["__dict"]
	return variables
}

func (r *renderer) function(name string, body func(arguments) value) value {
	return jinja.NewCallable(name, func(positional []value, keyword map[string]value) (value, error) {
		r.spend(len(keyword), 2*valueCost)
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
		r.fail("it does too much work or builds too much text for its limit of %d MiB: the conversation is too long for it, or it loops without end",
			(r.spent+r.budget)>>20)
	} else if size > 0 && count > 0 {
		r.budget, r.spent = r.budget-count*size, r.spent+count*size
	}
	if slow := r.slow; slow != nil && r.err == nil && r.spent > QuickBudget {
		r.slow, r.err = nil, slow()
	}
	return r.err == nil
}

// weigh pays for the whole of v before the library walks it, and returns the sum
// of its parts' depths. A namespace can hold itself, and a list can hold the same
// list twice at every level, so the walk could be endless.
func (r *renderer) weigh(v value, depth int) (levels int) {
	switch {
	case depth > maxValueDepth:
		r.fail("a value contains itself, or is nested more than %d deep", maxValueDepth)
	case !r.spend(1, valueCost):
	case v.IsString():
		r.spend(len(v.AsString()), 1)
	case v.IsList():
		for _, item := range v.AsList().Items {
			if levels += r.weigh(item, depth+1); r.err != nil {
				break
			}
		}
	case v.IsDict():
		for key, item := range v.AsDict().Data {
			if levels += r.weigh(item, depth+1); !r.spend(len(key), 1) {
				break
			}
		}
	}
	return levels + depth + 1
}

// library has the library evaluate an expression of the operands a to e, and pays
// for the result. The caller has paid for the work, and for any result that can
// be far larger than the operands.
func (r *renderer) library(expression string, operands ...value) (result value) {
	compiled, ok := r.expressions.Load(expression)
	if !ok {
		template, err := jinja.Compile("{{ result(" + expression + ") }}")
		if err != nil {
			return r.fail("%w", err)
		}
		compiled, _ = r.expressions.LoadOrStore(expression, template)
	}
	variables := map[string]value{"result": r.function("result", func(a arguments) value { result = a.at(0); return jinja.Undefined() })}
	for i, operand := range operands[:min(len(operands), 5)] {
		variables["abcde"[i:i+1]] = operand
	}
	if !r.spend(1, blockCost) {
		return result
	}
	if _, err := compiled.(*jinja.Template).RenderValues(variables); err != nil {
		return r.fail("%w", err)
	}
	if result.IsString() {
		r.spend(len(result.AsString()), 1)
	} else if result.IsList() {
		r.spend(result.AsList().Len(), valueCost)
	}
	return result
}

// call takes a function and its arguments.
func (r *renderer) call(a arguments) value {
	function := a.at(0)
	if spread := r.elements(a.keyword["__spread"]); r.spend(len(spread), valueCost) {
		a.positional = append(a.positional, spread...)
		delete(a.keyword, "__spread")
	}
	switch {
	case !function.IsCallable():
		return r.fail("it calls %s, which is not a function or method that templates may use (the last attribute read was %.40q)",
			typeName(function), r.lastAttribute)
	case r.callDepth == maxCallDepth:
		return r.fail("its macros call each other more than %d deep; it may recurse without end", maxCallDepth)
	case function.AsCallable().Name == "loop.changed":
		r.weigh(jinja.NewList(a.positional[1:]), 0)
	}
	if !r.spend(1, dictCost) {
		return jinja.Undefined()
	}
	r.callDepth++
	result, err := function.AsCallable().Fn(a.positional[1:], a.keyword)
	if r.callDepth--; err != nil {
		return r.fail("%w", err)
	}
	return result
}

func (r *renderer) rangeOf(a arguments) value {
	start, stop, step := 0, r.integer(a.at(0)), 1
	if len(a.positional) > 1 {
		start, stop = stop, r.integer(a.at(1))
	}
	if len(a.positional) > 2 {
		step = r.integer(a.at(2))
	}
	if step == 0 || (float64(stop)-float64(start))/float64(step) > maxRange || max(start, stop, -start, -stop) > 1<<53 {
		return r.fail("a range has more than %d numbers", maxRange)
	}
	return r.library("range(a, b, c)", jinja.FromGoValue(start), jinja.FromGoValue(stop), jinja.FromGoValue(step))
}
