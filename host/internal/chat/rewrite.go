package chat

import (
	"fmt"
	"slices"
	"strings"
)

const (
	maxBlockDepth = 64
	// blockSteps is the cost of entering a block, in tokens.
	blockSteps = 8
	// reservedPrefix starts the names of the renderer's primitives, and of the
	// rewritten template's temporaries.
	reservedPrefix = "__"
)

// rewriter parses jinja2 source and writes source for the library. After the
// first error it sees only the end of the input, so every loop ends.
type rewriter struct {
	tokens []token
	pos    int
	err    error

	steps    int      // tokens in the present block, without those of inner blocks
	depth    int      // of blocks
	inLoop   bool     // break and continue are allowed
	assigned []string // variables set so far in the innermost loop or macro
}

func rewrite(source string) (string, error) {
	tokens, err := scan(source)
	if err != nil {
		return "", err
	}
	w := &rewriter{tokens: tokens}
	rewritten, _ := w.block()
	return rewritten, w.err
}

func (w *rewriter) peek(ahead int) token {
	return w.tokens[min(w.pos+ahead, len(w.tokens)-1)]
}

func (w *rewriter) next() token {
	t := w.peek(0)
	w.pos++
	w.steps++
	return t
}

// is reports whether t is one of the given keywords or symbols.
func (t token) is(texts ...string) bool {
	return (t.kind == tokenName || t.kind == tokenSymbol) && slices.Contains(texts, t.text)
}

func (w *rewriter) accept(text string) bool {
	found := w.peek(0).is(text)
	if found {
		w.next()
	}
	return found
}

func (w *rewriter) expect(text string) {
	if !w.accept(text) {
		w.unexpected(text)
	}
}

func (w *rewriter) expectKind(kind tokenKind, want string) string {
	if w.peek(0).kind != kind {
		w.unexpected(want)
	}
	return w.next().text
}

func (w *rewriter) closeTag() { w.expectKind(tokenClose, "the end of the tag") }

func (w *rewriter) unexpected(want string) {
	if t := w.peek(0); t.kind != tokenEOF {
		w.fail("expected %s, found %.20q", want, t.text)
	} else {
		w.fail("expected %s, found the end of the template", want)
	}
}

func (w *rewriter) fail(format string, args ...any) {
	if w.err == nil {
		w.err = fmt.Errorf("line %d: %s", w.peek(0).line, fmt.Sprintf(format, args...))
	}
	w.pos = len(w.tokens)
}

// statementTag writes a statement. The library drops the newline, and without
// text beside a tag it would search the whole template for some to trim.
func statementTag(format string, args ...any) string {
	return "{% " + fmt.Sprintf(format, args...) + " %}\n"
}

func outputTag(code string) string { return "{{ " + primitive("print", code) + " }}" }

func stepTag(steps int) string { return "{{ " + primitive("step", fmt.Sprint(steps)) + " }}" }

// block rewrites up to a statement that starts with one of ends, and consumes
// and returns that keyword. Every run of the block pays for its tokens.
func (w *rewriter) block(ends ...string) (code, end string) {
	outerSteps := w.steps
	w.steps = blockSteps
	if w.depth++; w.depth > maxBlockDepth {
		w.fail("blocks are nested more than %d deep", maxBlockDepth)
	}
	var body strings.Builder
	for end == "" && w.peek(0).kind != tokenEOF {
		switch t := w.next(); {
		case t.kind == tokenText:
			body.WriteString(outputTag(quote(t.text)))
		case t.kind == tokenOutput:
			body.WriteString(outputTag(w.tuple(w.expression)))
			w.closeTag()
		case w.peek(0).is(ends...):
			end = w.next().text
		default:
			body.WriteString(w.statement())
		}
	}
	if end == "" && len(ends) > 0 {
		w.unexpected(ends[len(ends)-1])
	}
	code = stepTag(w.steps) + body.String()
	w.steps = outerSteps
	w.depth--
	return code, end
}

// blockUntil rewrites from the end of an opening tag through its closing tag.
func (w *rewriter) blockUntil(end string) string {
	w.closeTag()
	code, _ := w.block(end)
	w.closeTag()
	return code
}

func (w *rewriter) statement() string {
	switch keyword := w.expectKind(tokenName, "a statement"); keyword {
	case "if":
		return w.ifStatement()
	case "for":
		return w.forStatement()
	case "set":
		return w.setStatement()
	case "macro":
		return w.macroStatement()
	case "generation":
		return w.blockUntil("endgeneration")
	case "filter":
		filtered := w.filterChain(w.filter("__block"))
		return capture(w.blockUntil("endfilter")) + outputTag(filtered)
	case "break", "continue":
		if !w.inLoop {
			w.fail("%s is outside a loop", keyword)
		}
		w.closeTag()
		return statementTag("%s", keyword)
	default:
		w.fail("unexpected or unsupported statement %q", keyword)
		return ""
	}
}

// capture stores what body prints in __block.
func capture(body string) string {
	return statementTag("set __block") + body + statementTag("endset")
}

