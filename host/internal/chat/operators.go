package chat

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"github.com/ardanlabs/jinja"
)

// asInt counts booleans as integers, as Python does.
func asInt(v value) (int64, bool) {
	switch {
	case v.IsInt():
		return v.AsInt(), true
	case v.IsBool() && v.AsBool():
		return 1, true
	}
	return 0, v.IsBool()
}

func asFloat(v value) (float64, bool) {
	if v.IsFloat() {
		return v.AsFloat(), true
	}
	n, ok := asInt(v)
	return float64(n), ok
}

func (r *renderer) binary(left value, operator string, right value) value {
	switch {
	case operator == "~":
		return jinja.NewString(r.str(left) + r.str(right))
	case operator == "+" && left.IsString() && right.IsString():
		return jinja.NewString(r.text(left) + r.text(right))
	case operator == "+" && left.IsList() && right.IsList():
		return jinja.NewList(slices.Concat(r.walk(left), r.walk(right)))
	case operator == "*" && (left.IsString() || left.IsList()):
		return r.repeat(left, right)
	case operator == "*" && (right.IsString() || right.IsList()):
		return r.repeat(right, left)
	case operator == "%" && left.IsString():
		return r.percentFormat(r.text(left), right)
	}
	return r.arithmetic(left, operator, right)
}

func (r *renderer) repeat(sequence, times value) value {
	count := max(r.integer(times, 0), 0)
	switch {
	case sequence.IsString() && r.spend(count, len(sequence.AsString())):
		return jinja.NewString(strings.Repeat(sequence.AsString(), count))
	case sequence.IsList() && r.spend(count, sequence.AsList().Len()*valueCost):
		return jinja.NewList(slices.Repeat(sequence.AsList().Items, count))
	}
	return jinja.Undefined()
}

func (r *renderer) arithmetic(left value, operator string, right value) value {
	x, leftOK := asFloat(left)
	y, rightOK := asFloat(right)
	var result float64
	switch operator {
	case "+":
		result = x + y
	case "-":
		result = x - y
	case "*":
		result = x * y
	case "/":
		result = x / y
	case "//":
		result = math.Floor(x / y)
	case "%":
		result = x - y*math.Floor(x/y)
	case "**":
		result = math.Pow(x, y)
	}
	switch {
	case !leftOK || !rightOK:
		return r.fail("cannot apply %s to %s and %s", operator, typeName(left), typeName(right))
	case math.IsNaN(result) || math.IsInf(result, 0):
		return r.fail("%v %s %v is not a number", x, operator, y)
	case left.IsFloat() || right.IsFloat() || operator == "/" || operator == "**" && y < 0:
		return jinja.NewFloat(result)
	case max(math.Abs(x), math.Abs(y), math.Abs(result)) >= 1<<53: // below that, float64 is exact
		return r.fail("%v %s %v needs integers over 53 bits", x, operator, y)
	}
	return jinja.NewInt(int64(result))
}

// compareChain takes operands with operators between them, as in a < b <= c.
func (r *renderer) compareChain(a arguments) value {
	for i := 1; i < len(a.positional); i += 2 {
		if !r.test(a.at(i).AsString(), a.at(i-1), a.at(i+1)) {
			return jinja.NewBool(false)
		}
	}
	return jinja.NewBool(true)
}

// test applies a comparison operator, or one of the tests that follow "is".
func (r *renderer) test(name string, v, other value) bool {
	switch name {
	case "==", "eq", "equalto":
		return r.equal(v, other, 0)
	case "!=", "ne":
		return !r.equal(v, other, 0)
	case "<", "lt", "lessthan":
		return r.order(v, other) < 0
	case "<=", "le":
		return r.order(v, other) <= 0
	case ">", "gt", "greaterthan":
		return r.order(v, other) > 0
	case ">=", "ge":
		return r.order(v, other) >= 0
	case "in":
		return r.contains(other, v)
	case "not in":
		return !r.contains(other, v)
	case "sameas":
		return v.IsBool() == other.IsBool() && r.equal(v, other, 0)
	case "odd":
		return r.arithmetic(v, "%", jinja.NewInt(2)).IsTruthy()
	case "even":
		return !r.arithmetic(v, "%", jinja.NewInt(2)).IsTruthy()
	case "divisibleby":
		return !r.arithmetic(v, "%", other).IsTruthy()
	}
	return r.testType(name, v)
}

func (r *renderer) testType(name string, v value) bool {
	switch name {
	case "defined":
		return !v.IsUndefined()
	case "undefined":
		return v.IsUndefined()
	case "none":
		return v.IsNone()
	case "boolean":
		return v.IsBool()
	case "true", "false":
		return v.IsBool() && v.AsBool() == (name == "true")
	case "integer":
		return v.IsInt() || isBigInt(v)
	case "float":
		return v.IsFloat()
	case "number":
		return v.IsNumber() || v.IsBool() || isBigInt(v)
	case "string":
		return v.IsString()
	case "mapping":
		return v.IsDict()
	case "iterable", "sequence":
		return v.IsList() || v.IsDict() || v.IsString() || v.IsUndefined()
	case "callable":
		return v.IsCallable() && !isBigInt(v)
	}
	r.fail("the test %.40q is not supported", name)
	return false
}

func (r *renderer) equal(a, b value, depth int) bool {
	switch {
	case !r.descend(depth):
		return false
	case a.IsString() && b.IsString():
		return len(a.AsString()) == len(b.AsString()) && r.text(a) == b.AsString()
	case a.IsList() && b.IsList():
		return slices.EqualFunc(a.AsList().Items, b.AsList().Items, func(x, y value) bool { return r.equal(x, y, depth+1) })
	case a.IsDict() && b.IsDict():
		x, y := a.AsDict(), b.AsDict()
		return x == y || x.Len() == y.Len() && !slices.ContainsFunc(x.Keys, func(key string) bool {
			return !r.spend(len(key), 1) || !r.equal(x.Data[key], y.Data[key], depth+1)
		})
	}
	x, aIsNumber := asFloat(a)
	y, bIsNumber := asFloat(b)
	if aIsNumber && bIsNumber && a.IsInt() != b.IsInt() {
		return x == y
	}
	return a.Equals(b)
}

func (r *renderer) order(a, b value) int {
	if !r.spend(1, valueCost) {
		return 0
	}
	if a.IsString() && b.IsString() {
		return strings.Compare(r.text(a), b.AsString())
	}
	x, aIsNumber := asFloat(a)
	y, bIsNumber := asFloat(b)
	if !aIsNumber || !bIsNumber {
		r.fail("cannot order %s and %s", typeName(a), typeName(b))
	}
	return cmp.Compare(x, y)
}

func (r *renderer) contains(container, v value) bool {
	switch {
	case container.IsString():
		return strings.Contains(r.text(container), r.text(v))
	case container.IsDict():
		return !v.IsUndefined() && container.AsDict().Has(r.str(v))
	}
	return slices.ContainsFunc(r.elements(container), func(element value) bool { return r.equal(element, v, 0) })
}
