package chat

import (
	"slices"
	"strconv"
	"strings"
)

// The methods here follow jinja2's grammar, from the loosest operator to the
// tightest. Each returns code that the library parses as one operand.

func primitive(name string, args ...string) string {
	return reservedPrefix + name + "(" + strings.Join(args, ",") + ")"
}

func quote(text string) string {
	return `"` + strings.ReplaceAll(strings.ReplaceAll(text, `\`, `\\`), `"`, `\"`) + `"`
}

func list(items []string) string { return "[" + strings.Join(items, ",") + "]" }

// tuple parses one element, or several with commas, which make a list.
func (w *rewriter) tuple(element func() string) string {
	first := element()
	if !w.peek(0).is(",") {
		return first
	}
	items := []string{first}
	for w.accept(",") && !w.peek(0).is(")") && w.peek(0).kind != tokenClose {
		items = append(items, element())
	}
	return list(items)
}

func (w *rewriter) expression() string {
	code := w.or()
	for w.accept("if") {
		code += " if " + w.or()
		if w.accept("else") {
			code += " else " + w.expression()
		}
		code = "(" + code + ")"
	}
	return code
}

func (w *rewriter) or() string  { return w.logical("or", w.and) }
func (w *rewriter) and() string { return w.logical("and", w.not) }

func (w *rewriter) logical(operator string, operand func() string) string {
	code := operand()
	for w.accept(operator) {
		code = "(" + code + " " + operator + " " + operand() + ")"
	}
	return code
}

func (w *rewriter) not() string {
	if w.accept("not") {
		return "(not " + w.not() + ")"
	}
	return w.comparison()
}

func (w *rewriter) comparison() string {
	chain := []string{w.sum()}
	for {
		if w.peek(0).is("==", "!=", "<", "<=", ">", ">=", "in") {
			chain = append(chain, quote(w.next().text), w.sum())
		} else if w.peek(1).is("in") && w.accept("not") {
			w.next()
			chain = append(chain, quote("not in"), w.sum())
		} else if len(chain) > 1 {
			return primitive("compare", chain...)
		} else {
			return chain[0]
		}
	}
}

func (w *rewriter) sum() string           { return w.binary(w.concatenation, "+", "-") }
func (w *rewriter) concatenation() string { return w.binary(w.product, "~") }
func (w *rewriter) product() string       { return w.binary(w.power, "*", "/", "//", "%") }
func (w *rewriter) power() string         { return w.binary(w.filtered, "**") }

func (w *rewriter) binary(operand func() string, operators ...string) string {
	code := operand()
	for w.peek(0).is(operators...) {
		code = primitive("binary", code, quote(w.next().text), operand())
	}
	return code
}

func (w *rewriter) filtered() string {
	code := w.filterChain(w.unary())
	for w.accept("is") {
		code = w.filterChain(w.test(code))
	}
	return code
}

func (w *rewriter) filterChain(code string) string {
	for w.accept("|") {
		code = w.filter(code)
	}
	return code
}

func (w *rewriter) filter(input string) string {
	name := w.expectKind(tokenName, "a filter")
	var args []argument
	if w.accept("(") {
		args = w.arguments()
	}
	if !slices.Contains([]string{"abs", "batch", "e", "escape", "float", "int", "round", "sum", "wordcount"}, name) {
		return primitive("filter", append([]string{quote(name), input}, spell(args)...)...)
	}
	// The library has these filters, and their cost is linear in their arguments.
	for i := range args {
		args[i].code = primitive("weigh", args[i].code)
	}
	return "(" + primitive("weigh", input) + "|" + name + "(" + strings.Join(spell(args), ",") + "))"
}

func (w *rewriter) test(input string) string {
	negated := w.accept("not")
	args := []string{quote(w.expectKind(tokenName, "a test")), input}
	switch t := w.peek(0); {
	case w.accept("("):
		args = append(args, spell(w.arguments())...)
	case t.is("else", "or", "and"):
	case t.kind == tokenName, t.kind == tokenString, t.kind == tokenNumber, t.is("[", "{"):
		args = append(args, w.postfix(w.primary()))
	}
	if negated {
		return "(not " + primitive("test", args...) + ")"
	}
	return primitive("test", args...)
}

func (w *rewriter) unary() string {
	if w.peek(0).is("-", "+") {
		return primitive("binary", "0", quote(w.next().text), w.unary())
	}
	return w.postfix(w.primary())
}

func (w *rewriter) postfix(code string) string {
	for {
		switch {
		case w.accept("."):
			if w.peek(0).kind == tokenNumber {
				code = primitive("item", code, w.primary())
			} else {
				code = primitive("attribute", code, quote(w.expectKind(tokenName, "an attribute")))
			}
		case w.accept("["):
			code = w.subscript(code)
		case w.accept("("):
			code = w.call(code)
		default:
			return code
		}
	}
}

func (w *rewriter) subscript(object string) string {
	args := []string{object}
	for more := true; more; more = len(args) < 4 && w.accept(":") {
		if w.peek(0).is(":") || w.peek(0).is("]") && len(args) > 1 {
			args = append(args, "none")
		} else {
			args = append(args, w.expression())
		}
	}
	w.expect("]")
	if len(args) == 2 {
		return primitive("item", args...)
	}
	return primitive("slice", args...)
}

func (w *rewriter) call(function string) string {
	args := w.arguments()
	if function == "dict" || function == "namespace" { // keyword arguments would lose their order
		for i, arg := range args {
			if arg.keyword != "" {
				args[i] = argument{code: primitive("dict", quote(arg.keyword), arg.code)}
			}
		}
	}
	return primitive("call", append([]string{function}, spell(args)...)...)
}

type argument struct{ keyword, code string }

func (w *rewriter) arguments() []argument {
	var args []argument
	w.commaSeparated(")", func() {
		var keyword string
		if w.peek(1).is("=") {
			keyword = w.expectKind(tokenName, "a name")
			w.next()
		}
		args = append(args, argument{keyword, w.expression()})
	})
	return args
}

func spell(args []argument) []string {
	codes := make([]string, len(args))
	for i, arg := range args {
		if codes[i] = arg.code; arg.keyword != "" {
			codes[i] = arg.keyword + "=" + arg.code
		}
	}
	return codes
}

func (w *rewriter) primary() string {
	var items []string
	switch t := w.peek(0); {
	case t.kind == tokenName:
		return w.variable()
	case t.kind == tokenNumber:
		return w.number()
	case t.kind == tokenString:
		for w.peek(0).kind == tokenString {
			items = append(items, w.next().text)
		}
		return quote(strings.Join(items, ""))
	case w.accept("("):
		if w.accept(")") {
			return list(nil)
		}
		code := w.tuple(w.expression)
		w.expect(")")
		return code
	case w.accept("["):
		w.commaSeparated("]", func() { items = append(items, w.expression()) })
		return list(items)
	case w.accept("{"):
		w.commaSeparated("}", func() {
			key := w.expression()
			w.expect(":")
			items = append(items, key, w.expression())
		})
		return primitive("dict", items...)
	}
	w.unexpected("an expression")
	return ""
}

func (w *rewriter) number() string {
	text := w.next().text
	if _, err := strconv.ParseInt(text, 10, 64); err == nil {
		return text
	}
	f, err := strconv.ParseFloat(text, 64)
	if err != nil || !strings.ContainsAny(text, ".eE") {
		w.fail("the number %.30s is too large", text)
	}
	return strconv.FormatFloat(f, 'e', 17, 64) // the library needs the point
}
