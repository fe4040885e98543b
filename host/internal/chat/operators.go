package chat

import (
	"math"
	"slices"
	"strings"

	"github.com/ardanlabs/jinja"
)

// Where Python raises a TypeError, the library makes up a result. So operators
// check their operands here.

func isNumber(v value) bool { return v.IsNumber() || v.IsBool() }

// operate takes operands with operators between them. Only comparisons chain.
func (r *renderer) operate(a arguments) (result value) {
	for i := 1; i == 1 || i < len(a.positional) && result.IsTruthy(); i += 2 {
		result = r.binary(a.at(i-1), r.text(a.at(i)), a.at(i+1))
	}
	return result
}

func (r *renderer) binary(left value, operator string, right value) value {
	texts, lists := left.IsString() && right.IsString(), left.IsList() && right.IsList()
	switch level := precedence(operator); {
	case operator == "~", operator == "+" && texts:
		return r.concatenate(left, right)
	case operator == "+" && lists:
		return r.extend(left.AsList().Items, right.AsList().Items)
	case operator == "==", operator == "!=":
		return jinja.NewBool(r.equal(left, right) == (operator == "=="))
	case operator == "in", operator == "not in":
		return jinja.NewBool(r.contains(right, left) == (operator == "in"))
	case operator == "%" && left.IsString():
		return r.percentFormat(left.AsString(), right)
	case operator == "*" && isNumber(left) && !isNumber(right):
		return r.binary(right, operator, left)
	case operator == "*" && left.IsString() && isNumber(right):
		r.spend(r.integer(right), len(left.AsString()))
	case operator == "*" && left.IsList() && isNumber(right):
		r.spend(r.integer(right), left.AsList().Len()*valueCost)
	case level == comparison && texts:
		left, right = jinja.NewString(r.plain(left)), jinja.NewString(r.plain(right))
	case level == bracket || !isNumber(left) || !isNumber(right):
		return r.fail("cannot apply %.6s to %s and %s", operator, typeName(left), typeName(right))
	case level == product && operator != "*" && !right.IsTruthy():
		return r.fail("it divides by zero")
	}
	return r.library("a "+operator+" b", left, right)
}

// concatenate appends in place if left is the whole of an earlier result, so
// that a template which gathers its output in a variable takes linear time.
func (r *renderer) concatenate(left, right value) value {
	if !left.IsString() {
		left = jinja.NewString(r.str(left))
	}
	head, tail := left.AsString(), r.str(right)
	if r.marker.Opens(head) {
		tail = r.marker.Splice(tail)
	}
	builder := r.textTails[len(head)]
	if builder == nil || builder.String() != head {
		if builder = new(strings.Builder); !r.spend(len(head), 1) {
			return jinja.Undefined()
		}
		builder.Grow(len(head) + len(tail) + min(len(head)+len(tail), 64))
		builder.WriteString(head)
	}
	if r.spend(len(tail)+valueCost, 1) {
		builder.Grow(len(tail))
		builder.WriteString(tail)
	}
	if delete(r.textTails, len(head)); builder.Len() >= 256 {
		r.textTails[builder.Len()] = builder
	}
	return jinja.NewString(builder.String())
}

// extend is concatenate for lists.
func (r *renderer) extend(head, tail []value) value {
	if len(head) > 0 && r.listTails[&head[0]] == len(head) {
		delete(r.listTails, &head[0])
	} else if head = slices.Clip(head); len(tail) > 0 {
		r.spend(len(head), valueCost)
	}
	if len(tail) > 0 && r.spend(len(tail), 2*valueCost) {
		head = append(head, tail...)
		r.listTails[&head[0]] = len(head)
	}
	return jinja.NewList(head)
}

func (r *renderer) equal(a, b value) bool {
	switch {
	case a.IsString() && b.IsString():
		// A mark takes at most four times the bytes that it stands for.
		x, y := len(a.AsString()), len(b.AsString())
		return x <= 4*y && y <= 4*x && r.plain(a) == r.plain(b)
	case a.IsDict() && b.IsDict() && a.AsDict() == b.AsDict():
		return true
	case a.IsDict() && b.IsDict(), a.IsList() && b.IsList():
		r.weigh(a, 0)
	}
	return r.spend(1, tokenCost) && a.Equals(b)
}

func (r *renderer) contains(container, v value) bool {
	switch {
	case container.IsString():
		return strings.Contains(r.plain(container), r.plain(v))
	case container.IsDict():
		_, ok := r.lookUp(container, r.str(v))
		return ok && !v.IsUndefined()
	}
	return slices.ContainsFunc(r.elements(container), func(item value) bool { return r.equal(item, v) || r.err != nil })
}

// applyTest takes a value, a test's name, whether it is negated, and its argument.
func (r *renderer) applyTest(a arguments) value {
	return jinja.NewBool(r.test(a.at(1).AsString(), a.at(0), a.at(3)) != a.at(2).AsBool())
}

// test applies a test, as in "v is name(other)".
func (r *renderer) test(name string, v, other value) bool {
	switch name {
	case "defined", "undefined":
		return v.IsUndefined() == (name == "undefined")
	case "none":
		return v.IsNone()
	case "string":
		return v.IsString() && !isBigInt(v)
	case "number":
		return isNumber(v) || isBigInt(v)
	case "iterable", "sequence":
		return v.IsList() || v.IsDict() || v.IsUndefined() || v.IsString() && !isBigInt(v)
	case "eq", "equalto", "==", "ne", "!=":
		return r.equal(v, other) == (name != "ne" && name != "!=")
	case "in":
		return r.contains(other, v)
	case "mapping":
		return v.IsDict() && !r.namespaces[v.AsDict()]
	case "boolean", "true", "false", "integer", "float", "callable":
	default:
		r.weigh(v, 0)
		r.weigh(other, 0)
	}
	return r.library("[a]|select(b, c)", v, jinja.NewString(name), other).IsTruthy()
}

// integer returns an integer argument, which is 0 if none was given.
func (r *renderer) integer(v value) int {
	switch {
	case v.IsInt():
		return int(max(v.AsInt(), -math.MaxInt))
	case v.IsBool() && v.AsBool():
		return 1
	case given(v) && !v.IsBool():
		r.fail("expected an integer, got %s", typeName(v))
	}
	return 0
}

func typeName(v value) string {
	switch {
	case v.IsUndefined():
		return "an undefined value"
	case v.IsString():
		return "a string"
	case v.IsList():
		return "a list"
	case v.IsDict():
		return "a dict"
	}
	return v.String()
}
