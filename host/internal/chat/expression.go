package chat

import (
	"fmt"
	"slices"
	"strings"
)

// The precedences of jinja2's operators, from the loosest to the tightest.
const (
	bracket = iota
	comparison
	sum
	concatenation
	product
	power
	unary
)

func precedence(operator string) int {
	switch operator {
	case "==", "!=", "<", "<=", ">", ">=", "in", "not in":
		return comparison
	case "+", "-":
		return sum
	case "~":
		return concatenation
	case "*", "/", "//", "%":
		return product
	case "**":
		return power
	}
	return bracket
}

// hookExpression replaces each operator, access, call and filter with a filter
// that calls a hook, and leaves the rest to the library's parser:
//
//	a.b + f(c)   becomes   a|__attribute("b")|__operate("+", f|__call(c))
func (n *instrumenter) hookExpression(tokens []string) string {
	var out strings.Builder
	type group struct {
		precedence int
		closer     string
		subscript  bool
	}
	var groups []group
	open := func(code string, g group) { out.WriteString(code); groups = append(groups, g) }
	within := func(level int) bool { return len(groups) > 0 && groups[len(groups)-1].precedence >= level }
	closeGroup := func() { out.WriteString(groups[len(groups)-1].closer); groups = groups[:len(groups)-1] }
	closeOperators := func(level int) {
		for within(level) {
			closeGroup()
		}
	}

	afterOperand := false
	for i, token := range tokens {
		words := strings.Fields(strings.Trim(token, ".|("))
		operator, endsOperand := strings.Join(strings.Fields(token), " "), false
		switch level := precedence(operator); {
		case level != bracket && afterOperand:
			if closeOperators(level + 1); level == comparison && within(comparison) {
				fmt.Fprintf(&out, ",%q,", operator) // The chain a < b < c is one call.
				break
			}
			closeOperators(level)
			open(fmt.Sprintf("|__operate(%q,", operator), group{level, ")", false})
		case level == sum:
			open(fmt.Sprintf(" 0|__operate(%q,", operator), group{unary, ")", false})
		case token[0] == '.':
			fmt.Fprintf(&out, "|__attribute(%q)", words[0])
			endsOperand = true
		case token[0] == '|':
			closeOperators(unary)
			open(fmt.Sprintf("|__filter(%q,", words[0]), group{bracket, ")", false})
			if endsOperand = !strings.HasSuffix(token, "("); endsOperand {
				closeGroup()
			}
		case len(words) > 1 && words[0] == "is":
			closeOperators(unary)
			open(fmt.Sprintf("|__test(%q,%t,", words[len(words)-1], len(words) == 3), group{unary, ")", false})
			if endsOperand = i+1 == len(tokens) || !startsOperand(tokens[i+1]); endsOperand {
				closeGroup()
			}
		case token == "(" && afterOperand:
			open("|__call(", group{bracket, ")", false})
		case token == "[" && afterOperand:
			open("|__item(", group{bracket, ")", true})
		case token == "(":
			open(" (", group{bracket, ")", false})
		case token == "[":
			open(" [", group{bracket, "]", false})
		case token == "{":
			open(" __mapping(", group{bracket, ")", false})
		case strings.HasSuffix(token, "("): // Only a direct call of dict keeps its keywords in order.
			open(" __dict(", group{bracket, ")|__weigh", false})
		case slices.Contains([]string{":", ")", "]", "}"}, token):
			if closeOperators(comparison); within(bracket) && groups[len(groups)-1].subscript && !afterOperand {
				out.WriteString(" none")
			}
			if endsOperand = token != ":"; endsOperand {
				closeGroup()
			} else {
				out.WriteString(",")
			}
		case token == "*":
			out.WriteString(" __spread=")
		case token == "**", token == "not" && !afterOperand:
			out.WriteString(" " + token)
		case !startsOperand(token):
			if !afterOperand || token == "not" || token == "is" { // The library would take it for a name.
				n.fail("expected an expression, found %q", token)
			}
			closeOperators(comparison)
			out.WriteString(" " + token)
		case token == "null": // The library takes it for None, and jinja2 for a name.
			out.WriteString(" __null")
			endsOperand = true
		default:
			out.WriteString(" " + token)
			endsOperand = true
		}
		afterOperand = endsOperand
	}
	closeOperators(comparison)
	return out.String()
}

func startsOperand(token string) bool {
	first := strings.Fields(token)[0]
	return precedence(first) == bracket && !strings.Contains(".|,:=)]}", token[:1]) &&
		!slices.Contains([]string{"and", "or", "not", "if", "else", "is"}, first)
}
