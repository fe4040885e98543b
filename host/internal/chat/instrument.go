package chat

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// These limits bound the stack that the library needs to parse and run a template.
const (
	maxSourceSize = 256 << 10
	maxTagTokens  = 2048
	maxBlockDepth = 64
)

var (
	// textPattern matches up to the next tag. Comments and raw blocks count as text.
	textPattern = regexp.MustCompile(`(?s)\{#.*?#\}|\{%[-+]?\s*raw\s*-?%\}.*?\{%[-+]?\s*endraw\s*[-+]?%\}|\{[{%#][-+]?`)
	// tokenPattern takes an attribute, a filter or a test as one token, with its name.
	tokenPattern = regexp.MustCompile(`(?s)^\s*("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|` +
		`\.\s*\w+|\|\s*\w+(?:\s*\()?|is\s+(?:not\s+)?\w+|not\s+in\b|dict\s*\(|\w+|\*\*|//|[=!<>]=|[-+*/%~,:<>=()\[\]{}])`)
	closerPattern  = regexp.MustCompile(`^\s*([-+]?[%}]\})`)
	targetsPattern = regexp.MustCompile(`^\w+(\.\w+|(,\w+)*)$`)
	rawPattern     = regexp.MustCompile(`(\{%[-+]?\s*raw\s*)%\}`)
	indentPattern  = regexp.MustCompile(`^[ \t]+(\{[%#][^+])`)
)

// tag is a {{ }} or {% %} tag, and the text before it.
type tag struct {
	text, opener, closer string
	tokens               []string
	outermostIf          int // the index of the first "if" outside brackets, or 0
	size, line, newlines int
}

func (t tag) cost() int { return tokenCost*len(t.tokens) + t.size/readDiscount }

func (t tag) keyword() string {
	if t.opener[1] == '{' {
		return ""
	}
	return t.tokens[0]
}

// splitTags finds the tags of a template, and the text after the last. Whatever
// the library might split differently is refused, so no code escapes the hooks.
func splitTags(source string) (tags []tag, rest string, err error) {
	for from, line := 0, 1; ; {
		at := textPattern.FindStringIndex(source[from:])
		if at == nil {
			return tags, source, nil
		}
		t := tag{text: source[:from+at[0]], opener: source[from+at[0] : from+at[1]]}
		if from += at[1]; len(t.opener) > 3 && (t.opener[1] == '#' || strings.Count(t.opener, "endraw") == 1) {
			continue
		}
		t.line = line + strings.Count(t.text, "\n")
		if len(t.opener) > 3 || t.opener[1] == '#' {
			return nil, "", fmt.Errorf("line %d: the comment or raw block is not closed", t.line)
		}
		if t.size, err = t.readTokens(source[from:]); err != nil {
			return nil, "", fmt.Errorf("line %d: %w", t.line, err)
		}
		t.newlines = strings.Count(source[from:from+t.size], "\n")
		tags, source, from, line = append(tags, t), source[from+t.size:], 0, t.line+t.newlines
	}
}

// readTokens reads through the tag's closer, and returns the number of bytes read.
func (t *tag) readTokens(code string) (size int, err error) {
	for depth := 0; len(t.tokens) <= maxTagTokens; {
		closer := closerPattern.FindStringSubmatch(code[size:])
		if closer != nil && depth == 0 && len(t.tokens) > 0 && strings.Contains(closer[1], "%") == (t.opener[1] == '%') {
			t.closer = closer[1]
			return size + len(closer[0]), nil
		}
		match := tokenPattern.FindStringSubmatch(code[size:])
		if match == nil || depth == 0 && strings.Contains(")]}", match[1]) {
			return 0, fmt.Errorf("the tag is malformed at %.12q", code[size:])
		}
		switch token := match[1]; {
		case strings.HasPrefix(token, "__"):
			return 0, fmt.Errorf("the name %s is reserved, as it starts with __", token)
		case token == "if" && depth == 0 && t.outermostIf == 0:
			t.outermostIf = len(t.tokens)
		case strings.Contains("([{", token[len(token)-1:]):
			depth++
		case strings.Contains(")]}", token):
			depth--
		}
		t.tokens, size = append(t.tokens, match[1]), size+len(match[0])
	}
	return 0, fmt.Errorf("the tag has more than %d tokens", maxTagTokens)
}

// instrument returns the template with calls to the renderer's hooks.
func instrument(source string) (string, error) {
	if len(source) > maxSourceSize {
		return "", fmt.Errorf("it has %d bytes, over the limit of %d", len(source), maxSourceSize)
	}
	// jinja2 treats line ends and the first line's indentation in this way.
	source = strings.TrimSuffix(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(source), "\n")
	tags, rest, err := splitTags(indentPattern.ReplaceAllString(source, "$1"))
	if err != nil {
		return "", err
	}
	var out strings.Builder
	n := instrumenter{sourceSize: len(source)}
	out.WriteString(`{{ "" }}`) // Without it, the library takes the first text for indentation.
	for i, t := range tags {
		code := n.instrumentTag(t)
		if n.err != nil {
			return "", fmt.Errorf("line %d: %w", t.line, n.err)
		}
		code += strings.Repeat("\n", max(t.newlines-strings.Count(code, "\n"), 0))
		if branches(t) {
			code += fmt.Sprintf(" %%}{%% set __ = __step(%d)", costFrom(tags[i:]))
		}
		out.WriteString(keepRaw(t.text) + t.opener + " " + code + " " + t.closer)
	}
	return out.String() + keepRaw(rest), nil
}

