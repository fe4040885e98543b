package schema

import (
	"errors"
	"fmt"
	"iter"
	"strconv"
	"strings"
	"unicode/utf16"

	"github.com/belay-engine/belay/host/internal/grammar/dfa"
)

// ECMA-262's \s and \S, as the insides of a class, and its dot.
const (
	spaces = `\t-\r \xA0\x{1680}\x{2000}-\x{200A}\x{2028}\x{2029}\x{202F}\x{205F}\x{3000}\x{FEFF}-\x{FEFF}`
	others = `\x00-\x08\x0E-\x1F!-\x9F\xA1-\x{167F}\x{1681}-\x{1FFF}\x{200B}-\x{2027}\x{202A}-\x{202E}` +
		`\x{2030}-\x{205E}\x{2060}-\x{2FFF}\x{3001}-\x{FEFE}\x{FF00}-\x{10FFFF}`
	dot = `[^\n\r\x{2028}\x{2029}]`
)

// pattern returns the automaton of the texts that hold a match of an ECMA-262 expression.
// Lookaheads right after a leading ^, as in Zod's e-mail and Pydantic's Decimal, are conditions
// on the whole text.
func pattern(budget *dfa.Budget, expr string) (*dfa.DFA, error) {
	lookaheads, rest := cutLookaheads(expr)
	d, err := search(budget, rest)
	if err != nil {
		return nil, err
	}
	for _, group := range lookaheads {
		condition, err := search(budget, "^(?:"+group[len("(?="):])
		if err != nil {
			return nil, err
		}
		combine := dfa.Intersect
		if strings.HasPrefix(group, "(?!") {
			combine = dfa.Subtract
		}
		if d, err = combine(budget, d, condition); err != nil {
			return nil, err
		}
	}
	return d, nil
}

func cutLookaheads(expr string) (groups []string, rest string) {
	if !strings.HasPrefix(expr, "^") {
		return nil, expr
	}
	start, end, depth := 1, 0, 0
	leading := true
	for atom, inClass := range atoms(expr) {
		if end += len(atom); inClass {
			continue
		}
		switch atom {
		case "(":
			depth++
		case ")":
			if depth--; depth > 0 {
				continue
			}
			group := expr[start:end]
			repeated := end < len(expr) && strings.Contains("*+?{", expr[end:end+1])
			if leading = leading && !repeated && (strings.HasPrefix(group, "(?=") || strings.HasPrefix(group, "(?!")); leading {
				groups, start = append(groups, group), end
			}
		case "|":
			if depth == 0 {
				return nil, expr
			}
		}
	}
	return groups, "^" + expr[start:]
}

// atoms yields the bytes and escapes of expr, and whether each is inside a class.
func atoms(expr string) iter.Seq2[string, bool] {
	return func(yield func(string, bool) bool) {
		for inClass := false; expr != ""; {
			atom := expr[:atomLength(expr, inClass)]
			expr = expr[len(atom):]
			inClass = inClass && atom != "]"
			if !yield(atom, inClass) {
				return
			}
			inClass = inClass || atom == "["
		}
	}
}

func atomLength(expr string, inClass bool) int {
	n := 1
	switch {
	case !inClass && strings.HasPrefix(expr, "[]"):
		n = len("[]")
	case !inClass && strings.HasPrefix(expr, "[^]"):
		n = len("[^]")
	case strings.HasPrefix(expr, `\u{`):
		n = max(strings.IndexByte(expr[:min(len(expr), len(`\u{10FFFF}`))], '}')+1, len(`\u`))
	case strings.HasPrefix(expr, `\u`):
		if n = len(`\uXXXX`); len(expr) >= 2*n && expr[n:n+2] == `\u` && utf16.IsSurrogate(hexRune(expr[2:n])) {
			n *= 2
		}
	case strings.HasPrefix(expr, `\c`):
		n = len(`\cX`)
	case expr[0] == '\\':
		n = 2
	}
	return min(n, len(expr))
}

// hexRune returns -1 for anything but hex digits.
func hexRune(digits string) rune {
	r, err := strconv.ParseUint(digits, 16, 21)
	if err != nil {
		return -1
	}
	return rune(r)
}

func search(budget *dfa.Budget, expr string) (*dfa.DFA, error) {
	var out strings.Builder
	for atom, inClass := range atoms(expr) {
		if len(atom) == 2 && atom[0] == '\\' && strings.Contains("123456789kQ", atom[1:]) {
			return nil, errors.New(atom + " is not supported")
		}
		out.WriteString(translate(atom, inClass))
	}
	return dfa.Search(budget, out.String())
}

// translate spells an atom in Go's syntax. What is malformed is left for Go's parser to report.
func translate(atom string, inClass bool) string {
	class := func(inside string) string {
		if inClass {
			return inside
		}
		return "[" + inside + "]"
	}
	r := rune(-1)
	switch {
	case atom == `\s`:
		return class(spaces)
	case atom == `\S`:
		return class(others)
	case atom == "." && !inClass:
		return dot
	case atom == "[" && inClass:
		return `\[`
	case atom == "[]":
		return `[^\x00-\x{10FFFF}]`
	case atom == "[^]":
		return `(?s:.)`
	case atom == `\b` && inClass:
		r = '\b'
	case strings.HasPrefix(atom, `\c`) && len(atom) == len(`\cX`):
		r = rune(atom[2] % 32)
	case len(atom) == len(`\uXXXX\uXXXX`):
		r = utf16.DecodeRune(hexRune(atom[2:6]), hexRune(atom[8:]))
	case strings.HasPrefix(atom, `\u`):
		r = hexRune(strings.Trim(atom[2:], "{}"))
	}
	if r < 0 {
		return atom
	}
	return fmt.Sprintf(`\x{%X}`, r)
}