func (w *rewriter) ifStatement() string {
	var code strings.Builder
	keyword := "if"
	for keyword == "if" || keyword == "elif" {
		code.WriteString(statementTag("%s %s", keyword, w.tuple(w.or)))
		w.closeTag()
		var body string
		body, keyword = w.block("elif", "else", "endif")
		code.WriteString(body)
	}
	return code.String() + w.elseBranch(keyword, "endif")
}

func (w *rewriter) elseBranch(keyword, end string) string {
	if keyword == "else" {
		return statementTag("else") + w.blockUntil(end) + statementTag("%s", end)
	}
	w.closeTag()
	return statementTag("%s", end)
}

func (w *rewriter) forStatement() string {
	outerAssigned, outerInLoop := w.assigned, w.inLoop
	id, outerSteps := w.pos, w.steps
	bind := w.assign(w.targets(), "__element")
	bind = stepTag(w.steps-outerSteps) + bind
	w.expect("in")
	elements := primitive("iterate", w.tuple(w.or))
	var before string
	if w.accept("if") { // the library's own filter cannot see unpacked names
		condition := w.expression()
		before = statementTag("set __kept = []") + statementTag("for __element in %s", elements) +
			stepTag(blockSteps+w.steps-outerSteps) + bind +
			statementTag("set __ = %s and __kept.append(__element)", condition) + statementTag("endfor")
		elements = "__kept"
	}
	w.closeTag()

	w.assigned, w.inLoop = nil, true
	body, keyword := w.block("else", "endfor")
	// In jinja2 each pass starts from the variables outside the loop; the
	// library would carry one pass's assignments into the next.
	var save, restore strings.Builder
	for _, name := range slices.Compact(slices.Sorted(slices.Values(w.assigned))) {
		save.WriteString(statementTag("set __outer%d_%s = %s", id, name, name))
		restore.WriteString(statementTag("set %s = __outer%d_%s", name, id, name))
	}
	if restore.Len() > 0 {
		w.steps += len(w.assigned)
		restore.WriteString(stepTag(len(w.assigned)))
	}
	w.assigned, w.inLoop = outerAssigned, outerInLoop
	return before + save.String() + statementTag("for __element in %s", elements) +
		restore.String() + bind + body + w.elseBranch(keyword, "endfor")
}

func (w *rewriter) setStatement() string {
	targets := w.targets()
	for _, target := range targets {
		if !strings.Contains(target, ".") {
			w.assigned = append(w.assigned, target)
		}
	}
	if w.accept("=") {
		code := w.assign(targets, w.tuple(w.expression))
		w.closeTag()
		return code
	}
	filtered := w.filterChain("__block")
	return capture(w.blockUntil("endset")) + w.assign(targets, filtered)
}

// targets parses the left of an assignment: variables or namespace attributes.
func (w *rewriter) targets() []string {
	parenthesized := w.accept("(")
	var targets []string
	for more := true; more; more = w.accept(",") {
		target := w.variable()
		if w.accept(".") {
			target += "." + w.expectKind(tokenName, "an attribute")
		}
		targets = append(targets, target)
	}
	if parenthesized {
		w.expect(")")
	}
	return targets
}

func (w *rewriter) assign(targets []string, source string) string {
	if len(targets) == 1 {
		return statementTag("set %s = %s", targets[0], source)
	}
	code := statementTag("set __parts = %s", primitive("unpack", source, fmt.Sprint(len(targets))))
	for i, target := range targets {
		code += statementTag("set %s = __parts[%d]", target, i)
	}
	return code
}

func (w *rewriter) macroStatement() string {
	outerAssigned, outerInLoop, outerSteps := w.assigned, w.inLoop, w.steps
	w.assigned, w.inLoop = nil, false
	name := w.variable()
	var parameters []string
	var defaults string // set in the body, as the library splits parameters at every comma
	w.expect("(")
	w.commaSeparated(")", func() {
		parameter := w.variable()
		parameters = append(parameters, parameter)
		if w.accept("=") {
			defaults += statementTag("set %s = (%s) if %[1]s is undefined else %[1]s", parameter, w.expression())
		}
	})
	header := statementTag("macro %s(%s)", name, strings.Join(parameters, ",")) + stepTag(w.steps-outerSteps) + defaults
	body := w.blockUntil("endmacro")
	w.assigned, w.inLoop = outerAssigned, outerInLoop
	return header + body + statementTag("endmacro")
}

func (w *rewriter) variable() string {
	name := w.expectKind(tokenName, "a name")
	if strings.HasPrefix(name, reservedPrefix) {
		w.fail("the name %s is reserved, as it starts with %s", name, reservedPrefix)
	}
	if name == "null" { // None to the library, an ordinary name to jinja2
		return "__null"
	}
	return name
}

// commaSeparated calls element for each item up to closer, which it consumes.
func (w *rewriter) commaSeparated(closer string, element func()) {
	for !w.peek(0).is(closer) {
		element()
		if !w.accept(",") {
			break
		}
	}
	w.expect(closer)
}