// keepRaw stops the library from dropping a newline at the start of a raw block.
func keepRaw(text string) string { return rawPattern.ReplaceAllString(text, "$1+%}") }

func branches(t tag) bool { return t.keyword() != "" && t.keyword() != "set" }

// costFrom returns the cost of the code and text from the first tag through the
// next that branches.
func costFrom(tags []tag) int {
	cost := blockCost + tags[0].cost()
	for _, t := range tags[1:] {
		if cost += len(t.text) + t.cost(); branches(t) {
			break
		}
	}
	return cost
}

type instrumenter struct {
	sourceSize int
	// blocks has an entry for each open block: the code to add to its end tag.
	blocks []string
	err    error
}

func (n *instrumenter) fail(format string, args ...any) { n.err = fmt.Errorf(format, args...) }

// instrumentTag returns the code to put between the tag's opener and closer.
func (n *instrumenter) instrumentTag(t tag) string {
	keyword, rest := t.keyword(), t.tokens[1:]
	// The targets of a for or set statement end at "in", "=", a filter or the tag's end.
	end := slices.IndexFunc(append(slices.Clip(rest), "="), func(token string) bool { return token == "in" || token == "=" || token[0] == '|' })
	names, after := targets(rest[:end]), rest[end:]
	var code, atEnd string
	switch assigns := targetsPattern.MatchString(names); {
	case keyword == "":
		return "(" + n.hookExpression(t.tokens) + ")|__print"
	case keyword == "elif" && len(rest) > 0:
		return fmt.Sprintf("elif __step(%d) or (%s)", t.cost(), n.hookExpression(rest))
	case len(rest) == 0 && (keyword == "else" || keyword == "break" || keyword == "continue"):
		return keyword
	case len(rest) == 0 && strings.HasPrefix(keyword, "end") && len(n.blocks) > 0:
		n.blocks, atEnd = n.blocks[:len(n.blocks)-1], n.blocks[len(n.blocks)-1]
		return keyword + atEnd
	case keyword == "set" && assigns && len(after) > 1 && after[0] == "=":
		return n.assignment(names, after[1:])
	case keyword == "set" && assigns:
		code, atEnd = "set __block", " %}{% "+n.assignment(names, append([]string{"__block"}, after...))
	case keyword == "if" && len(rest) > 0, keyword == "generation":
		code = keyword + " " + n.hookExpression(rest)
	case keyword == "for" && t.tokens[len(rest)] == "recursive":
		n.fail("recursive loops are not supported; use a macro")
	case keyword == "for" && assigns && len(after) > 1 && after[0] == "in":
		sequence, condition := after[1:], ""
		if t.outermostIf > end+1 {
			sequence = rest[end+1 : t.outermostIf-1]
			condition = fmt.Sprintf(" if __step(%d) or (%s)", blockCost+t.cost(), n.hookExpression(rest[t.outermostIf:]))
		}
		code = fmt.Sprintf("for %s in (%s)|__iterate(%d)%s", names, n.hookExpression(sequence), strings.Count(names, ",")+1, condition)
	case keyword == "macro" && len(rest) > 2 && rest[1] == "(" && targetsPattern.MatchString(rest[0]):
		// The library reads a macro's whole body each time that it is defined.
		code, atEnd = "macro "+rest[0]+n.hookExpression(rest[1:]), fmt.Sprintf(" %%}{%% set __ = __step(%d)", n.sourceSize/4)
	case keyword == "filter" && len(rest) > 0 && targetsPattern.MatchString(rest[0]):
		filter := "|" + rest[0]
		if rest = rest[1:]; len(rest) > 0 && rest[0] == "(" {
			filter, rest = filter+"(", rest[1:]
		}
		// The library applies the first filter to the body, and safe changes nothing.
		code = "filter " + n.hookExpression(append([]string{"safe", filter}, rest...)) + "|__print"
	default:
		n.fail("unexpected, malformed or unsupported statement %.20q", keyword)
	}
	if n.blocks = append(n.blocks, atEnd); len(n.blocks) > maxBlockDepth {
		n.fail("blocks are nested more than %d deep", maxBlockDepth)
	}
	return code
}

func (n *instrumenter) assignment(names string, source []string) string {
	code := "set " + names + " = (" + n.hookExpression(source) + ")"
	if object, _, ok := strings.Cut(names, "."); ok {
		code += "|__assign(" + object + ")"
	}
	return code
}

// targets joins the names that a statement assigns to, without the parentheses
// that the library does not expect.
func targets(tokens []string) string {
	return strings.NewReplacer(" , ", ",", " .", ".").Replace(strings.Trim(strings.Join(tokens, " "), "( )"))
}
